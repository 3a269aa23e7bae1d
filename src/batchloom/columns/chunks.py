"""Columns whose values lie in several arrays, and columns of strings."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from batchloom._spans import offsets_of
from batchloom.columns.arrays import Array
from batchloom.columns.column import NO_TEXT, Column, Kind, View, ones
from batchloom.columns.copier import spans_of


class Chunks(Column):
    """Rows that follow each other through `parts`. Unless they are dense, row `i` starts at `offsets[i]`."""

    def __init__(self, kind: Kind, parts: Sequence[Array], offsets: np.ndarray | None = None) -> None:
        self.kind, self._parts, self._offsets = kind, parts, offsets
        self._bounds = super().part_bounds()

    def __len__(self) -> int:
        return int(self._bounds[-1]) if self._offsets is None else len(self._offsets) - 1

    @property
    def parts(self) -> Sequence[Array]:
        return self._parts

    def part_bounds(self) -> np.ndarray:
        return self._bounds

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (rows, ones(len(rows))) if self._offsets is None else spans_of(self._offsets, rows)


class Rebuilt(View):
    """The same rows as `column`. It pickles as the call `build(*arguments)`, so that files are mapped again."""

    def __init__(self, column: Column, build: Callable[..., Column], *arguments: Any) -> None:
        super().__init__(column)
        self._recipe = build, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


def is_text(values: Iterable[Any]) -> bool:
    """Whether the first of these that is not missing is a string."""
    return isinstance(next((value for value in values if not _is_missing(value)), None), str)


def text_column(strings: Sequence[Any], where: str) -> Column:
    """Copy strings into a column. None, and the NaN that pandas puts among strings, read as None."""
    try:
        rows = [NO_TEXT if _is_missing(text) else str.encode(text, "utf-8", "surrogatepass") for text in strings]
    except TypeError:
        row = next(row for row, text in enumerate(strings) if not (_is_missing(text) or isinstance(text, str)))
        raise TypeError(f"{where} holds {strings[row]!r:.40} in row {row}, among strings. Make it one.") from None
    values = np.frombuffer(bytearray().join(rows), np.uint8)
    return Chunks("text", [values], offsets_of(np.fromiter(map(len, rows), np.int64, len(rows))))


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)
