"""Hugging Face datasets, Arrow tables and frames of pandas and polars. None of these libraries is imported to ask."""

import sys
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchloom.columns import tree
from batchloom.columns.arrays import microseconds, refuse_missing_times
from batchloom.columns.column import Column, Picked, Rebuilt, as_column

_TABLES = ("datasets.Dataset", "pyarrow.Table", "pyarrow.RecordBatch", "pandas.DataFrame", "polars.DataFrame")
_SERIES = ("pyarrow.Array", "pyarrow.ChunkedArray", "pandas.Series", "pandas.Index", "polars.Series")
_NO_TABLES = {
    "datasets.DatasetDict": "holds several splits. Choose one, such as dataset['train']",
    "datasets.IterableDatasetDict": "is streamed, but a plan picks rows by number. Load it without streaming",
    "datasets.IterableDataset": "is streamed, but a plan picks rows by number. Load it without streaming",
    "polars.LazyFrame": "has no rows yet. Call collect()",
}


def is_a(value: Any, *classes: str) -> bool:
    """Like `isinstance`, for classes of libraries that are loaded only if the user has made such a value."""
    for dotted in classes:
        module, _, name = dotted.rpartition(".")
        if isinstance(kind := getattr(sys.modules.get(module), name, None), type) and isinstance(value, kind):
            return True
    return False


def is_foreign(value: Any) -> bool:
    """Whether `from_foreign` is the one to convert or refuse this."""
    return is_a(value, *_TABLES, *_SERIES, *_NO_TABLES, "datasets.Column")


def warn_of_other_order(data: Any, path: tree.Path = (), **per_row: Any) -> None:
    """Warn if pandas would pair the rows of the data's fields, or of values for each row, unlike their positions."""
    if "pandas" not in sys.modules:
        return
    fields = {tree.name((*path, key)): field for key, field in (tree.fields(data) or {}).items()}
    values = (fields or {tree.name(path): data}) | per_row
    indexes = [(name, each.index) for name, each in values.items() if is_a(each, "pandas.Series", "pandas.DataFrame")]
    for name, index in indexes[1:]:
        first, labels = indexes[0]
        if len(index) == len(labels) and not index.equals(labels) and index.isin(labels).all():
            warnings.warn(
                f"{name} has the index labels of {first} in another order, but rows are matched by position. "
                "To match them by label, call reindex(). If the positions are right, call to_numpy().",
                stacklevel=3,
            )
            return


def chosen(available: Sequence[Any], names: Sequence[Any] | None) -> list[Any]:
    """Return the names of the columns to convert."""
    counts = Counter(available)
    for name in available if names is None else names:
        if not counts[name]:
            raise ValueError(f"names has {name!r}, but the data's columns are {list(available)}.")
        if counts[name] > 1:
            raise ValueError(f"The data has {counts[name]} columns named {name!r}. Give each its own name.")
    return list(available if names is None else names)


def from_foreign(value: Any, path: tree.Path, names: Sequence[Any] | None = None) -> Any:
    """Return a table's columns as a dict, or a series as a column."""
    for kind, why in _NO_TABLES.items():
        if is_a(value, kind):
            raise TypeError(f"{tree.name(path)} is a {type(value).__name__}, which {why}.")
    if is_a(value, "datasets.Dataset"):
        return _from_dataset(value, path, names)
    if is_a(value, *_TABLES):
        available = column_names(value) or []
        return {name: _from_series(value[name], tree.below(path, name)) for name in chosen(available, names)}
    if is_a(value, "datasets.Column"):
        return from_foreign(value.source, path, [value.column_name])[value.column_name]
    return _from_series(value, path)


def column_names(data: Any) -> list[Any] | None:
    """Return the names of a table's or a mapping's columns. Anything else, or what is refused whole, gives None."""
    if is_a(data, "datasets.Dataset"):
        return None if _reads_its_own_way(data) else _shown(data)
    if is_a(data, *_TABLES):
        return data.schema.names if is_a(data, "pyarrow.Table", "pyarrow.RecordBatch") else list(data.columns)
    return list(data) if isinstance(data, Mapping) and not is_foreign(data) else None


def _from_series(series: Any, path: tree.Path) -> Any:
    if isinstance(dtype := getattr(series, "dtype", None), np.dtype) and dtype.kind in "biufcmM":  # needs no pyarrow
        array = series.to_numpy()
        return microseconds(refuse_missing_times(array, tree.name(path))) if dtype.kind in "mM" else array
    from batchloom.columns import arrow

    return arrow.from_arrow(arrow.chunked(series, path), path)


def _shown(dataset: Any) -> list[str]:
    """Return the columns that a sample of the dataset has."""
    names, form = dataset.column_names, dataset.format
    shown = set(names if form["output_all_columns"] else form["columns"])
    return [name for name in names if name in shown]


def _reads_its_own_way(dataset: Any) -> bool:
    overridden = type(dataset).__getitem__ is not sys.modules["datasets"].Dataset.__getitem__
    return overridden or dataset.format["type"] == "custom"


def _rows_in_use(dataset: Any) -> np.ndarray | None:
    """`shuffle`, `select` and `filter` leave the table as it is. Their row numbers have no public name."""
    indices = dataset._indices
    return None if indices is None else indices.column(0).to_numpy().view(np.int64)


def _from_dataset(dataset: Any, path: tree.Path, names: Sequence[str] | None) -> dict[str, Any]:
    if _reads_its_own_way(dataset):
        raise TypeError(
            f"{tree.name(path)} has a transform, which runs on each row as it is read. Use DatasetDataModule or "
            "DatasetLoader, or apply it once: dataset.with_format(None).map(transform, batched=True)."
        )
    rows, features, columns = _rows_in_use(dataset), dataset.features, {}  # each read of `features` copies them all
    for name in chosen(_shown(dataset) if names is None else dataset.column_names, names):
        if sys.modules["datasets.features.features"].require_decoding(features[name]):
            raise TypeError(
                f"{tree.name((*path, name))} is {features[name]!r:.60}, which is decoded as each row is read. "
                "Use DatasetDataModule or DatasetLoader, or leave the column out with as_columns(data, names=[...])."
            )
        stored = _stored(dataset, name, path, rows)
        columns[name] = stored if rows is None else tree.fold(stored, lambda column, _: Picked(column, rows))
    return columns


def _stored(dataset: Any, name: str, path: tree.Path, rows: np.ndarray | None) -> Any:
    """Return a column of the dataset's table. Another process gets the dataset, which maps its files again."""
    from batchloom.columns import arrow

    columns = arrow.from_arrow(dataset.data.column(name), tree.below(path, name), rows)
    return tree.fold(columns, lambda leaf, within: Rebuilt(as_column(leaf), _stored_again, dataset, name, within))


def _stored_again(dataset: Any, name: str, within: tree.Path) -> Column:
    return tree.leaves(_stored(dataset, name, (), _rows_in_use(dataset)))[within]


def stored_keys(dataset: Any, name: str) -> np.ndarray | None:
    """Return the keys that a scan of a Hugging Face dataset's column would find, or None if only a scan can tell."""
    plain = dataset.format["type"] in (None, "numpy", "torch") and not dataset.format["format_kwargs"]
    if not plain or _reads_its_own_way(dataset) or name not in _shown(dataset):
        return None
    from batchloom.columns import arrow

    keys, rows = arrow.keys_of(dataset.data.column(name)), _rows_in_use(dataset)
    return keys if keys is None or rows is None else keys[rows]
