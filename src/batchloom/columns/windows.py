"""`Windows`: stretches of one length, cut from one series or from several."""

import warnings

import numpy as np
from torch import Tensor

from batchloom._checks import integer
from batchloom._spans import offsets_of
from batchloom.columns.column import Column, View, as_column
from batchloom.columns.ragged import Ragged
from batchloom.columns.rows import usable


class Windows(View):
    """A column whose rows are the windows of `size` steps in `values`. They share its memory.

    Collates treat the rows as sequences. By default a batch has the shape `[rows, size, *features]`.

    Args:
        values: One series, as a tensor or array whose first axis is time; or a ragged column with a series in each
            row. No window crosses a series' end, and steps after its last whole window are left out.
        size: The steps of each window.
        stride: The steps from one window's start to the next.

    >>> windows = Windows(Ragged.from_sequences([[1, 2, 3], [7, 8]]), 2)
    >>> windows.tolist(), windows.series.tolist(), windows.starts.tolist()
    ([[1, 2], [2, 3], [7, 8]], [0, 0, 1], [0, 1, 0])
    """

    def __init__(self, values: Tensor | np.ndarray | Column, size: int, *, stride: int = 1) -> None:
        self.size, self.stride = integer("size", size), integer("stride", stride)
        if isinstance(converted := usable(values), dict):
            raise TypeError(
                f"Windows' values have the columns {list(converted)}. Give one of them, or one array whose first "
                "axis is time, such as frame.to_numpy()."
            )
        column = as_column(converted, "Windows' values")
        if column.kind == "text":
            raise TypeError("Windows' values are strings. Give numbers, such as their token ids.")
        # The steps of a view or of Arrow's chunks do not lie side by side, so such a series is copied once.
        super().__init__(column if column.ragged else Ragged(column.dense_array(), [0, len(column)]))
        self.listed = False
        self._origins, lengths = self.viewed.locate(np.arange(len(self.viewed)))
        counts = np.maximum(0, (lengths - self.size) // self.stride + 1)
        if not counts.any():
            raise ValueError(f"size is {size}, but the longest series has {lengths.max(initial=0)} steps. Lower it.")
        if not counts.all():
            warnings.warn(
                f"{(counts == 0).sum()} of {len(counts)} series have fewer than size={size} steps, and give no window; "
                f"the first is series {counts.argmin()}. Lower size, or leave them out with take_rows.",
                stacklevel=2,
            )
        self._firsts = offsets_of(counts)

    @property
    def series(self) -> np.ndarray:
        """For each window, the row of `values` that it lies in. With one series, that is 0."""
        return np.arange(len(self._origins)).repeat(np.diff(self._firsts))

    @property
    def starts(self) -> np.ndarray:
        """For each window, its first step within its series."""
        return (np.arange(len(self)) - self._firsts[self.series]) * self.stride

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        series = self._firsts[1:-1].searchsorted(rows, "right")
        starts = self._origins[series] + (rows - self._firsts[series]) * self.stride
        return starts, np.full(len(rows), self.size)
