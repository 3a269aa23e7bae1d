"""Gathers of whole batches from one column.

Note [Host gathers]: small batches gain when many are gathered at once, into one chunk. Torch views of a chunk would
share a version counter and save the whole chunk. `torch.from_numpy` on a numpy slice gives a tensor with a storage of
its own, which still keeps the chunk alive. Whatever numpy cannot view goes through torch, one batch at a time.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property, partial
from itertools import chain, pairwise, repeat
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from batchloom._spans import offsets_of, positions
from batchloom.columns.arrays import Array, always_holds, blocks, cast, own_tensor, upload, zero
from batchloom.columns.column import Column, as_column, decode
from batchloom.columns.copier import Copier, Numberer

CHUNK_BYTES = 256 * 1024
CHUNK_BATCHES = 64
_STRETCH_ROWS = 65_536
_BLOCK_ROWS = 16_384
_BLOCK_BYTES = 1 << 22

T = TypeVar("T")

_view: Callable[..., np.ndarray] = np.ndarray  # of a shape, a dtype, a buffer and an offset in bytes


class Selection:
    """The batches to gather: batch `i` holds the rows `order[bounds[i]:bounds[i + 1]]`, and at least one."""

    def __init__(self, order: np.ndarray, bounds: np.ndarray) -> None:
        self.order = order
        self.bounds = bounds
        self._latest: tuple[int, Selection] | None = None
        self._known: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @cached_property
    def largest(self) -> int:
        return int(np.diff(self.bounds).max())

    def spans(self) -> Iterator[tuple[int, int]]:
        return pairwise(self.bounds.data)

    def stretches(self) -> Iterator["Selection"]:
        """Yield the batches a bounded number of rows at a time, so that what is computed per row takes little room.

        Readers that advance together get the same objects, and share work through `once`.
        """
        for first, stop in pairwise(self.once("stretches", partial(_groups, self.bounds, _STRETCH_ROWS))):
            if self._latest is None or self._latest[0] != first:
                bounds = self.bounds[first : stop + 1].astype(np.int64)
                self._latest = first, Selection(self.order[bounds[0] : bounds[-1]].astype(np.int64), bounds - bounds[0])
            yield self._latest[1]

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]


class Placement(NamedTuple):
    """Where the rows of some batches go, with the batches flattened and laid end to end."""

    lengths: np.ndarray  # how many positions of each row are kept
    targets: np.ndarray  # where each row starts; these rise
    shapes: np.ndarray  # each batch's shape, without the feature axes
    skipped: np.ndarray | None = None  # how many positions of each row come before those that are kept


# From the lengths of some batches' rows, and each batch's bounds among them. Equal ones share their result.
Arrangement = Callable[[np.ndarray, np.ndarray], Placement]


def end_to_end(lengths: np.ndarray, bounds: np.ndarray) -> Placement:
    offsets = offsets_of(lengths)
    return Placement(lengths, offsets[:-1], np.diff(offsets[bounds])[:, None])


def _groups(offsets: np.ndarray, size: int) -> list[int]:
    """Group neighbouring runs, to under twice `size`. Return each group's first run, and then the count of runs.

    >>> _groups(offsets_of([1, 2, 9, 1, 1]), 4)
    [0, 2, 3, 5]
    """
    large = np.diff(offsets) >= size
    ends_group = (offsets[1:-1] // size != offsets[:-2] // size) | large[1:]
    return [0, *(np.flatnonzero(ends_group) + 1).tolist(), len(large)] if len(large) else [0]


def _cut(chunk: Any, bounds: np.ndarray) -> list[Any]:
    return [chunk[start:stop] for start, stop in pairwise(bounds.tolist())]


def _located(column: Column, stretch: Selection) -> tuple[np.ndarray, np.ndarray]:
    return stretch.once(column, partial(column.checked_spans, stretch.order))


def gather_dense(leaf: Column | Array, selection: Selection) -> Iterator[Any]:
    """Yield each batch's rows of a column that is not ragged: a tensor, or a list of strings."""
    column = as_column(leaf)
    if column.kind == "text":
        return map(decode, gather_flat(column, selection), gather_lengths(column, selection))
    return chain.from_iterable(_dense_chunks(column, Copier(column.parts), selection))


def _dense_chunks(column: Column, copier: Copier, selection: Selection) -> Iterator[Iterable[Any]]:
    """See Note [Host gathers]."""
    values, features = column.parts[0], column.features
    for stretch in selection.stretches():
        starts, size = column.checked_spans(stretch.order)[0], stretch.largest
        batch_bytes = max(1, size * copier.position_bytes)
        if len(column.parts) == 1 and isinstance(values, Tensor) and _is_for_torch(values, copier, batch_bytes):
            yield map(partial(values.index_select, 0), _cut(upload(starts, values.device), stretch.bounds))
            continue
        step = min(CHUNK_BATCHES, max(1, CHUNK_BYTES // batch_bytes)) if copier.on_host else 1
        bounds = stretch.bounds.tolist()
        for first in range(0, len(stretch), step):
            count = min(step, len(stretch) - first)
            chunk = copier.take(starts[bounds[first] : bounds[first + count]])
            if isinstance(chunk, Tensor):
                yield (chunk,)
            elif len(chunk) == count * size:  # numpy steps through an axis faster than Python can slice
                yield map(torch.from_numpy, chunk.reshape(count, size, *features))
            else:
                yield map(torch.from_numpy, _cut(chunk, stretch.bounds[first : first + count + 1] - bounds[first]))


def _is_for_torch(values: Tensor, copier: Copier, batch_bytes: int) -> bool:
    """Whether torch has to select these rows, or gains from its pool of threads, which wake faster than ours start."""
    if not copier.on_host:
        return True
    plain = values.is_floating_point() and values.ndim == 2 and values.is_contiguous()
    return plain and torch.get_num_threads() > 1 and batch_bytes > CHUNK_BYTES


def gather_lengths(column: Column, selection: Selection) -> Iterator[np.ndarray]:
    """Yield the lengths of each batch's rows, as new arrays."""
    for stretch in selection.stretches():
        yield from map(np.ndarray.copy, _cut(_located(column, stretch)[1], stretch.bounds))


def gather_offsets(column: Column, selection: Selection) -> Iterator[np.ndarray]:
    """Yield where each row starts when a batch's rows lie end to end, and where the last one ends, as new arrays."""
    for stretch, _, placed in placements(column, selection, end_to_end):
        offsets = np.append(placed.targets, placed.targets[-1] + placed.lengths[-1])
        yield from (offsets[start : stop + 1] - offsets[start] for start, stop in stretch.spans())


def gather_flat(column: Column, selection: Selection) -> Iterator[Tensor]:
    """Yield the values of each batch's rows, end to end."""
    return gather_arranged(column, selection, end_to_end, zero(column.dtype))


Placed = tuple[Selection, np.ndarray, Placement]


def placements(column: Column, selection: Selection, arrange: Arrangement) -> Iterator[Placed]:
    """Yield each stretch of batches, where its rows' kept positions start in the column, and where they go."""
    for stretch in selection.stretches():
        starts, lengths = _located(column, stretch)
        placed = stretch.once((column, arrange), partial(arrange, lengths, stretch.bounds))
        yield stretch, starts if placed.skipped is None else starts + placed.skipped, placed


def gather_arranged(column: Column, selection: Selection, arrange: Arrangement, fill: Tensor) -> Iterator[Tensor]:
    """Yield each batch's rows where `arrange` places them, with the 0-d `fill` between."""
    return chain.from_iterable(_laid_out(Copier(column.parts, fill), placements(column, selection, arrange)))


def gather_positions(column: Column, selection: Selection, arrange: Arrangement) -> Iterator[Tensor]:
    """Yield, on the host, each arranged value's position in its row, and 0 at padding."""
    runs = ((part, np.zeros_like(starts), placed) for part, starts, placed in placements(column, selection, arrange))
    return chain.from_iterable(_laid_out(Numberer(rising=True), runs))


def gather_row_numbers(column: Column, selection: Selection, arrange: Arrangement, first: int) -> Iterator[Tensor]:
    """Yield, on the host, the number of each arranged value's row in its batch, from `first` on, and 0 at padding."""
    stretches = placements(column, selection, arrange)
    runs = ((part, positions(first, np.diff(part.bounds)), placed) for part, _, placed in stretches)
    return chain.from_iterable(_laid_out(Numberer(rising=False), runs))


def _laid_out(copier: Copier | Numberer, stretches: Iterable[Placed]) -> Iterator[Iterable[Tensor]]:
    """Yield the batches of one chunk after another. See Note [Host gathers]."""
    for stretch, starts, placed in stretches:
        sizes, shapes = placed.shapes.prod(1), [(*shape, *copier.features) for shape in placed.shapes.tolist()]
        costs = np.maximum(sizes * copier.position_bytes, CHUNK_BYTES // CHUNK_BATCHES)
        groups = np.array(_groups(offsets_of(costs), CHUNK_BYTES) if copier.on_host else range(len(stretch) + 1))
        ends, rows = offsets_of(sizes), stretch.bounds[groups]
        bases = ends[groups]
        targets = placed.targets - bases[:-1].repeat(np.diff(rows))
        offsets = ((ends[:-1] - bases[:-1].repeat(np.diff(groups))) * copier.position_bytes).tolist()
        chunks = zip(pairwise(groups.tolist()), pairwise(rows.tolist()), np.diff(bases).tolist(), strict=True)
        for (first, stop), (low, high), total in chunks:
            chunk = copier.lay_out(starts[low:high], placed.lengths[low:high], targets[low:high], total)
            if isinstance(chunk, Tensor):
                yield (chunk.view(shapes[first]),)
            else:
                views = map(_view, shapes[first:stop], repeat(chunk.dtype), repeat(chunk), offsets[first:stop])
                yield map(torch.from_numpy, views)


def row_blocks(column: Column) -> Iterator[tuple[Array, np.ndarray]]:
    """Yield all rows in order, a few MB at a time: their values end to end, which may be a view, and their lengths."""
    copier, parts = Copier(column.parts), column.parts
    for first in range(0, len(column), _BLOCK_ROWS):
        all_starts, all_lengths = column.checked_spans(np.arange(first, min(first + _BLOCK_ROWS, len(column))))
        for start, stop in pairwise(_groups(offsets_of(all_lengths * copier.position_bytes), _BLOCK_BYTES)):
            starts, lengths = all_starts[start:stop], all_lengths[start:stop]
            offsets = offsets_of(lengths)
            if len(parts) == 1 and np.array_equal(starts - starts[0], offsets[:-1]):
                yield parts[0][starts[0] : starts[0] + offsets[-1]], lengths
            elif column.kind == "dense":
                yield copier.take(starts), lengths
            else:
                yield copier.lay_out(starts, lengths, offsets[:-1], int(offsets[-1])), lengths


def check_cast(column: Column, dtype: torch.dtype, where: str) -> None:
    """Refuse a `dtype` that cannot hold the column's values. They are read only if the two dtypes leave that open."""
    if not always_holds(dtype, column.dtype):
        for values, _ in row_blocks(column):
            for block in blocks(values):
                cast(own_tensor(block), dtype, where)
