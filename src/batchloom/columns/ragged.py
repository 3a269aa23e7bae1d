"""A column whose rows vary in length."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchloom._spans import offsets_of
from batchloom.columns.arrays import Array, check_array, device_of, own_tensor
from batchloom.columns.samples import concatenate


class Ragged:
    """Rows of varying length: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    `values` is the tensor or array that was given, not a copy, and may have feature axes. `offsets` is an int64 tensor
    on the CPU wherever the values are, so that shapes are known without asking a device.

    >>> rows = Ragged.from_sequences([[1, 2, 3], [], [4]])
    >>> rows.offsets.tolist(), rows[0].tolist()
    ([0, 3, 3, 4], [1, 2, 3])
    """

    def __init__(self, values: Array, offsets: Any) -> None:
        check_array(values, "Ragged values")
        self.values = values
        self.offsets = torch.from_numpy(_checked(offsets, len(values)))

    @classmethod
    def from_sequences(cls, sequences: Iterable[Any]) -> "Ragged":
        """Copy lists, arrays or tensors, which may differ in their first axis only, into one column."""
        sequences = list(sequences)
        if not sequences:
            raise ValueError("Ragged.from_sequences got no sequences. Give at least one.")
        values, lengths = concatenate(sequences, "The list of sequences")
        return cls(values, offsets_of(lengths))

    @property
    def lengths(self) -> Tensor:
        return self.offsets.diff()

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int | slice) -> Any:
        """Return a copy of one row, or for a slice a `Ragged` over the same values."""
        if isinstance(index, slice):
            start, stop, step = index.indices(len(self))
            if step != 1:
                raise ValueError(f"A Ragged is sliced with a step of 1, but got {step}.")
            offsets = self.offsets[start : max(start, stop) + 1]
            return Ragged(self.values[int(offsets[0]) : int(offsets[-1])], offsets - offsets[0])
        row = range(len(self))[operator.index(index)]
        start, stop = self.offsets.numpy()[row : row + 2].tolist()
        return own_tensor(self.values[start:stop])

    def to(self, device: torch.device | str) -> "Ragged":
        """Return the same rows with their values on `device`."""
        return Ragged(on_device(self.values, torch.device(device)), self.offsets)

    def __repr__(self) -> str:
        return f"Ragged({len(self)} rows, values of shape {list(self.values.shape)} and {self.values.dtype})"


def values_of(column: Any) -> Any:
    return column.values if isinstance(column, Ragged) else column


def on_device(array: Array, device: torch.device) -> Array:
    if device_of(array) == device:
        return array
    return (array if isinstance(array, Tensor) else own_tensor(array)).to(device)


def _checked(offsets: Any, total: int) -> np.ndarray:
    given = np.asarray(offsets.detach().cpu() if isinstance(offsets, Tensor) else offsets)
    if given.ndim != 1 or given.size == 0:
        raise ValueError(f"Ragged offsets have the shape {list(given.shape)}. Give rows + 1 integers, starting at 0.")
    if given.dtype.kind not in "iu":
        raise TypeError(f"Ragged offsets are {given.dtype}. Give integers.")
    checked = given.astype(np.int64)
    if checked[0] != 0 or checked[-1] != total:
        raise ValueError(
            f"Ragged offsets run from {given[0]} to {given[-1]}, but must run from 0 to the number of values, {total}."
        )
    if (falls := np.flatnonzero(checked[1:] < checked[:-1])).size:
        row = falls[0]
        raise ValueError(
            f"Ragged offsets fall from {given[row]} to {given[row + 1]} at row {row}. "
            "Give the running total of the lengths."
        )
    return checked
