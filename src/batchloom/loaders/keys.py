"""Finding each row's key, in columns or in a dataset."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import numpy as np

from batchloom.collate.base import Collate
from batchloom.collate.fields import Axes, split_fields
from batchloom.collate.group import CollateLike
from batchloom.columns import tree
from batchloom.columns.column import as_column
from batchloom.columns.gather import Selection, gather_dense
from batchloom.columns.rows import Rows, ragged_columns
from batchloom.columns.tables import is_a, stored_keys
from batchloom.sampling.keys import Key, as_keys, field_of, key_function, keys_of_rows, read_each, scan
from batchloom.sampling.randomness import Seeded

_PROBED_ROWS = 64

Scan = Callable[[Any, Callable[[Any], Any]], np.ndarray]  # of a dataset, with a function of a sample


@dataclass(eq=False)
class RowKeys:
    """The keys of a data set. Another loader of it takes them over, with what was found out about them."""

    values: np.ndarray
    ready_made: bool
    checked: dict[Any, bool] = field(default_factory=dict)  # whether they are a field's lengths


def find_keys(dataset: Any, key: Key | None, scan: Scan = scan) -> np.ndarray | None:
    """Return each row's key, or None if `key` is None and the data has no default. Columns and Arrow need no `scan`."""
    if isinstance(dataset, Rows) and isinstance(key, tuple):
        columns: list[Any] = [find_keys(dataset, each) for each in key]
        return np.column_stack(columns)
    if isinstance(dataset, Rows) and not (callable(key) or isinstance(key, tuple)):
        return _column_keys(dataset, key)
    if is_a(dataset, "datasets.Dataset") and (stored := _arrow_keys(dataset, key)) is not None:
        return as_keys(stored)
    function = _function_for(dataset, key)
    return None if function is None else scan(dataset, function)


def _arrow_keys(dataset: Any, key: Key | None) -> np.ndarray | None:
    if isinstance(key, tuple):
        columns: list[Any] = [_arrow_keys(dataset, each) for each in key]
        return None if any(column is None for column in columns) else np.column_stack(columns)
    if key is None and len(path := _first_sequence(read_rows(dataset, [0])[0]) or ()) == 1:
        key = path[0]
    return stored_keys(dataset, key) if isinstance(key, str) else None


def named_axes(collate: CollateLike | None) -> list[Axes]:
    """Return the axes that each part of a collate names as the sequence, or nothing if none names any."""
    axes = [part.sizing.axes for part in collate.parts()] if isinstance(collate, Collate) else []
    return axes if any(axes) else []


def key_under(collate: CollateLike | None, dataset: Any, key: Key | None) -> Key | None:
    """Return the key that measures a field, by default the first sequence, along the axes that the collate names."""
    if not isinstance(collate, Collate) or not named_axes(collate) or callable(key):
        return key
    if isinstance(key, tuple):
        keys: Any = tuple(key_under(collate, dataset, each) for each in key)
        return keys
    fields = collate.split(read_rows(dataset, [0]))
    ragged = ragged_columns(dataset.data) if isinstance(dataset, Rows) else {}
    paths = (ragged or fields) if key is None else [(key,)]
    path = next((path for path in paths if path in fields and fields[path].axes), None)
    if path is None:
        return key
    if fields[path].axes == (0,) and len(path) == 1:  # by name, columns need no scan
        return path[0]
    if key is None and fields[path].axes == (0,) and path == next(iter(ragged), None):
        return None
    return partial(_positions, collate, path)


def _positions(collate: Collate, path: tree.Path, sample: Any) -> int:
    return collate.split([sample])[path].lengths[0]


def probed_rows(dataset: Any) -> list[int]:
    """Return a few rows from all over the data."""
    return np.unique(np.linspace(0, len(dataset) - 1, _PROBED_ROWS).astype(int)).tolist()


def probed_keys(dataset: Any, key: Key | None) -> np.ndarray | None:
    function = _function_for(dataset, key)
    return None if function is None else as_keys(Seeded()(0, keys_of_rows, dataset, function, probed_rows(dataset)))


def _function_for(dataset: Any, key: Key | None) -> Callable[[Any], Any] | None:
    return _default_key(read_rows(dataset, [0])[0]) if key is None else key_function(key)


def read_rows(dataset: Any, rows: list[int]) -> list[Any]:
    """Look at some samples. A dataset that augments at random gives the same ones each time."""
    return Seeded()(0, read_each, dataset, rows)


def _column_keys(rows: Rows, key: str | int | None) -> np.ndarray | None:
    leaf = next(iter(ragged_columns(rows.data).values()), None) if key is None else field_of(rows.data, key)
    if leaf is None:
        return None
    if tree.fields(leaf) is not None:
        raise TypeError(f"key={key!r} names a {type(leaf).__name__}, not one column. Give a function of a sample.")
    column = as_column(leaf, f"key={key!r}")
    if column.ragged:
        return column.row_lengths()
    if column.features:
        return np.full(len(rows), column.features[0])
    return as_keys(next(gather_dense(column, Selection(np.arange(len(rows)), np.array([0, len(rows)])))))


def _first_sequence(sample: Any) -> tree.Path | None:
    return next((path for path, each in split_fields([sample]).items() if each.rank), None)


def _length_at(path: tree.Path, sample: Any) -> int:
    return len(reduce(lambda node, name: (tree.fields(node) or {})[name], path, sample))


def _default_key(sample: Any) -> Callable[[Any], Any] | None:
    if (path := _first_sequence(sample)) is not None:
        return partial(_length_at, path)
    return key_function("num_nodes") if hasattr(sample, "num_nodes") else None
