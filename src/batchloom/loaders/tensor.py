"""`TensorLoader`: whole batches gathered from columns."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import repeat
from typing import Any

import torch
from torch.utils.data import Dataset

from batchloom.collate.parts import Reader
from batchloom.columns.devices import columns_to
from batchloom.columns.gather import Selection
from batchloom.columns.rows import Rows
from batchloom.loaders.base import Loader
from batchloom.loaders.transfer import pin
from batchloom.sampling.plan import Plan
from batchloom.sampling.randomness import Seeded


class TensorLoader(Loader):
    """Yield this rank's batches of columns, with no Python call per row. A batch has the data's containers.

    `sampler` is a strategy, a batch sampler of your own, or a function that builds one from the data's `Rows`.
    `device` copies the columns there once, and gathers there.

    >>> from batchloom import LengthBuckets, Ragged
    >>> [batch.tolist() for batch in TensorLoader(Ragged.from_sequences([[1, 2], [3]]), LengthBuckets(2))]
    [[[3, 0], [1, 2]]]
    """

    _keys_are_free = True

    def __init__(
        self,
        data: Any,
        sampler: Any,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        collate: Any = None,
        keys: Any = None,
        weights: Any = None,
        rank: int = 0,
        world_size: int = 1,
        training: bool | None = None,
        pin_memory: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        if isinstance(data, Dataset | Rows):
            raise TypeError(f"A {type(data).__name__} holds rows, not columns. Use DatasetLoader or DatasetDataModule.")
        if pin_memory and device is not None:
            raise ValueError("Batches that are gathered on a device are never copied to it. Turn pin_memory off.")
        super().__init__(
            Rows(data),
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
        try:
            self._device = None if device is None else torch.device(device)
        except RuntimeError:
            raise ValueError(f"device is {device!r}. Give a torch device, such as 'cuda' or 'cuda:1'.") from None
        self._runs_user_code = self._pairing.collate.runs_user_code
        read = self._read  # checks the columns against the collate
        if self._pairing.collate.needs_equal_lengths:  # and this, that the plan's batches can be stacked
            plan = self.sampler.plan(0)
            read(Selection(plan.order, plan.bounds))

    @cached_property
    def _read(self) -> Reader:
        data, device = self.dataset.data, self._device
        if device is not None:
            data = columns_to(data, device)
        return self._pairing.collate.reader(data)

    def _batches(self, plan: Plan, epoch: int, done: int) -> Iterable[Any]:
        batches: Iterator[Any] = self._read(Selection(plan.order, plan.bounds))
        if self._runs_user_code:
            batches = map(Seeded(), self._fetch_seeds(epoch, done), repeat(next), repeat(batches))
        return map(pin, batches) if self._pin else batches
