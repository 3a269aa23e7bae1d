"""Samples taken apart into fields, and the question of which fields are sequences."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from batchloom.columns import tree
from batchloom.columns.arrays import check_dense
from batchloom.columns.samples import NUMBERS

_VALUES = (Tensor, np.ndarray, str, bytes, *NUMBERS)


def _innermost(value: Any) -> tuple[int, Any]:
    """Return the depth of nested lists, and the first thing they hold (0 if nothing). Within a list, a tuple is one."""
    depth = 0
    while (isinstance(value, list) or (depth and type(value) is tuple)) and depth <= tree.MAX_DEPTH:
        if not value:
            return depth + 1, 0
        value, depth = next((item for item in value if not _is_empty(item)), []), depth + 1
    return depth, value


def _depth(value: Any) -> int | None:
    """Return the depth of nested lists of numbers or strings, or None if `value` holds anything else."""
    depth, inner = _innermost(value)
    return depth if isinstance(inner, (str, bytes, *NUMBERS)) else None


def is_value(items: Sequence[Any]) -> bool:
    """Tell values from containers of fields. A list is a value if it holds numbers, strings or lists of them."""
    first = items[0]
    if isinstance(first, _VALUES):
        return True
    if not isinstance(first, list):
        return tree.fields(first) is None
    first = next((item for item in items if not isinstance(item, list) or item), first)
    if not isinstance(first, list) or not first:
        return True
    kinds = set(map(type, first))
    if all(issubclass(kind, NUMBERS) for kind in kinds) or kinds <= {str, bytes}:
        return True
    return kinds <= {list, tuple} and all(_depth([item]) for item in first)


class Field:
    """One field's value in each sample."""

    def __init__(self, items: Sequence[Any], path: tree.Path) -> None:
        self.items, self.path = items, path
        self.where = tree.name(path)

    @cached_property
    def example(self) -> Any:
        """A value that shows what the field holds, so not an empty list if there is another."""
        return next((item for item in self.items if getattr(item, "shape", None) != (0,) and not _is_empty(item)), [])

    @cached_property
    def rank(self) -> int:
        example = self.example
        if isinstance(example, Tensor):
            check_dense(example, self.where)
        return example.ndim if isinstance(example, Tensor | np.ndarray) else _depth(example) or 0

    @property
    def is_text(self) -> bool:
        example = self.example
        return not isinstance(example, Tensor) and isinstance(_innermost(example)[1], str | bytes)

    @property
    def is_array(self) -> bool:
        return self.rank > 0 and not self.is_text

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        try:
            return tuple(len(item) if isinstance(item, list) else item.shape[0] for item in self.items)
        except (AttributeError, IndexError):
            raise ValueError(f"{self.where} is a sequence in some samples only. Make it one in all.") from None

    @property
    def varies(self) -> bool:
        return self.is_array and len(set(self.lengths)) > 1


def _is_empty(item: Any) -> bool:
    return isinstance(item, list) and not item


def split_fields(samples: Sequence[Any], path: tree.Path = ()) -> dict[tree.Path, Field]:
    """Return the fields of the samples by path, in order."""
    found: dict[tree.Path, Field] = {}
    tree.fold_many(
        samples, lambda items, path: found.setdefault(path, Field(items, path)), is_value, lambda *node: None, path
    )
    return found
