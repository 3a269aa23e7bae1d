"""One field of samples as a padded tensor. Each function also returns the rows' lengths before any cut."""

from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchloom._spans import positions, round_up
from batchloom.collate.fields import Field
from batchloom.collate.options import fill_value
from batchloom.columns import tree
from batchloom.columns.arrays import cast, host_view, upload
from batchloom.columns.padding import Padding
from batchloom.columns.samples import as_tensors, concatenate


def pad_vectors(
    field: Field, padding: Padding, val: float | None, dtype: torch.dtype | None
) -> tuple[Tensor, np.ndarray]:
    """Pad rows of one axis, with no torch call per row."""
    values, lengths = concatenate(field.items, field.where, dtype)
    kept = padding.kept(lengths)
    if kept is not lengths:
        values = values[upload(positions(lengths.cumsum() - lengths, kept), values.device)]
    if dtype is not None:
        values = cast(values, dtype, field.where)
    rows, width = len(kept), padding.width(kept)
    if values.numel() == rows * width:
        return values.view(rows, width), lengths
    fill, mask = fill_value(val, values.dtype, field.where), padding.mask(kept, width)
    if (array := host_view(values)) is None:
        places = upload(np.flatnonzero(mask), values.device)
        return fill.to(values.device).repeat(rows * width).index_put((places,), values).view(rows, width), lengths
    padded = np.full((rows, width), fill.numpy()) if val else np.zeros((rows, width), array.dtype)
    padded[mask] = array
    return torch.from_numpy(padded), lengths


def pad_arrays(
    field: Field, padding: Padding, val: float | None, dtype: torch.dtype | None
) -> tuple[Tensor, np.ndarray]:
    """Pad rows of any number of axes."""
    items = field.items
    if list in set(map(type, items)):  # the lists within one sample may differ in length too
        items = [
            pad_arrays(Field(item, field.path), Padding(), val, dtype)[0] if _is_uneven(item) else item
            for item in items
        ]
    tensors = as_tensors(items, field.where, dtype)
    if dtype is not None:
        tensors = [cast(tensor, dtype, field.where) for tensor in tensors]
    sizes = chain.from_iterable([tensor.shape for tensor in tensors])
    shapes = np.fromiter(sizes, np.int64).reshape(len(items), -1)
    lengths, largest = shapes[:, 0].copy(), shapes.max(0)
    kept = padding.kept(lengths)
    width = padding.width(kept)
    features = np.where(shapes.min(0) < largest, round_up(largest, padding.round_to), largest)[1:].tolist()
    if kept[0] == width and (shapes == (width, *features)).all():
        return torch.stack(tensors), lengths
    fill = fill_value(val, tensors[0].dtype, field.where).to(tensors[0].device)
    shape = (len(tensors), width, *features)
    if (shapes[:, 1:] == features).all():
        rows = tensors if kept is lengths else [tensor[: padding.max_length] for tensor in tensors]
        return _cat_with_gaps(rows, (width - kept).tolist(), fill, padding.left).view(shape), lengths
    batch = fill.expand(shape).clone(memory_format=torch.contiguous_format)
    for row, (tensor, length) in enumerate(zip(tensors, kept.tolist(), strict=True)):
        if length:
            along = slice(width - length, None) if padding.left else slice(length)
            place: Any = (row, along, *map(slice, tensor.shape[1:]))
            batch[place] = tensor[:length]
    return batch, lengths


def _cat_with_gaps(rows: list[Tensor], gaps: list[int], fill: Tensor, left: bool) -> Tensor:
    """Join rows, each with its gap of padding. This writes each place of the batch once."""
    block = fill.expand(max(gaps), *rows[0].shape[1:]).contiguous()
    blocks_by_gap = {gap: block[:gap] for gap in set(gaps)}
    beside = map(blocks_by_gap.__getitem__, gaps)
    pairs = zip(beside, rows, strict=True) if left else zip(rows, beside, strict=True)
    return torch.cat(list(chain.from_iterable(pairs))).contiguous()


def _is_uneven(item: Any) -> bool:
    """Whether `item` is nested lists that differ in length at some depth."""
    level = [item]
    for _ in range(tree.MAX_DEPTH):
        if not level or not all(isinstance(each, list) for each in level):
            break
        if len(set(map(len, level))) > 1:
            return True
        level = list(chain.from_iterable(level))
    return False
