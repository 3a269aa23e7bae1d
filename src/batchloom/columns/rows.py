"""Trees of columns, seen as rows."""

import operator
from typing import Any

from batchloom.columns import tree
from batchloom.columns.arrays import check_array, own_tensor
from batchloom.columns.ragged import Ragged


def count_rows(data: Any) -> int:
    """Return the row count that all columns share, or say what is wrong with them."""
    columns = tree.leaves(data)
    if not columns:
        raise ValueError(f"The data is an empty {type(data).__name__}. Give at least one column.")
    first = next(iter(columns))
    for path, column in columns.items():
        if not isinstance(column, Ragged):
            check_array(column, tree.name(path))
        if len(column) != len(columns[first]):
            raise ValueError(
                f"{tree.name(path)} has {len(column)} rows, but {tree.name(first)} has {len(columns[first])}. "
                "Give every column the same number of rows. If these are the rows of one column, "
                "join them with Ragged.from_sequences."
            )
    if not len(columns[first]):
        raise ValueError(f"{tree.name(first)} is empty. Give at least one row.")
    return len(columns[first])


def ragged_columns(data: Any) -> dict[tree.Path, Ragged]:
    return {path: column for path, column in tree.leaves(data).items() if isinstance(column, Ragged)}


class Rows:
    """A map-style dataset over columns. A sample has the data's containers, and holds copies.

    >>> Rows({"tokens": Ragged.from_sequences([[1, 2], [3]])})[1]
    {'tokens': tensor([3])}
    """

    def __init__(self, data: Any) -> None:
        self._count = count_rows(data)
        self.data = data

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        row = operator.index(index)
        return tree.fold(
            self.data, lambda column, path: column[row] if isinstance(column, Ragged) else own_tensor(column[row])
        )
