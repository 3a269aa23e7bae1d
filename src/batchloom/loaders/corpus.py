"""The row groups of many Parquet files, dealt into windows, and what scans have found in those."""

import hashlib
import math
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from batchloom._checks import warn
from batchloom._spans import offsets_of, positions
from batchloom.loaders.parquet import File, common_schema, find_files, naming

VERSION = 1  # of the way that windows are formed, and of the cache's files

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_READS_AT_ONCE = 8  # from a file system that is not this machine's
_FEWEST_GROUPS = 8  # in a window, for a shuffle to be worth its name


class Corpus:
    """Row groups are numbered on through the files, and a file that comes twice has two sets of numbers."""

    def __init__(
        self,
        paths: Paths | Mapping[Any, float],
        columns: Sequence[str] | None,
        window_mb: float,
        lengths: str | None,
        cache: str | os.PathLike[str] | None,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        if isinstance(columns, str) or (
            columns is not None and not (len(columns) and len(set(columns)) == len(columns))
        ):
            raise TypeError(f"columns is {columns!r}. Give a list of different names, such as ['input_ids'].")
        if lengths is not None and not isinstance(lengths, str):
            raise TypeError(f"lengths is a {type(lengths).__name__}. Give the name of a column of lengths.")
        self.window_mb, self.lengths = _above_zero("window_mb", window_mb), lengths
        self.cache = None if cache is None else Path(cache).absolute()
        if self.cache is not None and (self.cache.is_file() or "://" in str(cache)):
            raise ValueError(f"cache is {cache}. Give a folder on a disk.")
        sources = [
            (_files_at(each, dict(storage_options or {})), _above_zero(f"The count of {each}", times), each)
            for each, times in (paths.items() if isinstance(paths, Mapping) else [(paths, 1)])
        ]
        if not (files := [file for found, _, _ in sources for file in found]):
            raise ValueError(f"The files at {paths} hold no row. Give at least one.")
        self.schema = common_schema(files, None if columns is None else list(columns))
        if lengths is not None and not _is_number(kind := common_schema(files, [lengths]).types[0]):
            raise TypeError(
                f"lengths names {lengths!r}, which holds {kind} in {files[0].name}. Name a column of numbers."
            )
        self.files, self.each_row_once = files, all(times == 1 for _, times, _ in sources)
        groups, first = [], 0
        for found, times, name in sources:
            groups.append(_taken(self._groups_of(found, first), times, name))
            first += len(found)
        self._file, self._group, self.rows, self._bytes = np.concatenate(groups).T
        self.scanned: dict[str, np.ndarray] = {}  # where there is no cache

    def _groups_of(self, files: list[File], first: int) -> np.ndarray:
        """Return a line for each row group with rows: its file, its number there, its rows and its bytes."""
        lines = [np.zeros((0, 4))]
        for number, file in enumerate(files, first):
            rows, size = file.rows(), file.bytes_in_memory(self.schema.names)
            lines.append(np.column_stack([np.full(len(rows), number), np.arange(len(rows)), rows, size])[rows > 0])
        return np.concatenate(lines).astype(np.int64)

    def __len__(self) -> int:
        return int(self.rows.sum())

    @cached_property
    def identity(self) -> dict[str, str]:
        """What a checkpoint knows the data by. Files may move, and be copied."""
        groups = _hash(VERSION, self._file.tolist(), self._group.tolist(), self.schema.names, self.lengths)
        return {
            "files": _hash(*(file.contents for file in self.files)),
            "row_groups": groups,
            "window_mb": str(self.window_mb),
        }

    def windows(self, mixed: bool) -> list[np.ndarray]:
        """Return each window's row groups: from all over the files if `mixed`, and else neighbours."""
        limit, count = self.window_mb * 1e6, len(self.rows)
        if not mixed:
            ends, firsts = offsets_of(self._bytes), [0]
            while firsts[-1] < count:
                firsts.append(max(int(ends.searchsorted(ends[firsts[-1]] + limit, "right")) - 1, firsts[-1] + 1))
            return np.split(np.arange(count), firsts[1:-1])
        windows = min(max(math.ceil(self._bytes.sum() / limit), 1), count)
        while True:
            home, loads = _dealt(self._bytes, windows)
            if windows == count or loads.max() <= max(limit, self._bytes.max() + limit / 2):
                break
            windows = min(windows + 1 + windows // 32, count)
        if windows > 1 and count < _FEWEST_GROUPS * windows:
            name, size = self.files[self._file[self._bytes.argmax()]].name, self._bytes.max() / 1e6
            warn(
                f"A window of {self.window_mb:g} MB mixes only {count / windows:.1f} row groups, so sorted rows stay "
                f"poorly shuffled. {name} has a row group of {size:.3g} MB. Raise window_mb, or write the files again "
                f"with pyarrow.parquet.write_table(table, path, row_group_size={max(len(self) // windows // 64, 1)}).",
                topic="row groups",
            )
        return np.split(np.argsort(home, kind="stable"), np.bincount(home).cumsum()[:-1])

    def row_numbers(self, window: np.ndarray) -> np.ndarray:
        return positions(offsets_of(self.rows)[window], self.rows[window])

    def whereabouts(self, window: np.ndarray, row: int) -> str:
        """Say where a window's row lies."""
        before = offsets_of(self.rows[window])
        at = int(before.searchsorted(row, "right")) - 1
        file = self.files[self._file[window[at]]]
        return f"Row {file.rows()[: self._group[window[at]]].sum() + row - before[at]} of {file.name}"

    def varies(self, name: str) -> bool:
        """Whether the footers prove that a column's lists differ in length."""
        each = [
            np.array([chunk.num_values for chunk in file.chunks(file.leaves[name][0])])[rows > 0] / rows[rows > 0]
            for file, rows in ((file, file.rows()) for file in self.files)
        ]
        return bool(np.ptp(means := np.concatenate(each)) or means[0] % 1)

    def read(self, windows: Sequence[np.ndarray], names: Sequence[str]) -> Generator[pa.Table, None, None]:
        """Yield each window's rows. The next is read meanwhile, until the iterator is closed."""
        is_local = all("file" in file.system.protocol for file in self.files)
        pool = ThreadPoolExecutor(1 if is_local else _READS_AT_ONCE, "batchloom-shards")

        def order(window: np.ndarray) -> list[Future[Any]]:
            checks = [pool.submit(self.files[number].check_size) for number in np.unique(self._file[window])]
            return checks + [pool.submit(self._read_group, group, names) for group in window]

        def joined(parts: list[Future[Any]]) -> pa.Table:
            return pa.concat_tables([table for part in parts if (table := part.result()) is not None])

        try:
            ahead = order(windows[0]) if windows else []
            for following in [*windows[1:], None][: len(windows)]:
                ready = [joined(ahead)]  # handed on without a name, which would keep it beside the next two
                ahead = [] if following is None else order(following)
                yield ready.pop()
        finally:
            pool.shutdown(cancel_futures=True)

    def _read_group(self, group: int, names: Sequence[str]) -> pa.Table:
        file = self.files[self._file[group]]
        table, first = file.read(int(self._group[group]), names), self.files[0].schema
        schema = pa.schema([first.field(name).with_nullable(True) for name in names])
        return table if table.schema.equals(schema) else table.cast(schema)

    def by_file(self, window: np.ndarray, function: Callable[[slice], Any]) -> Any:
        """Call a function of a range of a window's rows, with all. If it refuses, say which file is the cause."""
        try:
            return function(slice(None))
        except (ValueError, TypeError):
            before = offsets_of(self.rows[window]).tolist()
            for at, group in enumerate(window):
                with naming(f"{self.files[self._file[group]].name}, row group {self._group[group]}"):
                    function(slice(before[at], before[at + 1]))
            raise

    def name_of(self, window: np.ndarray, what: Any) -> str:
        stamps = [self.files[number].stamp for number in self._file[window]]
        return _hash(VERSION, what, stamps, self._group[window].tolist())


def _hash(*plain: Any) -> str:
    return hashlib.sha256(ascii(plain).encode()).hexdigest()[:32]


def _above_zero(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} is {value!r}. Give a number above 0.")
    return float(value)


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def _files_at(paths: Any, storage_options: dict[str, Any]) -> list[File]:
    each = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(each, Sequence) or not each or not all(isinstance(path, str | os.PathLike) for path in each):
        raise TypeError(f"paths is {paths!r:.60}. Give a file, a folder, a glob or a URL, or a list or dict of those.")
    return [file for path in each for file in find_files(os.fspath(path), storage_options)]


def _taken(groups: np.ndarray, times: float, name: Any) -> np.ndarray:
    """Repeat row groups so often, or thin them out evenly."""
    count = max(round(len(groups) * times), min(len(groups), 1))
    taken = groups[np.arange(count) * len(groups) // max(count, 1)]
    if count < len(groups):
        rows = int(groups[:, 2].sum())
        warn(f"{name} comes {times:g} times, so {rows - taken[:, 2].sum():,} of its {rows:,} rows are never drawn.")
    return taken


def _dealt(sizes: np.ndarray, windows: int) -> tuple[np.ndarray, np.ndarray]:
    """Give each window one of every run of so many neighbours, the largest to the lightest. Return homes and loads.

    Sorted data and mixtures then come in proportion. Ties fall at random, or a pattern in the files could meet ours.
    """
    home, loads, rng = np.empty(len(sizes), np.int64), np.zeros(windows), np.random.RandomState(0)
    for start in range(0, len(sizes), windows):
        run = sizes[start : start + windows]
        lightest = np.lexsort((rng.random_sample(windows), loads))[: len(run)]
        home[start + np.argsort(-run, kind="stable")] = lightest
        loads[home[start : start + windows]] += run
    return home, loads
