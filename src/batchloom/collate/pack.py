"""`Pack`: several rows to each line of a batch."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from batchloom._checks import flag
from batchloom._spans import fill_in_order, offsets_of, positions
from batchloom.collate.base import Part, Sibling, field_name, mapped
from batchloom.collate.fields import Field
from batchloom.collate.sequences import SequenceCollate, check_val, fill_value
from batchloom.columns import tree
from batchloom.columns.arrays import device_of, dtype_of, host_view, upload
from batchloom.columns.gather import gather_flat, gather_lengths
from batchloom.columns.padding import pad_rows
from batchloom.columns.ragged import Ragged
from batchloom.columns.samples import concatenate
from batchloom.sampling.packing import MAX_PACK_LENGTH
from batchloom.sampling.strategies import size


class Pack(SequenceCollate):
    """Lay the rows, in order, into packs of `length` positions, and pad each pack's end with `val`.

    Two new fields say where the rows are. `position_ids` counts from 0 in each row. `segment_ids` is 1 + the row's
    number in the batch, and 0 at padding. Fields that are no sequences keep one entry per row. `blank_first` also puts
    `val` at each row's first position: a causal model must not learn that label from the row before. In a loader with
    `Packing`, `length` may be left out.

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

    def _check(self, lengths: np.ndarray, where: str) -> int:
        if self.length is None:
            raise ValueError("Pack has no length. Give one, or use it in a loader with the Packing strategy.")
        if lengths.max() > self.length:
            raise ValueError(
                f"Row {lengths.argmax()} of {where} has {lengths.max()} positions, so it cannot fit in packs of "
                f"{self.length}. Raise the length to at least {lengths.max()}, or cut the rows."
            )
        return self.length

    def _join(self, field: Field) -> Part:
        values, lengths = concatenate(field.items, field.where)
        length = self._check(lengths, field.where)
        batch = self._packed(length, fill_value(self.val, values.dtype, field.where), values, lengths)
        makers = self._sibling_makers(length, values.device)
        return Part(batch, tuple(Sibling(name, make(lengths), lengths, (ids, length)) for name, ids, make in makers))

    def _gather(self, column: Ragged, path: tree.Path) -> Part:
        where, offsets, lengths = tree.name(path), column.offsets.numpy(), partial(gather_lengths, column)
        length = self._check(np.diff(offsets), where)
        pack = partial(self._packed, length, fill_value(self.val, dtype_of(column.values), where))
        makers = self._sibling_makers(length, device_of(column.values))
        siblings = (Sibling(name, mapped(make, lengths), offsets, (ids, length)) for name, ids, make in makers)
        return Part(mapped(pack, partial(gather_flat, column), lengths), tuple(siblings))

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
        index[positions(starts, lengths)], index[blanked] = np.arange(len(values)), len(values)
        values = torch.cat([values, fill.to(device, non_blocking=True).expand(1, *features)])
        return values.index_select(0, upload(index, device)).view(packs, length, *features)

    def _sibling_makers(self, length: int, device: torch.device) -> list[tuple[str, str, Callable[..., Tensor]]]:
        def make(ids: str, lengths: np.ndarray) -> Tensor:
            numbers = positions(0, lengths) if ids == "position" else np.arange(1, len(lengths) + 1).repeat(lengths)
            return upload(_lay_out(numbers, _places(lengths, length)[1], length, np.zeros((), np.int64)), device)

        names = {"position": self.position_ids, "segment": self.segment_ids}
        return [(name, ids, partial(make, ids)) for ids, name in names.items() if name is not None]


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
