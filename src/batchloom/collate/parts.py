"""The parts that collates make of single fields, and how those are joined into a batch."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from batchloom.columns import tree
from batchloom.columns.gather import Selection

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

    def alone(self) -> Any:
        """Return the value of a part that no container will hold."""
        if self.siblings:
            raise _no_place(self.siblings[0], "a bare column")
        return self.value


def _no_place(sibling: Sibling, where: str) -> ValueError:
    return ValueError(
        f"The collate adds the field {sibling.name!r}, but {where} has no place for it. "
        "Put the data in a dict, or set the option that names this field to None."
    )


def _agree(one: Sibling, other: Sibling) -> bool:
    return one is other or (one.options == other.options and np.array_equal(one.lengths, other.lengths))


def _with_siblings(node: Any, parts: Mapping[Any, Part]) -> dict[Any, Any]:
    values = {key: part.value for key, part in parts.items()}
    added: dict[str, tuple[Any, Sibling]] = {}
    for key, part in parts.items():
        for sibling in part.siblings:
            if not isinstance(node, Mapping):
                raise _no_place(sibling, f"a {type(node).__name__}")
            if sibling.name in parts:
                raise ValueError(f"The collate adds the field {sibling.name!r}, which the data has. Rename one.")
            first_key, first = added.setdefault(sibling.name, (key, sibling))
            if not _agree(first, sibling):
                raise ValueError(
                    f"{first_key!r} and {key!r} differ in their lengths or padding, so they cannot share the field "
                    f"{sibling.name!r}. Use a Group that gives each its own."
                )
            values[sibling.name] = first.value
    return values


def join_values(node: Any, parts: Mapping[Any, Part]) -> Part:
    return Part(tree.rebuild(node, _with_siblings(node, parts)))


def join_readers(node: Any, parts: Mapping[Any, Part]) -> Part:
    readers = _with_siblings(node, parts)
    return Part(lambda selection: tree.rebuild_each(node, {key: read(selection) for key, read in readers.items()}))


def mapped(function: Callable[..., Any], *readers: Reader) -> Reader:
    """Return a reader of `function` applied to each batch of the `readers`."""
    return lambda selection: map(function, *(read(selection) for read in readers))


def share(batch: Any) -> Any:
    """Move a batch's tensors into shared memory."""
    for leaf in tree.leaves(batch).values():
        if isinstance(leaf, Tensor):
            leaf.share_memory_()
    return batch
