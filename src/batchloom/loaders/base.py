"""What both loaders share: a plan, a place in it, and that place as state."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from batchloom._checks import OptionError, flag
from batchloom._options import describe, differences
from batchloom.loaders.fingerprint import describe_columns, hash_values
from batchloom.loaders.keys import find_keys
from batchloom.loaders.pairing import Pairing
from batchloom.loaders.transfer import can_pin
from batchloom.sampling.keys import as_keys, digest
from batchloom.sampling.plan import Plan
from batchloom.sampling.plan_sampler import PlanSampler
from batchloom.sampling.randomness import Stream, derive
from batchloom.sampling.strategies import KeyBuckets, StandardBatches, Strategy

STATE_VERSION = 1

Place = tuple[int, int]  # an epoch, and how many of this rank's batches are done


class Driver(Protocol):
    """Something, such as a Trainer, that keeps the loader's place for it."""

    @property
    def active(self) -> bool: ...

    def begin_pass(self) -> Place: ...


class Loader(ABC):
    # Not a DataLoader, which Lightning would rebuild under DDP. It still looks for `sampler` and `batch_sampler`.
    batch_sampler = None
    _driver: Driver | None = None
    _keys_are_free = False  # whether finding the default keys reads no row

    def __init__(
        self,
        dataset: Any,
        sampler: Any,
        *,
        shuffle: bool,
        seed: int | None,
        collate: Any,
        keys: Any,
        weights: Any,
        rank: int,
        world_size: int,
        training: bool | None,
        pin_memory: bool,
    ) -> None:
        if not len(dataset):
            raise ValueError("The dataset is empty. Give at least one row.")
        self.dataset = dataset
        if builds_samplers(sampler):
            sampler = sampler(dataset)
        self._plan_keys = self._keys_for(sampler, keys)
        self._pairing = Pairing(dataset, sampler, collate, self._plan_keys)
        keys = self._plan_keys
        if keys is not None and not isinstance(sampler, KeyBuckets):
            keys = self._pairing.truncated(keys)
        self.sampler = PlanSampler(
            self._pairing.strategy,
            len(dataset) if keys is None else keys,
            shuffle=shuffle,
            seed=seed,
            rank=rank,
            world_size=world_size,
            weights=weights,
            training=training,
        )
        self._pin = flag("pin_memory", pin_memory) and can_pin()
        self._place: Place | None = None
        self._resuming = False

    def _keys_for(self, sampler: Any, given: Any) -> np.ndarray | None:
        if given is not None:
            keys = as_keys(given)
            if len(keys) != len(self.dataset):
                raise ValueError(f"keys has {len(keys)} entries for {len(self.dataset)} rows. Give one per row.")
            return keys
        if isinstance(sampler, Strategy) and not isinstance(sampler, StandardBatches):
            if (found := find_keys(self.dataset, sampler.key)) is None:
                raise OptionError(
                    f"{type(sampler).__name__} needs a key for each row, but the data has no ragged column or sequence "
                    "field. Name a field or give a function with key=, pass keys=, or use StandardBatches.",
                    "sampler",
                )
            return found
        needs_costs = isinstance(sampler, Strategy) and sampler.costliest_first
        return find_keys(self.dataset, None) if self._keys_are_free or needs_costs else None

    @abstractmethod
    def _batches(self, plan: Plan, epoch: int, done: int) -> Iterable[Any]:
        """Return the batches of `plan`, which is what follows the first `done` of this rank's epoch."""

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        # A generator: Lightning asks for an iterator before it has set the epoch or restored a checkpoint.
        if self._driver is not None and self._driver.active:
            epoch, done = self._driver.begin_pass()
            yield from self._rest(epoch, done)
            return
        epoch, done = self._next_place()
        self.sampler._begin_pass()
        self._resuming = False
        for count, batch in enumerate(self._rest(epoch, done), done + 1):
            self._place = epoch, count
            yield batch
        self._place = None

    def _rest(self, epoch: int, done: int) -> Iterable[Any]:
        return self._batches(self.sampler._share(epoch).skip(done), epoch, done) if done < len(self) else ()

    def _fetch_seeds(self, epoch: int, done: int) -> list[int]:
        """Each batch has a seed of its own, so that random augmentation repeats with any workers and on resume."""
        seeds = derive(Stream.FETCH, self.sampler.seed, epoch, self.sampler.rank).generate_state(len(self))
        return seeds[done:].tolist()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the passes that follow. Until this is first called, each pass moves on by one."""
        self.sampler.set_epoch(epoch)

    def keys(self) -> np.ndarray:
        """Return each row's key. A dataset whose strategy needed none is scanned now."""
        return self._found_keys.copy()

    @cached_property
    def _found_keys(self) -> np.ndarray:
        keys = find_keys(self.dataset, None) if self._plan_keys is None else self._plan_keys
        if keys is None:
            raise ValueError("The rows have no key: the data has no ragged column or sequence field. Pass keys=.")
        return keys

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's place and a record of its plan, as a few plain values that are the same on all ranks."""
        return self._state(*self._current_place())

    def _current_place(self) -> Place:
        sampler, place = self.sampler, self._place
        if place is None or (sampler._epoch_is_set and sampler._epoch != place[0]):
            return sampler._epoch, 0
        return place

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on where `state` was taken. It reads none of the rows that it skips."""
        if self._driver is not None and self._driver.active:
            return
        self._check_state(state)
        self.sampler._epoch, self.sampler._epoch_is_set = state["epoch"], state["epoch_is_set"]
        self._place = state["epoch"], len(self) if state["done"] >= state["batches"] else state["done"]
        self._resuming = True

    def _next_place(self) -> Place:
        epoch = self.sampler._epoch
        return self._place if self._resuming and self._place and self._place[0] == epoch else (epoch, 0)

    def _state(self, epoch: int, done: int) -> dict[str, Any]:
        record = self._record
        if 0 < done < len(self):
            record = {**record, "values": self._values, "order": self._order_hash(epoch)}
        return {
            "version": STATE_VERSION,
            "epoch": epoch,
            "done": done,
            "batches": len(self),
            "epoch_is_set": self.sampler._epoch_is_set,
            "record": dict(record),
        }

    def _check_state(self, state: Mapping[str, Any]) -> None:
        """Refuse to go on in mid-epoch with another plan or other data."""
        check_version(state)
        if not 0 < state["done"] < state["batches"]:
            return
        saved = dict(state["record"])
        order = saved.pop("order")
        changes = differences(saved, {**self._record, "values": hash_values(self.dataset)})
        if not changes and order != self._order_hash(state["epoch"]):
            changes = [("the order of batches", order, self._order_hash(state["epoch"]))]
        if changes:
            listed = "; ".join(f"{name} was {old}, is {new}" for name, old, new in changes)
            raise ValueError(
                f"Cannot resume after batch {state['done']} of {state['batches']} in epoch {state['epoch']}, "
                f"because the data or its options changed: {listed}. "
                "Undo the change, resume from a checkpoint taken at the end of an epoch, or load the weights alone "
                "and start a new run."
            )

    @cached_property
    def _record(self) -> dict[str, Any]:
        return {**self.sampler._record, "collate": describe(self._pairing.collate), **describe_columns(self.dataset)}

    @cached_property
    def _values(self) -> str | None:
        return hash_values(self.dataset)

    def _order_hash(self, epoch: int) -> str:
        plan = self.sampler.plan(epoch)
        return digest(plan.order.astype(np.int64, copy=False), plan.bounds.astype(np.int64, copy=False))

    def _release(self) -> None:  # noqa: B027
        """Let go of what is kept between passes."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_driver", "_read")}


def builds_samplers(sampler: Any) -> bool:
    if isinstance(sampler, type) and issubclass(sampler, Strategy):
        raise TypeError(f"sampler is the class {sampler.__name__}. Give an instance, such as {sampler.__name__}(32).")
    return callable(sampler) and not isinstance(sampler, Iterable)


def check_version(state: Mapping[str, Any]) -> None:
    if state.get("version") != STATE_VERSION:
        raise ValueError(
            f"The state has version {state.get('version')!r}, but this batchloom reads version {STATE_VERSION}. "
            "Give what state_dict() returned, and upgrade batchloom if a newer one wrote it."
        )
