"""`Pack`: several rows to each line of a batch."""

from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from batchloom._checks import flag
from batchloom._spans import fill_in_order, offsets_of, positions
from batchloom.collate.base import Sizing
from batchloom.collate.fields import Field
from batchloom.collate.options import check_val, field_name, fill_value
from batchloom.collate.parts import Part, mapped
from batchloom.collate.sequences import Derived, SequenceCollate, sibling_readers, siblings_of
from batchloom.columns import tree
from batchloom.columns.arrays import host_view, send, upload
from batchloom.columns.column import Column
from batchloom.columns.gather import gather_flat, gather_lengths
from batchloom.columns.padding import pad_rows
from batchloom.columns.samples import concatenate
from batchloom.sampling.packing import MAX_PACK_LENGTH
from batchloom.sampling.strategies import size


class Pack(SequenceCollate):
    """Lay the rows, in order, into packs of one length. Fields that are no sequences keep one entry per row.

    Args:
        length: The positions in a pack. Leave it out in a loader with `Packing`.
        val: The number that pads each pack's end, by default 0.
        position_ids: The name of a new field that counts from 0 in each row, or None for no such field.
        segment_ids: The name of a new field that is 1 + the row's number in the batch and 0 at padding, or None.
        blank_first: Puts `val` at each row's first position. A causal model must not learn that label from the row
            before.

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
    ) -> None:
        self.length = None if length is None else size("length", length, MAX_PACK_LENGTH)
        self.val = check_val(val)
        self.position_ids = field_name("position_ids", position_ids)
        self.segment_ids = field_name("segment_ids", segment_ids)
        if position_ids is not None and position_ids == segment_ids:
            raise ValueError(f"position_ids and segment_ids are both named {segment_ids!r}. Give each its own name.")
        self.blank_first = flag("blank_first", blank_first)

    @property
    def sizing(self) -> Sizing:
        return Sizing(padded=False)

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
                f"{self.length}. Raise the length to at least {lengths.max()}, or cut the rows."
            )
        return self.length

    def join_field(self, field: Field) -> Part:
        values, lengths = concatenate(field.items, field.where)
        length = self._check(lengths, field.where)
        batch = self._packed(length, fill_value(self.val, values.dtype, field.where), values, lengths)
        return Part(batch, siblings_of(lengths, self._derived(length, values.device)))

    def read_column(self, column: Column, path: tree.Path) -> Part:
        where = tree.name(path)
        length = self._check(column.row_lengths(), where)
        pack = partial(self._packed, length, fill_value(self.val, column.dtype, where))
        read = mapped(pack, partial(gather_flat, column), partial(gather_lengths, column))
        return Part(read, sibling_readers(column, self._derived(length, column.device)))

    def _packed(self, length: int, fill: Tensor, values: Tensor, lengths: np.ndarray) -> Tensor:
        starts, cuts = _places(lengths, length)
        blanked = starts[lengths > 0] if self.blank_first else starts[:0]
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

    def _derived(self, length: int, device: torch.device) -> list[Derived]:
        def packed(numbers: np.ndarray, lengths: np.ndarray) -> Tensor:
            _, cuts = _places(lengths, length)
            return upload(_lay_out(numbers, cuts, length, np.zeros((), np.int64)), device)

        def position_ids(lengths: np.ndarray) -> Tensor:
            return packed(positions(0, lengths), lengths)

        def segment_ids(lengths: np.ndarray) -> Tensor:
            return packed(np.arange(1, len(lengths) + 1).repeat(lengths), lengths)

        return [
            Derived(self.position_ids, position_ids, ("positions", length)),
            Derived(self.segment_ids, segment_ids, ("segments", length)),
        ]


def _places(lengths: np.ndarray, length: int) -> tuple[np.ndarray, list[int]]:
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
