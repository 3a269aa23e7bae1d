"""`DatasetLoader`: planned batches of any map-style dataset."""

from collections.abc import Callable, Iterable, Sized
from functools import partial
from multiprocessing.context import BaseContext
from typing import Any

import numpy as np

from batchloom.collate.group import CollateLike
from batchloom.loaders.base import Loader, SamplerLike
from batchloom.loaders.fetcher import Fetcher
from batchloom.loaders.fingerprint import hash_values
from batchloom.loaders.keys import RowKeys, find_keys, probed_keys, probed_rows
from batchloom.loaders.scanning import scan_with
from batchloom.loaders.transfer import pin
from batchloom.loaders.transform import Transform
from batchloom.loaders.workers import Workers
from batchloom.sampling.cursor import Place
from batchloom.sampling.keys import PerRow, as_keys, dataset_length, scan
from batchloom.sampling.plan import Plan
from batchloom.sampling.strategy import Strategy


class DatasetLoader(Loader):
    """Yield this rank's batches of a map-style dataset.

    Each batch is read with the global generators of torch, numpy and Python seeded from the seed, epoch, rank and batch
    number. So random augmentation is the same with any number of workers, and after a restart. Without workers, those
    generators are swapped for the whole process while a batch is read: to read in a thread of your own beside a model
    that draws from them, use workers.

    Args:
        dataset: Anything with `__len__` and `__getitem__`.
        sampler: A strategy, a batch sampler of your own, or a function that builds one from the dataset.
        num_workers: How many processes read batches. With 0, this one does.
        shuffle: Whether each epoch has another order.
        seed: By default the one given to Lightning's `seed_everything`, else 0.
        collate: A collate, or a function of a list of samples. By default `Pad()`, and `Pack()` under `Packing`.
        transform: A function of each whole batch, after the collate. It runs in the workers, seeded as above.
        keys: One key a row, ready-made. The strategy's `key` is then not consulted.
        weights: One number a row. Rows are then drawn in proportion to them.
        replacement: With False, each row comes as often as its weight says, rounded up or down.
        rank: Which share of the plan this process takes.
        world_size: How many processes share the plan. By default one, with a warning if it trains in a distributed job.
        training: Whether rows may be repeated to even the ranks. By default, whether they are shuffled or weighted.
        pin_memory: Whether to pin each batch, so that its copy to a GPU does not block.
        persistent_workers: Whether workers live on between passes.
        prefetch_factor: How many batches each worker reads ahead.
        multiprocessing_context: How workers start, such as "spawn".
        worker_init_fn: Is called in each worker, with its number.

    >>> from batchloom import StandardBatches
    >>> [batch.tolist() for batch in DatasetLoader([[1, 2], [3], [4]], StandardBatches(2))]
    [[[1, 2], [3, 0]], [[4]]]
    """

    def __init__(
        self,
        dataset: Sized,
        sampler: SamplerLike,
        *,
        num_workers: int = 0,
        shuffle: bool = False,
        seed: int | None = None,
        collate: CollateLike | None = None,
        transform: Transform | None = None,
        keys: PerRow | None = None,
        weights: PerRow | None = None,
        replacement: bool = True,
        rank: int = 0,
        world_size: int | None = None,
        training: bool | None = None,
        pin_memory: bool = False,
        persistent_workers: bool = False,
        prefetch_factor: int | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        worker_init_fn: Callable[[int], None] | None = None,
    ) -> None:
        dataset_length(dataset)
        self._workers = Workers(
            num_workers, persistent_workers, prefetch_factor, multiprocessing_context, worker_init_fn
        )
        super().__init__(
            dataset,
            sampler,
            shuffle=shuffle,
            seed=seed,
            collate=collate,
            transform=transform,
            keys=keys,
            weights=weights,
            replacement=replacement,
            rank=rank,
            world_size=world_size,
            training=training,
            pin_memory=pin_memory,
        )
        stacks = collate is None and self.fitting.strategy.pack_length is None
        self._fetcher = Fetcher(self.fitting.served, self.fitting.sample_collate(), transform, stacks)

    def look_for_keys(self, strategy: Strategy) -> np.ndarray | None:
        if not strategy.looks_for_keys:
            return None
        if strategy.key is None and not (strategy.needs_keys or strategy.costliest_first or self._in_memory):
            probed = probed_keys(self.dataset, self.key_for(None))
            if probed is None or probed.min() == probed.max():  # images, say, which would take long to read
                return None
        key = self.key_for(strategy.key)
        return find_keys(self.dataset, key, scan if self._in_memory else partial(scan_with, self._workers))

    @property
    def _in_memory(self) -> bool:
        return type(self.dataset) in (list, tuple)

    def outline(self, data: Any, keys_given: bool) -> Any:
        return (hash(tuple(map(id, data))), hash_values(data)) if self._in_memory else len(data)

    def keys_to_reuse(self, verify: bool) -> RowKeys | None:
        keys = self.fitting.row_keys
        if keys is None or not verify:
            return keys
        probed = None if self._in_memory else probed_keys(self.dataset, self.key_for(self.fitting.strategy.key))
        kept = as_keys(keys.values[probed_rows(self.dataset)])
        return keys if probed is not None and np.array_equal(probed, kept) else None

    def batches(self, plan: Plan, place: Place) -> Iterable[Any]:
        tasks = zip(self.seeds(place), plan, strict=True)
        if self._workers.count:
            return self._workers.run(self._fetcher, tasks, self.pins)
        batches = map(self._fetcher.__getitem__, tasks)
        return map(pin, batches) if self.pins else batches

    def release(self) -> None:
        self._workers.stop()
