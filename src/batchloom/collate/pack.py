"""`Pack`: several rows to each line of a batch."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from batchloom._checks import flag
from batchloom._spans import fill_in_order, offsets_of, positions
from batchloom.collate.base import Part, Reader, Sibling, Sizing, mapped
from batchloom.collate.fields import Field
from batchloom.collate.sequences import (
    Derived,
    DType,
    SequenceCollate,
    check_val,
    converting,
    field_name,
    fill_value,
    parse_dtype,
    siblings_of,
)
from batchloom.columns import tree
from batchloom.columns.arrays import cast, host_view, send, upload
from batchloom.columns.column import Column
from batchloom.columns.gather import gather_arranged, gather_flat, gather_lengths, gather_positions, gather_row_numbers
from batchloom.columns.layout import Packs, pad_rows
from batchloom.columns.samples import concatenate
from batchloom.sampling.packing import MAX_PACK_LENGTH
from batchloom.sampling.strategies import size

_gather_segments = partial(gather_row_numbers, first=1)


class Pack(SequenceCollate):
    """Lay the rows, in order, into packs of one length. Fields that are no sequences keep one entry per row.

    A model must be told where the rows are, or they attend to each other. For one of transformers, use `CausalLM`.

    Args:
        length: The positions in a pack. Leave it out in a loader with `Packing`.
        val: The number that pads each pack's end, by default 0.
        position_ids: The name of a new field that counts from 0 in each row, or None for no such field.
        segment_ids: The name of a new field that is 1 + the row's number in the batch and 0 at padding, or None.
        blank_first: Puts `val` at each row's first position. A causal model must not learn that label from the row
            before.
        dtype: A torch or numpy dtype, or its name, to convert the sequences to. It must hold their values.

    >>> {name: field.tolist() for name, field in Pack(4)([{"ids": [7, 8]}, {"ids": [9]}]).items()}
    {'ids': [[7, 8, 9, 0]], 'position_ids': [[0, 1, 0, 0]], 'segment_ids': [[1, 1, 2, 0]]}
    """

    def __init__(
        self,
        length: int | None = None,
        val: float | None = None,
        *,
        position_ids: str | None = "position_ids",
        segment_ids: str | None = "segment_ids",
        blank_first: bool = False,
        dtype: DType | None = None,
    ) -> None:
        self.length = None if length is None else size("length", length, MAX_PACK_LENGTH)
        self.val = check_val(val)
        self.position_ids = field_name("position_ids", position_ids)
        self.segment_ids = field_name("segment_ids", segment_ids)
        if position_ids is not None and position_ids == segment_ids:
            raise ValueError(f"position_ids and segment_ids are both named {segment_ids!r}. Give each its own name.")
        self.blank_first = flag("blank_first", blank_first)
        self.dtype = parse_dtype(dtype)
        if self.dtype is not None:
            fill_value(self.val, self.dtype, "Pack")

    @property
    def sizing(self) -> Sizing:
        return Sizing(padded=False, blank_first=self.blank_first)

    def with_pack_length(self, length: int | None) -> Self:
        if length is None and self.length is None:
            raise ValueError("Pack has no length. Give it one, or use it with the Packing strategy.")
        if length is not None and self.length not in (None, length):
            raise ValueError(f"Packing plans packs of {length}, but Pack has length={self.length}. Leave Pack's out.")
        return self.replace(length=length or self.length)

    def _check(self, lengths: np.ndarray, where: str) -> int:
        if self.length is None:
            raise ValueError("Pack has no length. Give one, or use it in a loader with the Packing strategy.")
        if lengths.max() > self.length:
            raise ValueError(
                f"Row {lengths.argmax()} of {where} has {lengths.max()} positions, so it cannot fit in packs of "
                f"{self.length}. Raise the length to at least {lengths.max()}, or load with Packing(overflow=...)."
            )
        return self.length

    def join_field(self, field: Field) -> Part:
        values, lengths = concatenate(field.items, field.where, self.dtype)
        length = self._check(lengths, field.where)
        values = cast(values, self.dtype or values.dtype, field.where)
        fill = fill_value(self.val, values.dtype, field.where)
        batch = pack_values(values, lengths, length, fill, blank_first=self.blank_first)
        return Part(batch, siblings_of(lengths, self._derived(length, values.device)))

    def read_column(self, column: Column, path: tree.Path) -> Part:
        where = tree.name(path)
        packs = Packs(self._check(lengths := column.row_lengths(), where))
        fill = fill_value(self.val, self.dtype or column.dtype, where)
        read: Reader
        if fill.dtype == column.dtype:
            arrange = packs.place_without_firsts if self.blank_first else packs.place
            read = partial(gather_arranged, column, arrange=arrange, fill=fill)
        else:  # only the new dtype may be able to hold the pad value
            pack = partial(pack_values, length=packs.length, fill=fill, blank_first=self.blank_first)
            read_values = converting(partial(gather_flat, column), column, self.dtype, path)
            read = mapped(pack, read_values, partial(gather_lengths, column))

        def sibling(name: str, gather: Callable[..., Iterator[Tensor]]) -> Sibling:
            read: Reader = partial(gather, column, arrange=packs.place)
            if column.device.type != "cpu":
                read = mapped(partial(send, device=column.device), read)
            return Sibling(name, read, lengths, (gather, packs))

        ids = (self.position_ids, gather_positions), (self.segment_ids, _gather_segments)
        return Part(read, tuple(sibling(name, gather) for name, gather in ids if name is not None))

    def _derived(self, length: int, device: torch.device) -> list[Derived]:
        def position_ids(lengths: np.ndarray) -> Tensor:
            return upload(pack_positions(lengths, length), device)

        def segment_ids(lengths: np.ndarray) -> Tensor:
            return upload(_pack_numbers(np.arange(1, len(lengths) + 1).repeat(lengths), lengths, length), device)

        return [
            Derived(self.position_ids, position_ids, ("positions", length)),
            Derived(self.segment_ids, segment_ids, ("segments", length)),
        ]


def pack_values(values: Tensor, lengths: np.ndarray, length: int, fill: Tensor, *, blank_first: bool = False) -> Tensor:
    """Lay rows, given end to end, into packs of `length`. If they fill them all, the result takes over `values`."""
    starts, cuts = places(lengths, length)
    blanked = starts[lengths > 0] if blank_first else starts[:0]
    packs, features, device = len(cuts) - 1, values.shape[1:], values.device
    if (array := host_view(values)) is not None:
        packed = _lay_out(array, cuts, length, fill.numpy())
        packed.reshape(packs * length, *features)[blanked] = fill.numpy()
        return torch.from_numpy(packed)
    # Torch can select rows of more dtypes than it can write them. The padding is one more row to select.
    index = np.full(packs * length, len(values))
    index[positions(starts, lengths)] = np.arange(len(values))
    index[blanked] = len(values)
    values = torch.cat([values, send(fill, device).expand(1, *features)])
    return values.index_select(0, upload(index, device)).view(packs, length, *features)


def pack_positions(lengths: np.ndarray, length: int) -> np.ndarray:
    """Return each packed value's position in its row, and 0 at padding."""
    return _pack_numbers(positions(0, lengths), lengths, length)


def _pack_numbers(numbers: np.ndarray, lengths: np.ndarray, length: int) -> np.ndarray:
    _, cuts = places(lengths, length)
    return _lay_out(numbers, cuts, length, np.zeros((), np.int64))


def places(lengths: np.ndarray, length: int) -> tuple[np.ndarray, list[int]]:
    """Return where each row starts in the flattened batch, and where the rows' joined values are cut into packs."""
    offsets = offsets_of(lengths)
    firsts = np.array(fill_in_order(offsets, length))
    cuts = offsets[firsts]
    shifts = np.arange(len(cuts) - 1) * length - cuts[:-1]
    return offsets[:-1] + shifts.repeat(firsts[1:] - firsts[:-1]), cuts.tolist()


def _lay_out(values: np.ndarray, cuts: list[int], length: int, fill: np.ndarray) -> np.ndarray:
    shape = (len(cuts) - 1, length, *values.shape[1:])
    if len(values) == shape[0] * length:
        return values.reshape(shape)
    return pad_rows((values[start:stop] for start, stop in pairwise(cuts)), shape, False, fill)
