"""`Shards`: Parquet files of any size, and the loader that serves them a window at a time."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from batchloom._checks import OptionError, flag, warn
from batchloom._options import structure
from batchloom.columns import tree
from batchloom.columns.gather import Selection
from batchloom.columns.rows import Rows
from batchloom.loaders import shapes as rules
from batchloom.loaders.base import Streamed
from batchloom.loaders.corpus import Corpus, Paths
from batchloom.loaders.record import Subject
from batchloom.loaders.scans import Scan
from batchloom.loaders.served import as_served
from batchloom.loaders.shapes import Shapes
from batchloom.loaders.shard_windows import ShardKeys, ShardWindows
from batchloom.loaders.tensor import TensorLoader
from batchloom.loaders.weighting import By
from batchloom.sampling.cursor import Place
from batchloom.sampling.plan import Plan
from batchloom.sampling.plan_sampler import checked_job
from batchloom.sampling.planner import Planner
from batchloom.sampling.randomness import Stream, derive_seed
from batchloom.sampling.strategy import Strategy, row_totals
from batchloom.sampling.windows import WindowPlanner, WindowPlans, WindowSampler, tickets_of


class ShardLoader(TensorLoader):
    """What a `TensorLoader` of `Shards` is. Without `scan`, keys are found only when they are first needed."""

    dataset: Corpus
    sampler: WindowSampler

    def __init__(self, *arguments: Any, scan: bool = True, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if scan:
            len(self)

    def plan_over(
        self, strategy: Strategy, keys: Any, *, shuffle: bool, weights: Any, replacement: bool, **job: Any
    ) -> None:
        _refuse_what_needs_all_rows(strategy, keys, weights)
        corpus, self._strategy, self._shuffle = self.dataset, strategy, flag("shuffle", shuffle)
        self._job = checked_job(len(corpus), random=self._shuffle, **job)
        self._windows = ShardWindows(corpus, self.collate, mixed=self._shuffle)
        self._keys = ShardKeys(self._windows, strategy, strategy.key) if strategy.looks_for_keys else None
        self.shapes = Shapes(key=strategy.key)
        plans = WindowPlans(len(self._windows.groups), self._planner_of, self._find_keys)
        planner = WindowPlanner(
            strategy, len(corpus), None, None, True, self._shuffle, self._job, plans=plans, identity=corpus.identity
        )
        self.sampler = WindowSampler(planner, job["rank"], job["world_size"] is None, self._windows.row_numbers)

    def check_columns(self, data: Any, **per_row: Any) -> None:
        if self.device is not None and not self.copies_batches:
            raise ValueError(
                "Shards are never all in memory, so they cannot lie on a device. To copy each batch there ahead of "
                "time, add pin_memory=True and prefetch=2."
            )

    def columns(self) -> dict[tree.Path, Any]:
        return {}

    def outline(self, data: Any) -> tuple[Any, Any]:
        return None, object()

    @property
    def splits_rows(self) -> bool:
        return self.sampler.planner.plans.count.rows > len(self.dataset)

    @property
    def subject(self) -> Subject:
        return Subject(self.sampler, self.dataset, self.shapes, self.collate, self.transform, resizable=())

    def _find_keys(self) -> None:
        if self._keys is None:
            return
        self._keys.scan.run()
        equal = (
            rules.caveat_of_equal_keys(self._keys.shapes(each), self._strategy)
            for each in range(len(self._windows.groups))
        )
        if (first := next(equal)) and all(equal):
            warn(f"In each window of the shards: {first}", topic="equal keys")

    def _fit(self, window: int) -> rules.Fit:
        return rules.fit(self.shapes if self._keys is None else self._keys.shapes(window), self._strategy, self.collate)

    def _planner_of(self, window: int) -> Planner:
        strategy, keys, _ = self._fit(window)
        job = self._job._replace(world_size=1, seed=derive_seed(Stream.WINDOW, self._job.seed, window))
        keys = None if keys is None else strategy.checked_keys(keys)
        rows = self._windows.rows(window) if keys is None else len(keys)
        planner = Planner(strategy, rows, keys, None, True, self._shuffle, job)
        try:
            planner.grouping  # noqa: B018
        except OptionError as error:  # a row is too long, and its number in a window would tell nobody where it is
            if keys is not None and error.row is not None:
                where = self.dataset.whereabouts(self._windows.groups[window], error.row)
                error.args = (str(error).replace(f"Row {error.row}", where, 1),)
            raise
        return planner

    def _served(self, window: int, table: pa.Table) -> tuple[Rows, Shapes]:
        rows, shapes = self._windows.open(window, table, self._keys)
        return as_served(rows, shapes, self.collate, self._fit(window).pieces), shapes

    def gathered(self, plan: Plan, place: Place, cleanup: ExitStack) -> Iterator[Any]:
        tickets, windows = tickets_of(plan), self._windows
        runs = self.sampler.planner.plans.runs(tickets)
        tables = self.dataset.read([windows.groups[window] for window, _ in runs], windows.names)
        cleanup.callback(tables.close)
        return (
            batch for window, run in runs for batch in self._of_window(window, next(tables), tickets[run], place.epoch)
        )

    def _of_window(self, window: int, table: pa.Table, tickets: np.ndarray, epoch: int) -> Iterable[Any]:
        planner, plan = self.sampler.planner.plans.redeem(window, epoch, tickets)
        served, shapes = self._served(window, table)
        batches = self.collate.reader(served.data)(Selection(plan.order, plan.bounds))
        return self.within_budget(batches, plan, planner.keys, lambda: shapes)

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from super().__iter__()
        except Exception:  # after a failed read, say, the next pass goes on from here
            if not (cursor := self.sampler.cursor).driven:
                cursor.restore(cursor.place, cursor.pinned)
            raise

    def amounts(self, by: By) -> Any:
        if not isinstance(by, str):
            raise ValueError('Shards take no count for each row. Give by="rows", "tokens" or "labels".')
        if by == "tokens":
            return self._tokens_of
        if by != "labels":
            return super().amounts(by)
        what = "labels", structure(self.collate), structure(self._strategy), self.dataset.lengths
        scan = Scan(self.dataset, self._windows.groups, self._windows.names, self._labels_of, what)
        scan.run()
        return scan

    def _labels_of(self, window: int, table: pa.Table) -> np.ndarray:
        return self.collate.count_labels(self._served(window, table)[0])

    def _tokens_of(self, window: int) -> np.ndarray:
        if self._keys is not None and rules.keys_are_lengths(self._keys.shapes(window), self._strategy):
            keys = self._fit(window).keys
            assert keys is not None
            return row_totals(keys)
        return rules.cut_keys(self._lengths.shapes(window), self._strategy, self.collate)

    @cached_property
    def _lengths(self) -> ShardKeys:
        lengths = ShardKeys(self._windows, self._strategy, None)
        lengths.scan.run()
        return lengths

    def keys(self) -> np.ndarray:
        found = self._keys or self._lengths
        keys = np.concatenate([found.shapes(window).keys for window in range(len(self._windows.groups))])
        return keys[self.dataset.row_numbers(np.concatenate(self._windows.groups)).argsort()]

    lengths = keys

    def in_order(self, predictions: Any) -> Any:
        if not self.dataset.each_row_once:
            raise ValueError(
                "in_order gives one prediction a row, but these Shards repeat or leave out files. Give a list."
            )
        return super().in_order(predictions)


def _refuse_what_needs_all_rows(strategy: Strategy, keys: Any, weights: Any) -> None:
    never = "Shards are planned a window at a time, so they take no"
    if weights is not None:
        raise OptionError(
            f"{never} weights for each row. To mix sources, give paths as a dict of their counts.", "weights"
        )
    if keys is not None:
        raise ValueError(f"{never} keys for each row. Write them as a column, and name it in lengths= or key=.")
    if not isinstance(strategy.recorded_as(), Strategy):
        raise TypeError(f"{never} batch sampler of your own, which would number all rows. Give a strategy.")
    if "accumulate" in strategy.sizes:
        raise OptionError(
            f"{never} {type(strategy).__name__}, for which all ranks would have to read every window. For random "
            "batches without padding, use StandardBatches with a collate that folds.",
            "sampler",
        )


class Shards(Corpus, Streamed):
    """Parquet files of any size, for a `TensorDataModule` or `TensorLoader`. Only their footers are read here.

    Their row groups are dealt into windows. A loader holds one window, and reads the next meanwhile.

    Args:
        paths: A file, a folder, a glob or a list of those, each local or an fsspec URL. Or a dict of these, with how
            many times each comes in an epoch.
        columns: The columns to read, by default all.
        window_mb: How much data, as it lies in memory, is shuffled together. About twice as much is held.
        lengths: A column with each row's length. It spares strategies the scan of the sequences themselves.
        cache: A folder that keeps what scans find, for later runs and other jobs.
        storage_options: Is passed to fsspec, such as credentials.
    """

    loader_class = ShardLoader

    def __init__(
        self,
        paths: Paths | Mapping[Any, float],
        *,
        columns: Sequence[str] | None = None,
        window_mb: float = 256,
        lengths: str | None = None,
        cache: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(paths, columns, window_mb, lengths, cache, storage_options)

    def __repr__(self) -> str:
        return f"Shards({len(self):,} rows of {self.schema.names} in {len(self.files):,} files)"
