"""The conversion that every loader applies to its data."""

from typing import Any

import numpy as np
from torch import Tensor

from batchloom.columns import tree
from batchloom.columns.arrays import microseconds, refuse_missing_times
from batchloom.columns.chunks import is_text, text_column
from batchloom.columns.column import Column
from batchloom.columns.tables import from_foreign, is_foreign, warn_of_other_order


def usable(data: Any, path: tree.Path = ()) -> Any:
    """Turn the tables, series, strings and dates in a tree into columns. A tree with none is returned as it is."""
    if isinstance(data, Tensor | Column):
        return data
    if isinstance(data, np.ndarray):
        return _usable_array(data, tree.name(path))
    if type(data) is list and is_text(data):
        return text_column(data, tree.name(path))
    if type(data) not in (dict, tuple, list) and is_foreign(data):
        return from_foreign(data, path)
    children = tree.fields(data)
    if children is None or (type(data) is list and data and isinstance(data[0], int | float)):
        return data
    converted = {key: usable(child, tree.below(path, key)) for key, child in children.items()}
    if all(converted[key] is child for key, child in children.items()):
        return data
    warn_of_other_order(data, path)
    return tree.rebuild(data, converted)


def _usable_array(array: np.ndarray, where: str) -> Any:
    if isinstance(array, np.ma.MaskedArray):
        return array
    if array.dtype.kind in "mM" and array.ndim:
        return microseconds(refuse_missing_times(array, where))
    if array.ndim == 1 and (array.dtype.kind in "UT" or (array.dtype == object and is_text(array))):
        return text_column(array.tolist(), where)
    return array
