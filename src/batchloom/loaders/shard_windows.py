"""The windows of some shards as columns, and the keys of their rows."""

import hashlib
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from batchloom._checks import OptionError
from batchloom.collate.base import Collate
from batchloom.collate.pad import Pad
from batchloom.columns import tree
from batchloom.columns.column import as_column
from batchloom.columns.rows import Rows, columns_of, usable
from batchloom.loaders.corpus import Corpus
from batchloom.loaders.parquet import naming
from batchloom.loaders.scans import Scan
from batchloom.loaders.shapes import Shape, Shapes
from batchloom.loaders.survey import Survey
from batchloom.loaders.workers import Workers
from batchloom.sampling.keys import Key, codes_of
from batchloom.sampling.strategy import Strategy


class ShardWindows:
    """A corpus's windows as columns, of which a collate reads the `names`."""

    def __init__(self, corpus: Corpus, collate: Collate, mixed: bool) -> None:
        self.corpus, self.collate, self.groups = corpus, collate, corpus.windows(mixed)
        self.names = corpus.schema.names
        with naming(corpus.files[0].name):
            columns = _columns(corpus.schema.empty_table().select(self.names))
        read = collate.split([tree.fold(columns, _stand_in)])
        self.sequences = {
            path: Shape("list", (None, *column.features), read[path].axes, np.zeros(0))
            for path, column in columns_of(columns).items()
            if column.ragged and len(path) == 1 and path in read
        }

    def rows(self, window: int) -> int:
        return int(self.corpus.rows[self.groups[window]].sum())

    def row_numbers(self, window: int) -> np.ndarray:
        return self.corpus.row_numbers(self.groups[window])

    @cached_property
    def varying(self) -> list[tree.Path]:
        """The sequences whose lengths differ according to the footers."""
        return [path for path in self.sequences if self.corpus.varies(path[0])]

    def default(self) -> tree.Path | None:
        """Return the first sequence that varies by the footers or in the first row group, or else the first."""
        paths = list(self.sequences)
        if len(paths) < 2 or paths[0] in self.varying:
            return next(iter(paths), None)
        with closing(self.corpus.read([np.zeros(1, int)], [name for (name,) in paths])) as tables:
            first = columns_of(self.converted(np.zeros(1, int), next(tables)).data)
        return next((path for path in paths if path in self.varying or np.ptp(first[path].row_lengths())), paths[0])

    def converted(self, groups: np.ndarray, table: pa.Table) -> Rows:
        return self.corpus.by_file(groups, lambda rows: Rows(_columns(table[rows])))

    def open(self, window: int, table: pa.Table, keys: "ShardKeys | None") -> tuple[Rows, Shapes]:
        """Return a window's columns and their shapes. What varies anywhere counts as varying here."""
        rows = self.converted(self.groups[window], table)
        fields = Survey(rows, self.collate, None, True, Workers()).beside(None).fields
        for path in self.varying:
            fields[path] = fields[path]._replace(sizes=(None, *fields[path].sizes[1:]))
        if keys is None:
            return rows, Shapes(fields)
        planned = keys.shapes(window)
        for path, shape in planned.fields.items():
            if (wrong := np.flatnonzero((found := columns_of(rows.data)[path].row_lengths()) != shape.lengths)).size:
                lengths = self.corpus.lengths
                cause = f"the column {lengths!r} says" if keys.from_lengths else "a scan found"
                fix = (
                    "Write the true lengths, or leave lengths= out"
                    if keys.from_lengths
                    else "Empty the cache, and start anew"
                )
                raise ValueError(
                    f"{self.corpus.whereabouts(self.groups[window], wrong[0])} has {found[wrong[0]]} positions in "
                    f"{path[0]!r}, but {cause} {shape.lengths[wrong[0]]}. {fix}."
                )
        return rows, Shapes(fields, planned.keys, planned.key, planned.default)


def _columns(table: pa.Table) -> dict[str, Any]:
    try:
        return usable(table)
    except (TypeError, ValueError) as error:
        error.args = (str(error).replace("as_columns(data, names=[...])", "Shards(..., columns=[...])"),)
        raise


def _stand_in(leaf: Any, path: tree.Path) -> Any:
    column = as_column(leaf)
    return "" if column.kind == "text" else torch.zeros((1,) * column.ragged + column.features, device="cpu")


class ShardKeys:
    """The keys of each window, for a strategy's `key` or else by default."""

    def __init__(self, windows: ShardWindows, strategy: Strategy, key: Key | None) -> None:
        corpus, self._windows, self._key, self._strategy = windows.corpus, windows, key, strategy
        self._default = windows.default() if key is None else None
        self._paths = (
            [self._default] if key is None else [(each,) for each in (key if isinstance(key, tuple) else [key])]
        )
        names_a_sequence = len(self._paths) == 1 and self._paths[0] in windows.sequences
        self.from_lengths = corpus.lengths is not None and (key is None or names_a_sequence)
        if key is None and self._default is None and not self.from_lengths:
            raise OptionError(
                f"{type(strategy).__name__} needs a length for each row, but the shards have no column of lists. "
                "Name a column of lengths with Shards(..., lengths=), give key=, or use StandardBatches.",
                "sampler",
            )
        self._measured: Any = corpus.lengths if self.from_lengths else self._default[0] if self._default else key
        names: list[Any] = list(self._measured if isinstance(self._measured, tuple) else [self._measured])
        if unknown := [
            name for name in names if not callable(name) and name not in (*corpus.schema.names, corpus.lengths)
        ]:
            raise OptionError(f"key names {unknown[0]!r}, but the shards' columns are {corpus.schema.names}.", "key")
        calls = any(map(callable, names))
        what = None if calls else ("keys", names, self._are_categories)
        self.scan = Scan(
            corpus, windows.groups, corpus.schema.names if calls else list(dict.fromkeys(names)), self._measure, what
        )

    @property
    def _are_categories(self) -> bool:
        return self._key is not None and self._strategy.key_kind == "category"

    def _measure(self, window: int, table: pa.Table) -> np.ndarray:
        rows = self._windows.converted(self._windows.groups[window], table)
        keys = Survey(rows, Pad(), self._measured, not self._are_categories, Workers()).with_keys().keys
        assert keys is not None
        if keys.dtype == object and not self._are_categories:
            raise TypeError(
                f"{type(self._strategy).__name__} needs numbers as keys, but key={self._key!r:.40} gives "
                f"{keys[0]!r:.40}. Name a column of lengths, or use KeyBuckets."
            )
        return _hashes(keys) if keys.dtype == object else keys

    def shapes(self, window: int) -> Shapes:
        """Return what a plan needs: the keys, and the sequences that they are the lengths of."""
        keys = self.scan(window)
        keys = keys.astype(np.int64) if keys.dtype.kind == "u" else keys
        columns, sequences = keys.reshape(len(keys), -1).T, self._windows.sequences
        named = zip(self._paths, columns, strict=True) if len(columns) == len(self._paths) else ()
        fields = {path: _with_lengths(sequences[path], values) for path, values in named if path in sequences}
        return Shapes(fields, keys, self._key, self._default)


def _with_lengths(shape: Shape, lengths: np.ndarray) -> Shape:
    return shape._replace(lengths=lengths, sizes=(None if np.ptp(lengths) else int(lengths[0]), *shape.sizes[1:]))


def _hashes(keys: np.ndarray) -> np.ndarray:
    """Return a number for each string or tuple that is the same in every process. No strategy takes it for a length."""
    codes = codes_of(keys)
    distinct = keys[np.unique(codes, return_index=True)[1]]
    joined = b"".join(hashlib.sha256(ascii(key).encode()).digest()[:8] for key in distinct)
    return (np.frombuffer(joined, "<i8") | np.int64(-(2**63)))[codes]
