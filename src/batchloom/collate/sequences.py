"""The base of collates for sequences. Given whole samples, they treat the sequence fields and stack the rest."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from batchloom._options import describe
from batchloom.collate.base import Collate, Part, join_readers, join_values
from batchloom.collate.fields import Field, is_value, split_fields
from batchloom.columns import tree
from batchloom.columns.arrays import cast, zero
from batchloom.columns.gather import gather_dense
from batchloom.columns.ragged import Ragged
from batchloom.columns.rows import ragged_columns
from batchloom.columns.samples import NUMBERS, stack


class SequenceCollate(Collate):
    # The sequence fields, if a loader has found them out. One batch cannot always tell.
    _sequences: frozenset[tree.Path] | None = None

    @abstractmethod
    def _join(self, field: Field) -> Part:
        """Collate one field of sequences."""

    @abstractmethod
    def _gather(self, column: Ragged, path: tree.Path) -> Part:
        """Check one ragged column, and return its reader."""

    def with_sequences(self, paths: frozenset[tree.Path]) -> Self:
        """Return a copy that takes these fields for sequences, even in a batch whose rows are equally long."""
        return self.replace(_sequences=paths or None)

    def alters_equal_lengths(self) -> bool:
        """Whether sequences that happen to be equally long come out otherwise than stacked."""
        return True

    def _from_samples(self, samples: Sequence[Any], path: tree.Path) -> Part:
        if is_value(samples):
            field = Field(samples, path)
            return self._join(field) if field.is_array else self._other(field, alone=True)
        chosen = self._find_sequences(split_fields(samples, path)) if self.alters_equal_lengths() else None

        def leaf(items: Sequence[Any], path: tree.Path) -> Part:
            field = Field(items, path)
            return self._join(field) if (chosen is None or path in chosen) and field.is_array else self._other(field)

        return tree.fold_many(samples, leaf, is_value, join_values, path)

    def _find_sequences(self, fields: Mapping[tree.Path, Field]) -> set[tree.Path]:
        varying = {path for path, field in fields.items() if field.varies}
        if self._sequences is not None or varying:
            return varying | (self._sequences or set())
        arrays = {path: field for path, field in fields.items() if field.is_array}
        if len({field.lengths for field in arrays.values()}) == 1:
            return set(arrays)
        raise ValueError(
            f"{type(self).__name__} cannot tell which fields are sequences: none varies in this batch, and those with "
            f"an axis are {[field.where for field in arrays.values()]}. Name the sequences in a Group."
        )

    def _other(self, field: Field, *, alone: bool = False) -> Part:
        """Collate a field that is no sequence."""
        if alone:
            raise ValueError(self._nothing_to_do(field.where))
        return Part(plain(field))

    def _from_columns(self, data: Any, path: tree.Path) -> Part:
        if isinstance(data, Tensor | np.ndarray) and data.ndim > 1:  # named for this collate, so its rows are sequences
            data = Ragged(
                data.reshape(len(data) * data.shape[1], *data.shape[2:]), np.arange(len(data) + 1) * data.shape[1]
            )
        if not ragged_columns(data):
            raise ValueError(self._nothing_to_do(tree.name(path)))

        def leaf(column: Any, path: tree.Path) -> Part:
            return self._gather(column, path) if isinstance(column, Ragged) else Part(partial(gather_dense, column))

        return tree.fold(data, leaf, join_readers, path)

    def _nothing_to_do(self, where: str) -> str:
        return f"{describe(self)} is for sequences, but {where} has none. Leave it out, or give a Ragged column."


def plain(field: Field) -> Any:
    """List strings, keep a field that is always None, and stack the rest."""
    if field.is_text:
        return list(field.items)
    if field.items[0] is None:
        if (row := next((row for row, item in enumerate(field.items) if item is not None), None)) is not None:
            raise ValueError(f"{field.where} is None in sample 0, but not in sample {row}. Fill it in all or none.")
        return None
    return stack(field.items, field.where)


def check_val(val: Any) -> Any:
    if isinstance(val, Tensor | np.generic) and val.ndim == 0:
        val = val.item()
    if val is not None and (not isinstance(val, NUMBERS) or np.array(val).dtype == object):
        raise TypeError(f"val is {val!r:.40}. Give the number to pad with, of at most 64 bits.")
    return val


def fill_value(val: Any, dtype: torch.dtype, where: str) -> Tensor:
    """Return the pad value as a 0-d tensor of `dtype`, if that can hold it."""
    if not val:
        return zero(dtype)
    return cast(torch.from_numpy(np.array(val)), dtype, f"The padding (val) of {where}")
