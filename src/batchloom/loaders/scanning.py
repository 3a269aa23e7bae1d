"""Reading a dataset's keys in its workers."""

import pickle
import random
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from batchloom.loaders.fetcher import Task
from batchloom.loaders.workers import Workers
from batchloom.sampling.keys import SCAN_BLOCK, collect_keys, keys_of_rows, scan, scan_blocks
from batchloom.sampling.randomness import Seeded


def scan_with(workers: Workers, dataset: Any, function: Callable[[Any], Any]) -> np.ndarray:
    """Return what `scan` does, so that no plan depends on the number of workers.

    A dataset that draws random numbers is therefore read in this process, where the draws follow each other.
    """
    if not workers.count or len(dataset) <= SCAN_BLOCK or not _reaches_workers(function, workers):
        return scan(dataset, function)
    tasks = ((0, block) for block in scan_blocks(range(len(dataset))))
    blocks = workers.for_one_pass().run(_KeyReader(dataset, function), tasks, False)
    with closing(blocks):
        keys = collect_keys(iter(lambda: next(blocks, None), None), len(dataset))
    return keys if len(keys) == len(dataset) else scan(dataset, function)


def _reaches_workers(function: Callable[[Any], Any], workers: Workers) -> bool:
    """Workers that are not forked get the function by pickle, which a lambda does not survive."""
    if workers.forks:
        return True
    try:
        pickle.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


class _KeyReader(Dataset[list[Any] | None]):
    """A dataset whose items are the keys of blocks of rows, or None where chance had a part in reading them."""

    def __init__(self, dataset: Any, function: Callable[[Any], Any]) -> None:
        self.dataset, self._function = dataset, function

    def __getitem__(self, task: Task) -> list[Any] | None:
        seed, rows = task
        keys, draws = Seeded()(seed, lambda: (self._keys(rows), _next_draws()))
        # The first block is read twice, as the dataset may have a generator of its own.
        repeats = draws == Seeded()(seed, _next_draws) and (rows[0] > 0 or keys == self._keys(rows))
        return keys if repeats else None

    def _keys(self, rows: list[int]) -> list[Any]:
        return keys_of_rows(self.dataset, self._function, rows)


def _next_draws() -> tuple[float, ...]:
    return torch.rand((), dtype=torch.float64, device="cpu").item(), np.random.random(), random.random()
