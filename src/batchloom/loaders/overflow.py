"""Data whose long rows are cut or split for packs. It is a view: no value is copied."""

from typing import Any

import numpy as np

from batchloom._checks import OptionError
from batchloom.collate.fields import split_fields
from batchloom.columns import tree
from batchloom.columns.column import Column, Picked, Rebuilt, Spans, as_column, as_sequences
from batchloom.columns.rows import Rows, columns_of
from batchloom.loaders.keys import read_rows
from batchloom.sampling.keys import fetch, read_each
from batchloom.sampling.strategy import Pieces


def in_pieces(dataset: Any, keys: np.ndarray, pieces: Pieces, probed: list[int]) -> Any:
    """Return a dataset of the pieces. The fields that are as long as the keys are cut, and the others repeated."""
    if isinstance(dataset, Rows):
        paths = {path for path, column in columns_of(dataset.data).items() if _is_as_long(column, keys)}
    else:
        fields, wanted = split_fields(read_rows(dataset, probed)), tuple(keys[probed].tolist())
        paths = {path for path, field in fields.items() if field.rank and field.lengths == wanted}
    if not paths:
        raise OptionError(
            "Packing cannot cut the long rows, because no field is as long as the keys say. Let key= name the field "
            f"to pack, or raise pack_length to at least {keys.max()}.",
            "key",
        )
    if not isinstance(dataset, Rows):
        return _Samples(dataset, keys, pieces, paths)

    def view(leaf: Any, path: tree.Path) -> Any:
        if path in paths:
            return _sliced(as_column(leaf), pieces)
        return leaf if len(pieces.rows) == len(keys) else Picked(as_column(leaf), pieces.rows)

    return Rows(tree.fold(dataset.data, view))


def _is_as_long(column: Column, keys: np.ndarray) -> bool:
    if column.ragged:
        return np.array_equal(column.row_lengths(), keys)
    return bool(column.features and (keys == column.features[0]).all())


def _sliced(column: Column, pieces: Pieces) -> Column:
    whole = as_sequences(column)
    starts = whole.locate(pieces.rows)[0] + pieces.starts
    return Rebuilt(Spans("ragged", whole.parts, starts, pieces.lengths), _sliced, column, pieces)


class _Samples:
    def __init__(self, dataset: Any, keys: np.ndarray, pieces: Pieces, paths: set[tree.Path]) -> None:
        self._dataset, self._keys, self._pieces, self._paths = dataset, keys, pieces, paths
        self._containers = {path[:depth] for path in paths for depth in range(len(path))}

    def __len__(self) -> int:
        return len(self._pieces.rows)

    def __getitem__(self, piece: int) -> Any:
        return self.__getitems__([piece])[0]

    def __getitems__(self, pieces: list[int]) -> list[Any]:
        rows, starts, lengths = (each[pieces].tolist() for each in self._pieces)
        samples = fetch(self._dataset, rows)
        if not isinstance(samples, list):  # a ready batch cannot be cut
            samples = read_each(self._dataset, rows)
        return [
            sample if length == self._keys[row] else self._cut(sample, (), row, slice(start, start + length))
            for sample, row, start, length in zip(samples, rows, starts, lengths, strict=True)
        ]

    def _cut(self, node: Any, path: tree.Path, row: int, kept: slice) -> Any:
        if path in self._containers:
            children = (tree.fields(node) or {}).items()
            return tree.rebuild(node, {name: self._cut(child, (*path, name), row, kept) for name, child in children})
        if path not in self._paths:
            return node
        if len(node) != self._keys[row]:
            raise ValueError(
                f"Row {row} of {tree.name(path)} has {len(node)} positions, but its key is {self._keys[row]}, so its "
                "pieces would not add up to it. Give the true lengths as keys, and keep each row's length fixed."
            )
        return node[kept]
