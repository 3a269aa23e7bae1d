"""`TensorLoader`: whole batches gathered from columns."""

from collections.abc import Iterable, Iterator, Sized
from functools import cached_property
from itertools import repeat
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch.utils.data import Dataset

from batchloom.collate.group import CollateLike
from batchloom.collate.parts import Reader
from batchloom.columns import tree
from batchloom.columns.devices import columns_to
from batchloom.columns.gather import Selection
from batchloom.columns.rows import Rows
from batchloom.loaders.base import Loader, SamplerLike
from batchloom.loaders.fingerprint import hash_values
from batchloom.loaders.keys import find_keys
from batchloom.loaders.transfer import pin
from batchloom.sampling.cursor import Place
from batchloom.sampling.keys import PerRow, digest
from batchloom.sampling.plan import Plan
from batchloom.sampling.randomness import Seeded
from batchloom.sampling.strategy import Strategy


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


Columns = Sized | _Dataclass  # a column, a table, or containers of columns


class TensorLoader(Loader):
    """Yield this rank's batches of columns, with no Python call per row. A batch has the data's containers.

    Args:
        data: A column, or columns with equally many rows in any containers.
        sampler: A strategy, a batch sampler of your own, or a function that builds one from the data's `Rows`.
        shuffle: Whether each epoch has another order.
        seed: By default the one given to Lightning's `seed_everything`, else 0.
        collate: A collate, or a function of a list of samples. By default `Pad()`, and `Pack()` under `Packing`.
        keys: One key a row, ready-made. The strategy's `key` is then not consulted.
        weights: One number a row. Rows are then drawn in proportion to them.
        replacement: With False, each row comes as often as its weight says, rounded up or down.
        rank: Which share of the plan this process takes.
        world_size: How many processes share the plan.
        training: Whether rows may be repeated to even the ranks. By default, whether they are shuffled or weighted.
        pin_memory: Whether to pin each batch, so that its copy to a GPU does not block.
        device: Where to copy the columns once, and gather.

    >>> from batchloom import LengthBuckets, Ragged
    >>> [batch.tolist() for batch in TensorLoader(Ragged.from_sequences([[1, 2], [3]]), LengthBuckets(2))]
    [[[3, 0], [1, 2]]]
    """

    def __init__(
        self,
        data: Columns,
        sampler: SamplerLike,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        collate: CollateLike | None = None,
        keys: PerRow | None = None,
        weights: PerRow | None = None,
        replacement: bool = True,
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
            replacement=replacement,
            rank=rank,
            world_size=world_size,
            training=training,
            pin_memory=pin_memory,
        )
        try:
            self._device = None if device is None else torch.device(device)
        except RuntimeError:
            raise ValueError(f"device is {device!r}. Give a torch device, such as 'cuda' or 'cuda:1'.") from None
        self._leaves = tree.leaves(data)  # kept, so that no later column takes the id of one of these
        read = self._read  # checks the columns against the collate
        if self.fitting.collate.needs_equal_lengths:  # and this, that the plan's batches can be stacked
            plan = self.sampler.planner.plan(0)
            read(Selection(plan.order, plan.bounds))

    @cached_property
    def _read(self) -> Reader:
        data, device = self.dataset.data, self._device
        if device is not None:
            data = columns_to(data, device)
        return self.fitting.collate.reader(data)

    def look_for_keys(self, strategy: Strategy) -> np.ndarray | None:
        # Even if the strategy needs none: they are free, and serve reports.
        return find_keys(self.dataset, self.key_for(strategy.key))

    def outline(self, data: Any, keys_given: bool) -> Any:
        columns = [
            (path, id(leaf), len(leaf), getattr(leaf, "shape", None)) for path, leaf in tree.leaves(data).items()
        ]
        if [column[:2] for column in columns] != [(path, id(leaf)) for path, leaf in self._leaves.items()]:
            return None
        if callable(key := self.key_for(self.fitting.strategy.key)):
            return columns, hash_values(self.dataset)
        keys = None if keys_given else find_keys(self.dataset, key)
        return columns, None if keys is None else digest(keys)

    def batches(self, plan: Plan, place: Place) -> Iterable[Any]:
        batches: Iterator[Any] = self._read(Selection(plan.order, plan.bounds))
        if self.fitting.collate.runs_user_code:
            batches = map(Seeded(apart=True), self.seeds(place), repeat(next), repeat(batches))
        return map(pin, batches) if self.pins else batches

    def release(self) -> None:
        if self._device is not None:  # the copy there would miss later edits
            vars(self).pop("_read", None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_read"}
