"""Where the ragged rows of a batch lie. An `Arrangement` is the rule, and a `Layout` what it gives for some lengths.

Note [Host gathers]: small batches gain when many are gathered at once, into one chunk. Torch views of a chunk would
share a version counter and save the whole chunk. `torch.from_numpy` on a numpy slice gives a tensor with a storage of
its own, which still keeps the chunk alive. Whatever numpy cannot view goes through torch, one batch at a time.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, pairwise, repeat, starmap
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from batchloom._spans import group_runs, offsets_of, positions, round_up
from batchloom.columns.arrays import Array

CHUNK_BYTES = 256 * 1024
CHUNK_BATCHES = 64

_view: Callable[..., np.ndarray] = np.ndarray  # of a shape, a dtype, a buffer and an offset in bytes


def cut(joined: Array, shapes: list[list[int]]) -> Iterable[Tensor]:
    """Return the batches of these shapes that lie flattened and end to end in `joined`. See Note [Host gathers]."""
    features = joined.shape[1:]
    if isinstance(joined, Tensor) and len(shapes) == 1:
        return (joined.view(*shapes[0], *features),)
    array = joined.numpy() if isinstance(joined, Tensor) else joined
    whole = [[*shape, *features] for shape in shapes] if features else shapes
    offsets = map(array.itemsize.__mul__, accumulate(map(math.prod, whole), initial=0))
    return map(torch.from_numpy, map(_view, whole, repeat(array.dtype), repeat(array), offsets))


class Chunk(NamedTuple):
    """The batches of a `Layout` that are gathered at once."""

    rows: slice
    shapes: list[list[int]]
    lengths: np.ndarray
    targets: np.ndarray
    total: int

    def edges(self) -> tuple[np.ndarray, list[int], list[int]]:
        """Cut each batch of lines into pieces: its rows, and the padding at the end of each line.

        Return the batches' int32 edges, each from 0 to its size; how many each has; and each one's longest piece.

        >>> Chunk(slice(2), [[2, 4]], np.array([3, 2]), np.array([0, 4]), 8).edges()
        (array([0, 3, 4, 6, 8], dtype=int32), [5], [3])
        """
        lines, widths = np.array(self.shapes).T
        edges = np.concatenate([offsets_of(widths.repeat(lines)), self.targets + self.lengths])
        edges.sort()
        edges = np.concatenate([edges[:1], edges[1:][edges[1:] > edges[:-1]]])
        firsts = edges.searchsorted(offsets_of(lines * widths))
        firsts, counts = firsts[:-1], firsts[1:] - firsts[:-1] + 1
        within = edges[positions(firsts, counts)] - edges[firsts].repeat(counts)
        return within.astype(np.int32), counts.tolist(), np.maximum.reduceat(edges[1:] - edges[:-1], firsts).tolist()


class Layout(NamedTuple):
    """Where the rows of some batches lie, with the batches flattened and laid end to end."""

    bounds: np.ndarray  # batch `i` has the rows from `bounds[i]` to `bounds[i + 1]`
    shapes: np.ndarray  # each batch's shape, without the feature axes
    targets: np.ndarray  # where each row starts. Within a batch, rows may lie in any order
    lengths: np.ndarray  # how many positions of each row are kept,
    skipped: np.ndarray | None = None  # and how many come before these

    def without_firsts(self) -> "Layout":
        """Leave each row's first position to the fill."""
        first = np.minimum(self.lengths, 1)
        skipped = first if self.skipped is None else self.skipped + first
        return Layout(self.bounds, self.shapes, self.targets + first, self.lengths - first, skipped)

    def row_numbers(self, first: int) -> np.ndarray:
        """Number each batch's rows, from `first` on."""
        return positions(first, self.bounds[1:] - self.bounds[:-1])

    def chunks(self, position_bytes: int | None) -> Iterator[Chunk]:
        """Yield as many batches at a time as suit the cache or, without `position_bytes`, each on its own."""
        sizes, shapes = self.shapes.prod(1), self.shapes.tolist()
        if len(shapes) == 1:  # as from samples, where each call counts
            yield Chunk(slice(None), shapes, self.lengths, self.targets, sizes.item())
            return
        groups = np.arange(len(shapes) + 1)
        if position_bytes is not None:
            costs = np.maximum(sizes * position_bytes, CHUNK_BYTES // CHUNK_BATCHES)
            groups = np.array(group_runs(offsets_of(costs), CHUNK_BYTES))
        ends, rows = offsets_of(sizes), self.bounds[groups]
        bases = ends[groups]
        targets = self.targets - bases[:-1].repeat(np.diff(rows))
        spans = zip(
            pairwise(groups.tolist()), starmap(slice, pairwise(rows.tolist())), np.diff(bases).tolist(), strict=True
        )
        for (first, stop), own, total in spans:
            yield Chunk(own, shapes[first:stop], self.lengths[own], targets[own], total)


class Arrangement(NamedTuple):
    """How rows are cut and laid in lines.

    A "padded" row has a line to itself. "flat" rows lie end to end, and "joined" ones too, as one line. "packed" rows
    lie in order, each in the next line of `pack_length` as soon as it does not fit.
    """

    form: Literal["padded", "flat", "joined", "packed"] = "padded"
    round_to: int | None = None  # of a line's width
    max_length: int | None = None
    left: bool = False  # whether a padded row has its padding before it
    pack_length: int = 0
    least: int = 0  # the width of a batch of empty rows, before it is rounded
    blank_first: bool = False  # whether each row leaves its first position to the fill

    def kept(self, lengths: np.ndarray) -> np.ndarray:
        return lengths if self.max_length is None else np.minimum(lengths, self.max_length)

    def place(self, lengths: np.ndarray, bounds: np.ndarray | None = None) -> Layout:
        """Lay out the batches that have these `bounds` among rows of these `lengths`, or else one batch.

        >>> Arrangement("packed", pack_length=4).place(np.array([3, 1, 2, 2]), np.array([0, 3, 4])).targets.tolist()
        [0, 3, 4, 8]
        """
        kept, bounds = self.kept(lengths), np.array([0, len(lengths)]) if bounds is None else bounds
        forms = {"padded": self._padded, "flat": self._flat, "joined": self._joined, "packed": self._packed}
        layout = Layout(bounds, *forms[self.form](kept, bounds), kept)
        return layout.without_firsts() if self.blank_first else layout

    def _widths(self, needed: np.ndarray) -> np.ndarray:
        return round_up(np.maximum(needed, self.least), self.round_to)

    def _padded(self, lengths: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, widths = bounds[1:] - bounds[:-1], self._widths(np.maximum.reduceat(lengths, bounds[:-1]))
        lines = offsets_of(widths.repeat(rows))
        return np.array([rows, widths]).T, lines[1:] - lengths if self.left else lines[:-1]

    def _flat(self, lengths: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        offsets = offsets_of(lengths)
        return np.diff(offsets[bounds])[:, None], offsets[:-1]

    def _joined(self, lengths: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        offsets = offsets_of(lengths)
        firsts = offsets[bounds[:-1]]
        widths = self._widths(offsets[bounds[1:]] - firsts)
        shifts = offsets_of(widths)[:-1] - firsts
        return np.array([np.ones_like(widths), widths]).T, offsets[:-1] + shifts.repeat(bounds[1:] - bounds[:-1])

    def _packed(self, lengths: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """No other cut of the same order needs fewer lines, so there is room for whatever a plan has packed."""
        if lengths.max() > (width := self.pack_length):
            raise ValueError(f"A row has grown to more than {width} positions, so it fits in no pack.")
        offsets, opens_pack = offsets_of(lengths), np.zeros(len(lengths), bool)
        firsts, stops = bounds[:-1], bounds[1:]
        while len(firsts):
            opens_pack[firsts] = True
            firsts = offsets.searchsorted(offsets[firsts] + width, "right") - 1
            firsts, stops = firsts[firsts < stops], stops[firsts < stops]
        firsts = np.flatnonzero(opens_pack)
        shifts = np.arange(len(firsts)) * width - offsets[firsts]
        counts = np.diff(firsts.searchsorted(bounds))
        return np.array([counts, np.full_like(counts, width)]).T, offsets[:-1] + shifts[opens_pack.cumsum() - 1]

    # For one padded batch, without a layout.

    def width(self, kept: np.ndarray) -> int:
        return round_up(kept.item(kept.argmax()), self.round_to)  # on few rows, several times as fast as `max`

    def mask(self, kept: np.ndarray, width: int | None = None) -> np.ndarray:
        """Return a new (rows, width) mask that is True at real positions.

        >>> Arrangement(left=True).mask(np.array([1, 2])).tolist()
        [[False, True], [True, True]]
        """
        width = self.width(kept) if width is None else width
        return _steps(width, not self.left)[width - kept if self.left else kept]


PADDED, FLAT = Arrangement("padded"), Arrangement("flat")


@lru_cache(maxsize=1024)
def _steps(width: int, first: bool) -> np.ndarray:
    """Return a table whose row `edge` is `first` before that place, and the opposite from it on. It takes no room."""
    step = (np.arange(2 * width) < width) == first
    return as_strided(step[width:], (width + 1, width), (-1, 1), writeable=False)
