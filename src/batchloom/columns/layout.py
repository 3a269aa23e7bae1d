"""Where the ragged rows of a batch lie: padded, or in packs."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from batchloom._spans import offsets_of, round_up
from batchloom.columns.column import Column
from batchloom.columns.gather import Placement, Selection, gather_arranged


class Padding(NamedTuple):
    """Where the rows of a padded batch lie."""

    round_to: int | None = None
    max_length: int | None = None
    left: bool = False

    def kept(self, lengths: np.ndarray) -> np.ndarray:
        return lengths if self.max_length is None else np.minimum(lengths, self.max_length)

    def width(self, kept: np.ndarray) -> int:
        return round_up(kept.item(kept.argmax()), self.round_to)  # on few rows, several times as fast as `max`

    def place(self, lengths: np.ndarray, bounds: np.ndarray) -> Placement:
        kept, rows = self.kept(lengths), np.diff(bounds)
        widths = round_up(np.maximum.reduceat(kept, bounds[:-1]), self.round_to)
        lines = offsets_of(widths.repeat(rows))
        return Placement(kept, lines[1:] - kept if self.left else lines[:-1], np.stack([rows, widths], 1))

    def mask(self, kept: np.ndarray, width: int | None = None) -> np.ndarray:
        """Return a new (rows, width) mask that is True at real positions.

        >>> Padding(left=True).mask(np.array([1, 2])).tolist()
        [[False, True], [True, True]]
        """
        width = self.width(kept) if width is None else width
        return _steps(width, not self.left)[width - kept if self.left else kept]


@lru_cache(maxsize=1024)
def _steps(width: int, first: bool) -> np.ndarray:
    """Return a table whose row `edge` is `first` before that place, and the opposite from it on. It takes no room."""
    step = (np.arange(2 * width) < width) == first
    return as_strided(step[width:], (width + 1, width), (-1, 1), writeable=False)


def gather_padded(column: Column, selection: Selection, padding: Padding, fill: Tensor) -> Iterator[Tensor]:
    """Yield each batch's rows, padded with the 0-d `fill`."""
    return gather_arranged(column, selection, padding.place, fill)


def pad_rows(rows: Iterable[np.ndarray], shape: tuple[int, ...], left: bool, fill: np.ndarray) -> np.ndarray:
    """Copy rows one by one, and write each place of the batch once."""
    batch, width = np.empty(shape, dtype=fill.dtype), shape[1]
    for line, row in zip(batch, rows, strict=True):
        length = len(row)
        if left:
            line[: width - length], line[width - length :] = fill, row
        else:
            line[:length], line[length:] = row, fill
    return batch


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
