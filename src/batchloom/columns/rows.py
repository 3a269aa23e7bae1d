"""Trees of columns, seen as rows."""

import operator
from typing import Any, TypeAlias

from batchloom.columns import tree
from batchloom.columns.column import Column, as_column
from batchloom.columns.usable import usable

# A column; columns with equally many rows, in any containers; or a Hugging Face dataset, Arrow table or frame.
Data: TypeAlias = Any


def columns_of(data: Any) -> dict[tree.Path, Column]:
    """Return the columns of a tree, by path."""
    return {path: as_column(leaf, tree.name(path)) for path, leaf in tree.leaves(data).items()}


def common_length(data: Any) -> int:
    """Return the row count that all columns share, or say what is wrong with them."""
    columns = columns_of(data)
    if not columns:
        raise ValueError(f"The data is an empty {type(data).__name__}. Give at least one column.")
    first = next(iter(columns))
    for path, column in columns.items():
        if len(column) != len(columns[first]):
            raise ValueError(
                f"{tree.name(path)} has {len(column)} rows, but {tree.name(first)} has {len(columns[first])}. "
                "Give every column the same number of rows. If these are the rows of one column, "
                "join them with Ragged.from_sequences."
            )
    return len(columns[first])


def count_rows(data: Any) -> int:
    """Like `common_length`, for data that must have a row."""
    if not (count := common_length(data)):
        raise ValueError(f"{tree.name(next(iter(tree.leaves(data))))} is empty. Give at least one row.")
    return count


def ragged_columns(data: Any) -> dict[tree.Path, Column]:
    return {path: column for path, column in columns_of(data).items() if column.ragged}


class Rows:
    """A map-style dataset over columns. A sample has the data's containers, and holds copies.

    Args:
        data: A column, or columns with equally many rows in any containers, or a table or frame.

    >>> from batchloom import Ragged
    >>> Rows({"tokens": Ragged.from_sequences([[1, 2], [3]])})[1]
    {'tokens': tensor([3])}
    """

    def __init__(self, data: Data) -> None:
        self.data = usable(data)
        self._count = count_rows(self.data)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        row = operator.index(index)
        return tree.fold(self.data, lambda leaf, path: as_column(leaf).row(row))
