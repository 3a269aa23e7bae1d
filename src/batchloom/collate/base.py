"""What all collates share: each works on a list of samples and, without ever making samples, on columns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from batchloom._options import Options
from batchloom.columns import tree
from batchloom.columns.gather import Selection
from batchloom.columns.rows import Rows

Reader = Callable[[Selection], Iterator[Any]]


class Sibling(NamedTuple):
    """A field, such as a mask, that a collate adds beside the one it was given."""

    name: str
    value: Any
    lengths: np.ndarray  # what the value follows from, with `options`: fields that agree in both can share it
    options: Any


class Part(NamedTuple):
    """A field of a batch or, on the way from columns, a `Reader` of that field."""

    value: Any
    siblings: tuple[Sibling, ...] = ()


class Collate(Options, ABC):
    def __call__(self, samples: Sequence[Any]) -> Any:
        if type(samples) is not list and isinstance(samples, Mapping | str):
            raise TypeError(f"{type(self).__name__} got one {type(samples).__name__}. Give a list of samples.")
        samples = list(samples)
        if not samples:
            raise ValueError(f"{type(self).__name__} got no samples. Give at least one.")
        return _alone(self._from_samples(samples, ()))

    def reader(self, data: Any) -> Reader:
        """Check the columns, and return a function from batches of row numbers to the batches themselves."""
        return _alone(self._from_columns(data, ()))

    @abstractmethod
    def _from_samples(self, samples: Sequence[Any], path: tree.Path) -> Part: ...

    def _from_columns(self, data: Any, path: tree.Path) -> Part:
        rows = Rows(data)

        def read(selection: Selection) -> Iterator[Any]:
            for start, stop in selection.spans():
                yield self._from_samples([rows[row] for row in selection.order[start:stop].tolist()], path).value

        return Part(read)

    def parts(self, path: tree.Path | None = None) -> list["Collate"]:
        """Return the collates that do the work on the field at `path`, or on any field."""
        return [self]


def _alone(part: Part) -> Any:
    if part.siblings:
        raise _no_place(part.siblings[0], "a bare column")
    return part.value


def _no_place(sibling: Sibling, where: str) -> ValueError:
    return ValueError(
        f"The collate adds the field {sibling.name!r}, but {where} has no place for it. "
        "Put the data in a dict, or set the option that names this field to None."
    )


def _with_siblings(node: Any, parts: Mapping[Any, Part]) -> dict[Any, Any]:
    values = {key: part.value for key, part in parts.items()}
    added: dict[str, tuple[Any, Sibling]] = {}
    for key, part in parts.items():
        for sibling in part.siblings:
            if not isinstance(node, Mapping):
                raise _no_place(sibling, f"a {type(node).__name__}")
            if sibling.name in parts:
                raise ValueError(f"The collate adds the field {sibling.name!r}, which the data has. Rename one.")
            other_key, other = added.setdefault(sibling.name, (key, sibling))
            if other is not sibling and not (
                other.options == sibling.options and np.array_equal(other.lengths, sibling.lengths)
            ):
                raise ValueError(
                    f"{other_key!r} and {key!r} differ in their lengths or padding, so they cannot share the field "
                    f"{sibling.name!r}. Use a Group that gives each its own."
                )
            values[sibling.name] = other.value
    return values


def join_values(node: Any, parts: Mapping[Any, Part]) -> Part:
    return Part(tree.rebuild(node, _with_siblings(node, parts)))


def join_readers(node: Any, parts: Mapping[Any, Part]) -> Part:
    readers = _with_siblings(node, parts)
    return Part(lambda selection: tree.rebuild_each(node, {key: read(selection) for key, read in readers.items()}))


def mapped(function: Callable[..., Any], *readers: Reader) -> Reader:
    return lambda selection: map(function, *(read(selection) for read in readers))


def field_name(option: str, value: Any) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{option} is {value!r}. Give the name of the new field, or None.")
    return value


def parse_dtype(dtype: Any) -> torch.dtype | None:
    """Take a torch or numpy dtype, or its name."""
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    name = dtype.removeprefix("torch.") if isinstance(dtype, str) else np.dtype(dtype).name
    if not isinstance(found := getattr(torch, name, None), torch.dtype):
        raise ValueError(f"dtype is {dtype!r}. Give a torch dtype or its name, such as 'float32'.")
    return found
