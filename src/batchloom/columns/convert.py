"""`as_columns`."""

from collections.abc import Hashable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from batchloom.columns import tree
from batchloom.columns.column import as_column
from batchloom.columns.listed import from_graphs, from_rows, is_graph, lengths_vary
from batchloom.columns.rows import Data, common_length
from batchloom.columns.tables import chosen, from_foreign, is_foreign, warn_of_other_order
from batchloom.columns.usable import usable


def as_columns(data: Data, names: Sequence[Hashable] | None = None) -> Data:
    """Return the data as a dict of columns. Samples that are tuples give a tuple, and bare values one column.

    Args:
        data: A Hugging Face dataset, a pyarrow table, or a pandas or polars frame, whose numbers are not copied. Or,
            copied once: samples or PyG graphs, in a list, an iterator or a torch dataset; or a mapping of lists such as
            a tokenizer returns.
        names: The columns to keep, in this order. The others are not looked at.

    >>> columns = as_columns([{"ids": [1, 2], "name": "a"}, {"ids": [3], "name": "b"}])
    >>> columns["ids"].lengths.tolist(), columns["name"].tolist()
    ([2, 1], ['a', 'b'])
    """
    if isinstance(names, str):
        raise TypeError(f"names is the string {names!r}. Give a list, such as [{names!r}].")
    names = None if names is None else list(names)
    if is_foreign(data):
        return from_foreign(data, (), names)
    if isinstance(data, Iterator):
        data = list(data)
    elif isinstance(data, Dataset) and isinstance(data, Sized) and not isinstance(data, IterableDataset):
        data = [data[row] for row in range(len(data))]
    if isinstance(data, list) and data and is_graph(data[0]):
        return from_graphs(data, names)
    if names is not None:
        data = _named(data, names)
    listed = _listed(data, ())
    leaves = tree.leaves(listed).values()
    any_varies = any(
        lengths_vary(leaf.rows) if isinstance(leaf, _Listed) else as_column(leaf).ragged for leaf in leaves
    )

    def column(leaf: Any, path: tree.Path) -> Any:
        return from_rows(leaf.rows, tree.name(path), any_varies) if isinstance(leaf, _Listed) else leaf

    columns = tree.fold(listed, column)
    common_length(columns)
    return columns


class _Listed:
    """One field's value in each row. Unlike a list, it is a leaf of a tree."""

    def __init__(self, rows: Sequence[Any]) -> None:
        self.rows = rows


def _named(data: Any, names: list[Any]) -> Any:
    samples = data if isinstance(data, list) else [data]
    picked = []
    for sample in samples:
        if (children := tree.fields(sample)) is None or isinstance(sample, list):
            raise TypeError(f"names picks among fields, but a {type(sample).__name__} has none. Leave it out.")
        if any(name not in children for name in names):
            chosen(list(children), names)
        picked.append({name: children[name] for name in names})
    return picked if isinstance(data, list) else picked[0]


def _listed(node: Any, path: tree.Path) -> Any:
    """Return the tree in which each list of rows is taken apart into its fields."""
    if isinstance(node, np.ndarray) and node.dtype == object and node.ndim == 1:
        node = list(node)
    if isinstance(node, list):
        if not node:
            raise ValueError(f"{tree.name(path)} is an empty list. Give at least one row.")
        return tree.fold_many(node, lambda rows, _: _Listed(rows), _are_values, _plain_container, path)
    if is_foreign(node) or (children := tree.fields(node)) is None:
        converted = usable(node, path)
        for where, leaf in tree.leaves(converted, path).items():
            as_column(leaf, tree.name(where))
        return converted
    warn_of_other_order(node, path)
    return _plain_container(node, {key: _listed(child, tree.below(path, key)) for key, child in children.items()})


def _are_values(rows: Sequence[Any]) -> bool:
    return isinstance(rows[0], list) or tree.fields(rows[0]) is None


def _plain_container(node: Any, children: dict[Any, Any]) -> Any:
    return children if isinstance(node, Mapping) else tree.rebuild(node, children)
