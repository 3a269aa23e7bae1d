"""`Pad`, which without options is the default collate, and `collate_with_padding`."""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchloom._checks import flag, optional_integer
from batchloom._spans import positions, round_up
from batchloom.collate.base import Part, Reader, Sibling, field_name, join_readers, mapped, parse_dtype
from batchloom.collate.fields import Field
from batchloom.collate.sequences import SequenceCollate, check_val, fill_value
from batchloom.columns import tree
from batchloom.columns.arrays import blocks, cast, device_of, dtype_of, host_view, own_tensor, upload, zero
from batchloom.columns.gather import gather_dense, gather_lengths
from batchloom.columns.padding import Padding, gather_padded
from batchloom.columns.ragged import Ragged
from batchloom.columns.rows import ragged_columns
from batchloom.columns.samples import as_tensors, concatenate, stack

_fill_value = lru_cache(maxsize=64, typed=True)(fill_value)


class Pad(SequenceCollate):
    """Pad every axis that varies with `val` (0 by default), and stack.

    Given whole samples or several columns, it pads the sequences, stacks other numbers and lists strings. The first
    axis is cut to `max_length`, keeping its start, then rounded up to `round_to`, and padded on `side`. `mask` and
    `lengths` name new fields in a mapping batch. `dtype` converts the sequences, if it can hold their values.

    >>> Pad(val=-1, mask="mask")([{"ids": [1, 2]}, {"ids": [3]}])
    {'ids': tensor([[ 1,  2],
            [ 3, -1]]), 'mask': tensor([[ True,  True],
            [ True, False]])}
    """

    def __init__(
        self,
        val: float | None = None,
        dtype: Any = None,
        round_to: int | None = None,
        use_shared_mem: bool = False,
        *,
        side: str = "right",
        max_length: int | None = None,
        mask: str | None = None,
        lengths: str | None = None,
    ) -> None:
        self.val = check_val(val)
        self.dtype = parse_dtype(dtype)
        self.round_to = optional_integer("round_to", round_to)
        self.use_shared_mem = flag("use_shared_mem", use_shared_mem)
        if side not in ("left", "right"):
            raise ValueError(f"side is {side!r}. Give 'left' or 'right'.")
        self.side = side
        self.max_length = optional_integer("max_length", max_length)
        self.mask = field_name("mask", mask)
        self.lengths = field_name("lengths", lengths)
        if mask is not None and mask == lengths:
            raise ValueError(f"mask and lengths are both named {mask!r}. Give each its own name.")
        if self.dtype is not None:
            fill_value(self.val, self.dtype, "Pad")

    @property
    def _padding(self) -> Padding:
        return Padding(self.round_to, self.max_length, self.side == "left")

    def alters_equal_lengths(self) -> bool:
        return any((self.dtype, self.round_to, self.max_length, self.mask, self.lengths))

    def _from_samples(self, samples: Sequence[Any], path: tree.Path) -> Part:
        first = samples[0]
        # A list of vectors is the most common call, and quick enough for the general questions to count.
        vectors = type(first) is Tensor and first.ndim == 1 and first.layout is torch.strided and first.numel() > 0
        part = self._join(Field(samples, path), 1) if vectors else super()._from_samples(samples, path)
        if self.use_shared_mem:
            share([part.value, *(sibling.value for sibling in part.siblings)])
        return part

    def _other(self, field: Field, *, alone: bool = False) -> Part:
        if field.is_array:  # its first axis is fixed, but another may vary
            return Pad(self.val)._join(field)
        part = super()._other(field, alone=alone and bool(self.mask or self.lengths or self.max_length))
        if alone and self.dtype is not None and isinstance(part.value, Tensor):
            return Part(cast(stack(field.items, field.where, self.dtype), self.dtype, field.where))
        return part

    def _join(self, field: Field, rank: int | None = None) -> Part:
        padding = self._padding
        batch, lengths = (self._join_vectors if (rank or field.rank) == 1 else self._join_arrays)(field, padding)
        if self.mask is None and self.lengths is None:
            return Part(batch)
        makers = self._sibling_makers(batch.device).items()
        return Part(batch, tuple(Sibling(name, make(lengths), lengths, kind) for name, (make, kind) in makers))

    def _sibling_makers(self, device: torch.device) -> dict[str, tuple[Any, Any]]:
        padding, makers = self._padding, {}
        if self.mask is not None:
            makers[self.mask] = lambda lengths: upload(padding.mask(padding.kept(lengths)), device), ("mask", padding)
        if self.lengths is not None:
            makers[self.lengths] = lambda lengths: upload(padding.kept(lengths), device), ("lengths", padding)
        return makers

    def _converted(self, values: Tensor, where: str) -> Tensor:
        return values if self.dtype is None else cast(values, self.dtype, where)

    def _join_vectors(self, field: Field, padding: Padding) -> tuple[Tensor, np.ndarray]:
        values, lengths = concatenate(field.items, field.where, self.dtype)
        kept = padding.kept(lengths)
        if kept is not lengths:
            values = values[upload(positions(lengths.cumsum() - lengths, kept), values.device)]
        values, shape = self._converted(values, field.where), (len(kept), padding.width(kept))
        if values.numel() == shape[0] * shape[1]:
            return values.view(shape), lengths
        fill, mask = _fill_value(self.val, values.dtype, field.where), padding.mask(kept, shape[1])
        if (array := host_view(values)) is None:
            batch = fill.to(values.device).repeat(mask.size)
            return batch.index_put((upload(np.flatnonzero(mask), values.device),), values).view(shape), lengths
        padded = np.full(shape, fill.numpy()) if self.val else np.zeros(shape, array.dtype)
        padded[mask] = array
        return torch.from_numpy(padded), lengths

    def _join_arrays(self, field: Field, padding: Padding) -> tuple[Tensor, np.ndarray]:
        items = field.items
        if list in set(map(type, items)):
            inner = Pad(self.val, self.dtype)  # the lists within one sample may differ in length too
            items = [inner._join(Field(item, field.path)).value if _is_uneven(item) else item for item in items]
        tensors = as_tensors(items, field.where, self.dtype)
        if self.dtype is not None:
            tensors = [cast(tensor, self.dtype, field.where) for tensor in tensors]
        shapes = np.fromiter(chain.from_iterable([tensor.shape for tensor in tensors]), np.int64).reshape(
            len(items), -1
        )
        lengths, largest = shapes[:, 0].copy(), shapes.max(0)
        kept = padding.kept(lengths)
        width = padding.width(kept)
        features = np.where(shapes.min(0) < largest, round_up(largest, self.round_to), largest)[1:].tolist()
        if kept[0] == width and (shapes == (width, *features)).all():
            return torch.stack(tensors), lengths
        fill, shape = _fill_value(self.val, tensors[0].dtype, field.where), (len(tensors), width, *features)
        fill = fill.to(tensors[0].device)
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

    def _from_columns(self, data: Any, path: tree.Path) -> Part:
        dense = not ragged_columns(data)
        if isinstance(data, Tensor | np.ndarray) and not self.replace(dtype=None).alters_equal_lengths():
            part = Part(self._converting(partial(gather_dense, data), data, path))
        elif dense and not self.alters_equal_lengths():
            part = tree.fold(data, lambda column, path: Part(partial(gather_dense, column)), join_readers, path)
        else:
            part = super()._from_columns(data, path)
        if not self.use_shared_mem:
            return part
        siblings = (sibling._replace(value=mapped(share, sibling.value)) for sibling in part.siblings)
        return Part(mapped(share, part.value), tuple(siblings))

    def _converting(self, read: Any, values: Any, path: tree.Path) -> Any:
        """Check once that `dtype` holds all the values, so that no batch has to ask."""
        dtype = self.dtype
        if dtype is None or dtype == dtype_of(values):
            return read
        for block in blocks(values):
            cast(own_tensor(block), dtype, tree.name(path))
        return mapped(lambda batch: batch.to(dtype), read)

    def _gather(self, column: Ragged, path: tree.Path) -> Part:
        dtype, device = dtype_of(column.values), device_of(column.values)
        fill = fill_value(self.val, self.dtype or dtype, tree.name(path))
        padding, lengths = self._padding, partial(gather_lengths, column)
        read: Reader
        if fill.dtype == dtype:
            read = partial(gather_padded, column, padding=padding, fill=fill)
        else:  # only the new dtype may be able to hold the pad value
            read = partial(gather_padded, column, padding=padding, fill=zero(dtype))
            read = mapped(partial(_refill, padding, fill), self._converting(read, column.values, path), lengths)
        makers = self._sibling_makers(device).items()
        offsets = column.offsets.numpy()
        return Part(read, tuple(Sibling(name, mapped(make, lengths), offsets, kind) for name, (make, kind) in makers))


def _cat_with_gaps(rows: list[Tensor], gaps: list[int], fill: Tensor, left: bool) -> Tensor:
    """Join rows, each with its gap of padding. This writes each place of the batch once."""
    block = fill.expand(max(gaps), *rows[0].shape[1:]).contiguous()
    blocks_by_gap = {gap: block[:gap] for gap in set(gaps)}
    beside = map(blocks_by_gap.__getitem__, gaps)
    pairs = zip(beside, rows, strict=True) if left else zip(rows, beside, strict=True)
    return torch.cat(list(chain.from_iterable(pairs))).contiguous()


def _refill(padding: Padding, fill: Tensor, batch: Tensor, lengths: np.ndarray) -> Tensor:
    real = upload(padding.mask(padding.kept(lengths)), batch.device)
    return torch.where(real.view(*real.shape, *(1 for _ in batch.shape[2:])), batch, fill)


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


def share(batch: Any) -> Any:
    """Move a batch's tensors into shared memory."""
    for leaf in tree.leaves(batch).values():
        if isinstance(leaf, Tensor):
            leaf.share_memory_()
    return batch


def collate_with_padding(samples: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    """Collate tuples whose fields are tensors, lists of tensors or None, padding with zeros.

    >>> collate_with_padding([(torch.tensor([1, 2]), None), (torch.tensor([3]), None)])
    (tensor([[1, 2],
            [3, 0]]), None)
    """
    samples = list(samples)
    if odd := [sample for sample in samples if not isinstance(sample, tuple | list)]:
        raise TypeError(f"collate_with_padding takes tuples of fields, but got a {type(odd[0]).__name__}. Use Pad().")
    batch = Pad()([tuple(sample) for sample in samples])
    # A field that is always an empty list is a list of no tensors, not a sequence of no values.
    bare = (all(isinstance(item, list) and not item for item in items) for items in zip(*samples, strict=True))
    batch = [() if empty else field for field, empty in zip(batch, bare, strict=True)]
    return tuple(list(field) if isinstance(field, tuple) else field for field in batch)
