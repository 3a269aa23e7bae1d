"""Copying positions out of a column's parts, or numbering them, in two forms that give the same result.

The compiled form serves contiguous arrays on the host. The portable one serves all else: it lists the position that
each place of the result comes from, and selects these with numpy or, where numpy has no view of the values, with torch.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from batchloom._spans import offsets_of, positions
from batchloom.columns import compiled
from batchloom.columns.arrays import (
    NUMPY_DTYPES,
    Array,
    device_of,
    dtype_of,
    host_view,
    own_tensor,
    row_bytes,
    send,
    upload,
    zero,
)
from batchloom.columns.mapped import Readahead

THREAD_BYTES = 512 * 1024  # to start a thread takes about as long as to copy this


class Copier:
    """Copies from a column's parts, for one pass. Results are new arrays if it is `on_host`, and else new tensors.

    The 0-d `fill`, by default zero, goes between spans.
    """

    def __init__(self, parts: Sequence[Array], fill: Tensor | None = None) -> None:
        self._given, self.features = parts, tuple(parts[0].shape[1:])
        self._bounds, self._dtype = offsets_of([part.shape[0] for part in parts]), NUMPY_DTYPES.get(dtype_of(parts[0]))
        self._fill = zero(dtype_of(parts[0])) if fill is None else fill
        self._tensors = [part for part in parts if isinstance(part, Tensor)]
        self._open()

    def _open(self) -> None:
        parts = self._given
        views = [view for view in map(host_view, parts) if view is not None]
        self.on_host, self.position_bytes = len(views) == len(parts), row_bytes(parts[0])
        self._parts: Sequence[Array] = views if self.on_host else parts
        self._addresses = list(map(Tensor.data_ptr, self._tensors)) if self.on_host else []
        contiguous = self.on_host and all(view.flags.c_contiguous and view.dtype.isnative for view in views)
        self._is_compiled = contiguous and self.position_bytes > 0 and compiled.kernel is not None
        self._source = compiled.kernel.hold(tuple(views), self.position_bytes) if self._is_compiled else None
        self._pattern = self._fill.numpy().tobytes() if self._is_compiled else None
        self._readahead = Readahead(parts, self._bounds) if contiguous and Readahead.serves(parts) else None

    def _prepare(self, starts: np.ndarray, lengths: np.ndarray | int) -> None:
        # When a tensor is sent to another process its memory moves, and numpy's view of it dangles.
        if self._addresses and self._addresses != list(map(Tensor.data_ptr, self._tensors)):
            self._open()
        if self._readahead is not None:
            self._readahead.request(starts, lengths)

    def take(self, starts: np.ndarray) -> Array:
        """Return the positions `starts`."""
        self._prepare(starts, 1)
        if self._is_compiled:
            out = np.empty((len(starts), *self.features), self._dtype)
            compiled.kernel.take(self._source, out, starts, _threads(out))
            return out
        if len(self._parts) == 1:
            return _select(self._parts[0], starts)
        numbers = self._part_numbers(starts)
        order = numbers.astype(np.min_scalar_type(len(self._parts))).argsort(kind="stable")
        within, groups = (starts - self._bounds[numbers])[order], offsets_of(np.bincount(numbers)).tolist()
        spans = zip(self._parts, pairwise(groups), strict=False)
        pieces = [_select(part, within[start:stop]) for part, (start, stop) in spans if start < stop]
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        return _select(self._join(pieces), places)

    def lay_out(self, starts: np.ndarray, lengths: np.ndarray, targets: np.ndarray, total: int) -> Array:
        """Return `total` positions with each span at its target, and the fill elsewhere. The targets rise."""
        self._prepare(starts, lengths)
        if self._is_compiled:
            out = np.empty((total, *self.features), self._dtype)
            compiled.kernel.lay_out(self._source, out, starts, lengths, targets, self._pattern, _threads(out))
            return out
        fill = self._fill
        if not (used := int(lengths.sum())):
            blank = send(fill, device_of(self._parts[0])).expand(total, *self.features)
            return self._join([self._parts[0][:0], blank.numpy() if self.on_host else blank])  # keeps autograd's link
        values = self._parts[0]
        if len(self._parts) > 1:
            numbers = self._part_numbers(starts)
            spans = zip(numbers.tolist(), (starts - self._bounds[numbers]).tolist(), lengths.tolist(), strict=True)
            values = self._join([self._parts[number][start : start + length] for number, start, length in spans])
            starts = lengths.cumsum() - lengths
        if used == total:
            return _select(values, positions(starts, lengths))
        # Each span is read with the gap before it, and the last also with the gap after it. The gaps are then filled.
        edges = np.empty(2 * len(starts) + 2, np.int64)
        edges[0], edges[1:-1:2], edges[2::2], edges[-1] = 0, targets, targets + lengths, total
        runs = edges[1:] - edges[:-1]
        read = runs[:-1:2] + lengths
        read[-1] += runs[-1]
        selected = _select(values, positions(starts - runs[:-1:2], read), clip=True)
        is_gap = (np.arange(len(runs)) & 1 == 0).repeat(runs)
        if isinstance(selected, np.ndarray):
            selected[is_gap] = fill.numpy()
            return selected
        gaps = upload(is_gap, selected.device).view(-1, *(1 for _ in self.features))
        return torch.where(gaps, send(fill, selected.device), selected)

    def _part_numbers(self, starts: np.ndarray) -> np.ndarray:
        return self._bounds[1:-1].searchsorted(starts, "right")

    def _join(self, pieces: Sequence[Array]) -> Array:
        if self.on_host:
            return np.concatenate(pieces, dtype=self._dtype)
        return torch.cat([piece if isinstance(piece, Tensor) else own_tensor(piece) for piece in pieces])


def compiled_lay_out(
    parts: tuple[np.ndarray, ...], starts: np.ndarray, lengths: np.ndarray, targets: np.ndarray, total: int, fill: bytes
) -> np.ndarray:
    """Like `Copier.lay_out`, for contiguous arrays that serve only once. It needs the kernel."""
    first = parts[0]
    out = np.empty((total, *first.shape[1:]), first.dtype)
    source = compiled.kernel.hold(parts, row_bytes(first))
    compiled.kernel.lay_out(source, out, starts, lengths, targets, fill, _threads(out))
    return out


class Numberer:
    """Stands in for a `Copier`. Each span counts up from its start if `rising`, and else repeats that number."""

    on_host, position_bytes, features = True, 8, ()

    def __init__(self, rising: bool) -> None:
        self._rising = rising

    def lay_out(self, starts: np.ndarray, lengths: np.ndarray, targets: np.ndarray, total: int) -> Array:
        """Return `total` numbers with each span at its target, and 0 elsewhere.

        >>> Numberer(rising=True).lay_out(np.array([5, 1]), np.array([2, 1]), np.array([0, 3]), 5).tolist()
        [5, 6, 0, 1, 0]
        """
        if compiled.kernel is not None:
            out = np.empty(total, np.int64)
            compiled.kernel.count(out, starts, lengths, targets, self._rising)
            return out
        out = np.zeros(total, np.int64)
        out[positions(targets, lengths)] = positions(starts, lengths) if self._rising else starts.repeat(lengths)
        return out


def spans_of(offsets: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where each of these rows starts, and how long it is."""
    if compiled.kernel is not None and offsets.dtype == np.int64 and offsets.flags.c_contiguous:
        out = np.empty((2, len(rows)), np.int64)
        compiled.kernel.locate(out, offsets, np.ascontiguousarray(rows, np.int64))
        return out[0], out[1]
    starts = offsets.take(rows)
    return starts, offsets[1:].take(rows) - starts


def _threads(out: np.ndarray) -> int:
    return min(torch.get_num_threads(), out.nbytes // THREAD_BYTES)


def _select(values: Array, index: np.ndarray, clip: bool = False) -> Array:
    """Return `values[index]`, contiguous and in this machine's byte order. `clip` moves a stray index inside."""
    if isinstance(values, np.ndarray) and values.flags.c_contiguous and values.flags.aligned and values.dtype.isnative:
        return values.take(index, 0, mode="clip" if clip else "raise")
    index = index.clip(0, len(values) - 1) if clip else index
    if isinstance(values, Tensor):
        return values.index_select(0, upload(index, values.device))
    # `take` would first copy the whole array.
    return np.ascontiguousarray(values[index], dtype=values.dtype.newbyteorder("="))
