"""The gather of ragged rows into packs: lines of one length, each with several rows end to end."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchloom._spans import offsets_of
from batchloom.columns.arrays import Array, zero
from batchloom.columns.column import Column
from batchloom.columns.gather import Placement, Selection, gather_arranged, placements


class Packs(NamedTuple):
    """Where the rows of a packed batch lie: in order, and in the next pack as soon as one does not fit."""

    length: int

    def place(self, lengths: np.ndarray, bounds: np.ndarray) -> Placement:
        """Do what `fill_in_order` does, for all batches at once.

        >>> Packs(4).place(np.array([3, 1, 2, 2]), np.array([0, 3, 4])).targets.tolist()
        [0, 3, 4, 8]
        """
        if lengths.max() > self.length:
            raise ValueError(f"A row has grown to more than {self.length} positions, so it fits in no pack.")
        offsets, opens_pack = offsets_of(lengths), np.zeros(len(lengths), bool)
        firsts, stops = bounds[:-1], bounds[1:]
        while len(firsts):
            opens_pack[firsts] = True
            firsts = offsets.searchsorted(offsets[firsts] + self.length, "right") - 1
            firsts, stops = firsts[firsts < stops], stops[firsts < stops]
        firsts = np.flatnonzero(opens_pack)
        shifts = np.arange(len(firsts)) * self.length - offsets[firsts]
        counts = np.diff(firsts.searchsorted(bounds))
        targets = offsets[:-1] + shifts.repeat(np.diff(firsts, append=len(lengths)))
        return Placement(lengths, targets, np.stack([counts, np.full_like(counts, self.length)], 1))

    def place_without_firsts(self, lengths: np.ndarray, bounds: np.ndarray) -> Placement:
        """Leave each row's first position to the fill."""
        placed, skipped = self.place(lengths, bounds), np.minimum(lengths, 1)
        return Placement(lengths - skipped, placed.targets + skipped, placed.shapes, skipped)


def gather_positions(column: Column, selection: Selection, packs: Packs) -> Iterator[Tensor]:
    """Yield, on the host, each packed value's position in its row, and 0 at padding."""
    return gather_arranged(_Counting(column, packs.length), selection, packs.place, zero(torch.int64))


def gather_segments(column: Column, selection: Selection, packs: Packs) -> Iterator[Tensor]:
    """Yield, on the host, 1 + the number of each packed value's row in its batch, and 0 at padding."""
    for stretch, _, placed in placements(column, selection, packs.place):
        # Each row is a run of its number, and then one of padding, which is mostly empty.
        numbers = np.zeros(2 * stretch.largest, np.int64)
        numbers[::2] = np.arange(1, stretch.largest + 1)
        gaps = np.diff(placed.targets, append=placed.shapes.prod(1).sum()) - placed.lengths
        runs = np.stack([placed.lengths, gaps], 1).reshape(-1)
        for (start, stop), shape in zip(stretch.spans(), placed.shapes.tolist(), strict=True):
            yield torch.from_numpy(numbers[: 2 * (stop - start)].repeat(runs[2 * start : 2 * stop]).reshape(shape))


class _Counting(Column):
    """Rows as long as those of `column`, which each count from 0."""

    kind = "ragged"

    def __init__(self, column: Column, longest: int) -> None:
        self._column, self._parts = column, (np.arange(longest, dtype=np.int64),)

    def __len__(self) -> int:
        return len(self._column)

    @property
    def parts(self) -> Sequence[Array]:
        return self._parts

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(len(rows), np.int64), self._column.locate(rows)[1]
