"""Gathers of whole batches from one column: dense rows, and ragged rows end to end.

Note [Host gathers]: numpy gathers faster than torch, and small batches gain again when many are gathered at once.
Torch views of such a chunk would share a version counter and save the whole chunk. `torch.from_numpy` on a numpy
slice gives a tensor with a storage of its own. Whatever numpy cannot view goes through torch, one batch at a time,
and so do large batches where torch has several threads to copy them.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchloom._spans import offsets_of, positions
from batchloom.columns.arrays import (
    Array,
    always_holds,
    blocks,
    cast,
    device_of,
    lasting_view,
    own_tensor,
    row_bytes,
    upload,
)
from batchloom.columns.column import Column, as_column

CHUNK_BYTES = 256 * 1024
CHUNK_BATCHES = 64
_BLOCK_BYTES = 1 << 22
_BLOCK_ROWS = 1 << 16


class Selection:
    """The batches to gather: batch `i` holds the rows `order[bounds[i]:bounds[i + 1]]`, and at least one."""

    def __init__(self, order: np.ndarray, bounds: np.ndarray) -> None:
        self.order = order
        self.bounds = bounds
        self.largest = int(np.diff(bounds).max(initial=1))
        self._uploaded: dict[torch.device, Tensor] = {}

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def spans(self) -> Iterator[tuple[int, int]]:
        return pairwise(self.bounds.data)

    def order_on(self, device: torch.device) -> Tensor:
        """Return the order as a tensor. It travels once an epoch, however many columns use it."""
        if device not in self._uploaded:
            self._uploaded[device] = upload(self.order, device)
        return self._uploaded[device]

    def chunks(self, batch_bytes: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return self.parts(int(min(CHUNK_BATCHES, max(1, CHUNK_BYTES // max(1, batch_bytes)))))

    def parts(self, step: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the rows of `step` batches at a time, with their bounds among those rows."""
        for first in range(0, len(self), step):
            bounds = self.bounds[first : first + step + 1]
            start = bounds[0]
            yield self.order[start : bounds[-1]], bounds - start


def _take(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array.take(rows, 0)
    # `take` would first copy the whole array.
    return np.ascontiguousarray(array[rows], dtype=array.dtype.newbyteorder("="))


def _cut(chunk: np.ndarray, bounds: np.ndarray) -> list[np.ndarray]:
    return [chunk[start:stop] for start, stop in pairwise(bounds.tolist())]


def _gains_from_threads(column: Array, selection: Selection) -> bool:
    plain = isinstance(column, Tensor) and column.is_floating_point() and column.ndim == 2 and column.is_contiguous()
    return plain and torch.get_num_threads() > 1 and selection.largest * row_bytes(column) > CHUNK_BYTES


def gather_dense(leaf: Column | Array, selection: Selection) -> Iterator[Any]:
    """Yield each batch's rows of a column that is not ragged. See Note [Host gathers]."""
    (column,) = as_column(leaf).parts
    view = lasting_view(column)
    if view is None or _gains_from_threads(column, selection):
        assert isinstance(column, Tensor)
        order = selection.order_on(column.device)
        return (column.index_select(0, order[start:stop]) for start, stop in selection.spans())

    def chunks() -> Iterator[Iterable[np.ndarray]]:
        size, shape = selection.largest, view().shape[1:]
        for rows, bounds in selection.chunks(size * row_bytes(view())):
            chunk, batches = _take(view(), rows), len(bounds) - 1
            # numpy steps through an axis faster than Python can slice.
            yield chunk.reshape(batches, size, *shape) if len(rows) == batches * size else _cut(chunk, bounds)

    return map(torch.from_numpy, chain.from_iterable(chunks()))


def gather_lengths(column: Column, selection: Selection) -> Iterator[np.ndarray]:
    """Yield the lengths of each batch's rows."""
    for rows, bounds in selection.chunks(selection.largest * 8):
        yield from _cut(column.locate(rows)[1], bounds)


def gather_flat(column: Column, selection: Selection) -> Iterator[Tensor]:
    """Yield the values of each batch's rows, end to end. See Note [Host gathers]."""
    (values,) = column.parts
    view = lasting_view(values)
    mean_batch = selection.largest * len(values) / len(column)
    for rows, bounds in selection.chunks(mean_batch * (8 if view is None else max(8, row_bytes(view())))):
        starts, lengths = column.locate(rows)
        index, value_bounds = positions(starts, lengths), offsets_of(lengths)[bounds]
        if view is not None:
            yield from map(torch.from_numpy, _cut(_take(view(), index), value_bounds))
        else:
            assert isinstance(values, Tensor)
            for part in _cut(index, value_bounds):
                yield values.index_select(0, upload(part, device_of(values)))


def row_blocks(column: Column) -> Iterator[tuple[Array, np.ndarray]]:
    """Yield all rows in order, a few MB at a time: their values end to end, which may be a view, and their lengths."""
    (values,) = column.parts
    for first in range(0, len(column), _BLOCK_ROWS):
        starts, lengths = column.locate(np.arange(first, min(first + _BLOCK_ROWS, len(column))))
        block_of_row = lengths.cumsum() * row_bytes(values) // _BLOCK_BYTES
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(block_of_row)) + 1).tolist(), len(starts)]):
            yield values[starts[start] : starts[stop - 1] + lengths[stop - 1]], lengths[start:stop]


def check_cast(column: Column, dtype: torch.dtype, where: str) -> None:
    """Refuse a `dtype` that cannot hold the column's values. They are read only if the two dtypes leave that open."""
    if not always_holds(dtype, column.dtype):
        for values, _ in row_blocks(column):
            for block in blocks(values):
                cast(own_tensor(block), dtype, where)
