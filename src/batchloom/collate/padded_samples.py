"""One field of samples as a padded tensor."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchloom._spans import positions, round_up
from batchloom.collate.fields import Field
from batchloom.collate.sequences import fill_value
from batchloom.columns import compiled, tree
from batchloom.columns.arrays import canonical, cast, dtype_of, host_view, scalar_on, upload
from batchloom.columns.copier import compiled_lay_out
from batchloom.columns.layout import Arrangement
from batchloom.columns.samples import as_tensors, concatenate


def pad_vectors(
    field: Field, padding: Arrangement, val: float | None, dtype: torch.dtype | None
) -> tuple[Tensor, np.ndarray]:
    """Pad rows of one axis, with no torch call per row. Also return their lengths before any cut."""
    values, lengths = concatenate(field.items, field.where, dtype)
    kept = padding.kept(lengths)
    if kept is not lengths:
        values = values[
            upload(positions(lengths.cumsum() - (kept if padding.keep_end else lengths), kept), values.device)
        ]
    if dtype is not None:
        values = cast(values, dtype, field.where)
    rows, width = len(kept), padding.width(kept)
    if values.numel() == rows * width:
        return values.view(rows, width), lengths
    mask = padding.mask(kept, width)
    if (array := host_view(values)) is None:
        fill, places = fill_value(val, values.dtype, field.where), upload(np.flatnonzero(mask), values.device)
        return scalar_on(fill, values.device).repeat(rows * width).index_put((places,), values).view(
            rows, width
        ), lengths
    padded = np.zeros((rows, width), array.dtype)
    if val:
        padded[...] = fill_value(val, values.dtype, field.where).numpy()
    padded[mask] = array
    return torch.from_numpy(padded), lengths


def pad_arrays(
    field: Field, padding: Arrangement, val: float | None, dtype: torch.dtype | None
) -> tuple[Tensor, np.ndarray]:
    """Pad rows of any number of axes. Also return their extents before any cut."""
    kinds = set(map(type, field.items))
    arrays = _alike_on_host(field.items, kinds) if field.axes == (0,) and compiled.kernel else None
    if arrays and dtype in (None, dtype_of(arrays[0], field.where)):
        lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
        return _pad_compiled(arrays, lengths, padding, val, field.where), lengths[:, None]
    if field.axes == (0,) and not (list in kinds and any(map(_is_uneven, field.items))):
        tensors = _converted(field.items, field.where, dtype)
        sizes = chain.from_iterable([tensor.shape for tensor in tensors])
        shapes = np.fromiter(sizes, np.int64).reshape(len(tensors), -1)
        if (shapes[:, 1:] == shapes[0, 1:]).all():
            lengths = shapes[:, 0].copy()
            return _pad_first_axis(tensors, lengths, padding, val, field.where), lengths[:, None]
        field = Field(tensors, field.path, field.named_axes)  # so that nothing is converted twice
    box = _Box(field, padding)
    pieces = list(box.pieces())
    tensors = _converted([piece for _, piece in pieces] or [[]], field.where, dtype)
    fill = scalar_on(fill_value(val, tensors[0].dtype, field.where), tensors[0].device)
    batch = fill.expand(len(field.items), *box.sizes).clone(memory_format=torch.contiguous_format)
    for (place, _), tensor in zip(pieces, tensors, strict=False):
        if tensor.ndim != field.rank:
            raise ValueError(f"{field.where} holds lists of unequal depth. Give all the same number of axes.")
        batch[place] = tensor[box.cuts] if padding.max_length else tensor
    return batch, field.extents


def real_positions(field: Field, padding: Arrangement) -> np.ndarray:
    """Return a mask over the rows and the sequence axes of what `pad_arrays` gives."""
    box = _Box(field, padding)
    mask = np.zeros((len(field.items), *(box.sizes[axis] for axis in field.axes)), dtype=bool)
    for (row, *along), _ in box.pieces():
        mask[row, *(along[axis] for axis in field.axes)] = True
    return mask


class _Box:
    """The room that each row of a field gets, and where its values lie in it."""

    def __init__(self, field: Field, padding: Arrangement) -> None:
        self._field = field
        self._left = [padding.left and axis in field.axes for axis in range(field.rank)]
        self.cuts = tuple(padding.cut if axis in field.axes else slice(None) for axis in range(field.rank))
        self.sizes = []
        for axis, lengths in enumerate(field.shapes.T):
            if axis in field.axes:
                self.sizes.append(padding.width(padding.kept(lengths)))
            elif field.named_axes is None and axis in field.varying_axes:
                self.sizes.append(round_up(int(lengths.max()), padding.round_to))
            else:
                self.sizes.append(int(lengths.max()))

    def pieces(self) -> Iterator[tuple[tuple[Any, ...], Any]]:
        """Yield each array or innermost list, `[]` aside, with all the field's axes, after its index."""
        for row, item in enumerate(self._field.items):
            for place, piece in self._pieces(item, 0):
                yield (row, *place), piece

    def _pieces(self, item: Any, axis: int) -> Iterator[tuple[tuple[slice, ...], Any]]:
        if not isinstance(item, list | tuple) or axis == len(self.sizes) - 1:
            shape = (len(item),) if isinstance(item, list | tuple) else getattr(item, "shape", ())
            if shape != (0,):
                yield tuple(map(self._span, range(axis, len(self.sizes)), shape)), item
            return
        for start, inner in enumerate(item[self.cuts[axis]], self._span(axis, len(item)).start):
            for place, piece in self._pieces(inner, axis + 1):
                yield (slice(start, start + 1), *place), piece[None] if hasattr(piece, "shape") else [piece]

    def _span(self, axis: int, length: int) -> slice:
        kept, size = len(range(length)[self.cuts[axis]]), self.sizes[axis]
        return slice(size - kept, size) if self._left[axis] else slice(0, kept)


def _converted(items: Any, where: str, dtype: torch.dtype | None) -> list[Tensor]:
    tensors = as_tensors(items, where, dtype)
    return tensors if dtype is None else [cast(tensor, dtype, where) for tensor in tensors]


def _alike_on_host(items: Sequence[Any], kinds: set[type]) -> tuple[np.ndarray, ...] | None:
    """Return contiguous views of the rows, if they hold values and differ in nothing but their length."""
    if kinds not in ({Tensor}, {np.ndarray}):
        return None
    try:
        arrays = tuple(map(Tensor.numpy, items) if Tensor in kinds else items)
    except (RuntimeError, TypeError):  # they need a gradient, or only torch knows their device or dtype
        return None
    if len({(array.dtype, array.shape[1:], array.flags.c_contiguous) for array in arrays}) > 1:
        return None
    first = arrays[0]
    return arrays if first.flags.c_contiguous and first.dtype.isnative and any(each.size for each in arrays) else None


def _pad_compiled(
    rows: tuple[np.ndarray, ...], lengths: np.ndarray, padding: Arrangement, val: float | None, where: str
) -> Tensor:
    kept = padding.kept(lengths)
    width = padding.width(kept)
    total, fill = len(rows) * width, bytes(1)
    if val and kept.min() < width:
        fill = fill_value(val, dtype_of(rows[0]), where).numpy().tobytes()
    targets = np.arange(0, total, width, dtype=np.int64)
    if padding.left:
        targets += width - kept
    batch = compiled_lay_out(
        rows, np.add.accumulate(lengths) - (kept if padding.keep_end else lengths), kept, targets, total, fill
    )
    return torch.from_numpy(canonical(batch.reshape(len(rows), width, *batch.shape[1:])))


def _pad_first_axis(
    rows: list[Tensor], lengths: np.ndarray, padding: Arrangement, val: float | None, where: str
) -> Tensor:
    kept = padding.kept(lengths)
    width = padding.width(kept)
    if kept is not lengths:
        rows = [row[padding.cut] for row in rows]
    if kept.min() == width:
        return torch.stack(rows)
    fill = scalar_on(fill_value(val, rows[0].dtype, where), rows[0].device)
    joined = _cat_with_gaps(rows, (width - kept).tolist(), fill, padding.left)
    return joined.view(len(rows), width, *rows[0].shape[1:])


def _cat_with_gaps(rows: list[Tensor], gaps: list[int], fill: Tensor, left: bool) -> Tensor:
    """Join rows, each with its gap of padding. This writes each place of the batch once."""
    block = fill.expand(max(gaps), *rows[0].shape[1:]).contiguous()
    blocks_by_gap = {gap: block[:gap] for gap in set(gaps)}
    beside = map(blocks_by_gap.__getitem__, gaps)
    pairs = zip(beside, rows, strict=True) if left else zip(rows, beside, strict=True)
    return torch.cat(list(chain.from_iterable(pairs))).contiguous()


def _is_uneven(item: Any) -> bool:
    """Whether `item` is lists that `as_tensor` cannot take: of arrays, or of lists that differ in length."""
    level = [item]
    for _ in range(tree.MAX_DEPTH):
        if not level or not all(isinstance(each, list) for each in level):
            break
        if len(set(map(len, level))) > 1:
            return True
        level = list(chain.from_iterable(level))
        if level and isinstance(level[0], Tensor | np.ndarray):
            return True
    return False
