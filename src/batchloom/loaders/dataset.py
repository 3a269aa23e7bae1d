"""`DatasetLoader`: planned batches of any map-style dataset."""

from collections.abc import Callable, Iterable
from typing import Any

from batchloom.loaders.base import Loader
from batchloom.loaders.transfer import pin
from batchloom.loaders.workers import Fetcher, Workers
from batchloom.sampling.keys import dataset_length
from batchloom.sampling.plan import Plan


class DatasetLoader(Loader):
    """Yield this rank's batches of a map-style dataset. The worker options are those of torch's DataLoader.

    Each batch is read with the global generators of torch, numpy and Python seeded from the seed, epoch, rank and batch
    number. So random augmentation is the same with any number of workers, and after a restart.

    >>> from batchloom import StandardBatches
    >>> [batch.tolist() for batch in DatasetLoader([[1, 2], [3], [4]], StandardBatches(2))]
    [[[1, 2], [3, 0]], [[4]]]
    """

    def __init__(
        self,
        dataset: Any,
        sampler: Any,
        *,
        num_workers: int = 0,
        shuffle: bool = False,
        seed: int | None = None,
        collate: Any = None,
        keys: Any = None,
        weights: Any = None,
        rank: int = 0,
        world_size: int = 1,
        training: bool | None = None,
        pin_memory: bool = False,
        persistent_workers: bool = False,
        prefetch_factor: int | None = None,
        multiprocessing_context: Any = None,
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
            keys=keys,
            weights=weights,
            rank=rank,
            world_size=world_size,
            training=training,
            pin_memory=pin_memory,
        )
        self._fetcher = Fetcher(dataset, self._pairing.sample_collate())

    def _batches(self, plan: Plan, epoch: int, done: int) -> Iterable[Any]:
        tasks = zip(self._fetch_seeds(epoch, done), plan, strict=True)
        if self._workers.count:
            return self._workers.run(self._fetcher, tasks, self._pin)
        batches = map(self._fetcher.__getitem__, tasks)
        return map(pin, batches) if self._pin else batches

    def _release(self) -> None:
        self._workers.stop()
