"""What both loaders share: a sampler fitted to the data and the collate, and its place as state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from batchloom._checks import OptionError, flag
from batchloom.collate.group import CollateLike
from batchloom.loaders.fitting import Fitting
from batchloom.loaders.keys import RowKeys, find_keys, key_under
from batchloom.loaders.state import place_of, state_at
from batchloom.loaders.transfer import can_pin
from batchloom.loaders.transform import Transform, checked_transform
from batchloom.sampling.cursor import Place
from batchloom.sampling.keys import Key, PerRow, as_keys
from batchloom.sampling.own_sampler import Batches, as_strategy
from batchloom.sampling.plan import Plan
from batchloom.sampling.plan_sampler import PlanSampler
from batchloom.sampling.randomness import batch_seeds
from batchloom.sampling.strategy import Strategy

# A strategy, a batch sampler, or a function that builds either from the dataset.
SamplerLike = Strategy | Batches | Callable[[Any], Strategy | Batches]


class Loader(ABC):
    # Not a DataLoader, which Lightning would rebuild under DDP. It still sets the epoch on `sampler`.

    def __init__(
        self,
        dataset: Any,
        sampler: SamplerLike,
        *,
        collate: CollateLike | None,
        keys: PerRow | None,
        pin_memory: bool,
        transform: Transform | None,
        **planning: Any,
    ) -> None:
        if not len(dataset):
            raise ValueError("The dataset is empty. Give at least one row.")
        self.dataset, self._given_collate = dataset, collate
        self.transform = checked_transform(transform)
        given: Any = sampler(dataset) if builds_samplers(sampler) else sampler  # type: ignore[operator]
        strategy = as_strategy(given, weighted=planning["weights"] is not None)
        self.fitting = Fitting(dataset, strategy, collate, self._keys_for(strategy, keys))
        planning["weights"] = self.fitting.planned_weights(planning["weights"])
        self.sampler = PlanSampler(self.fitting.strategy, self.fitting.planned_keys(), **planning)
        self.fitting.warn_of_overrun(self.sampler.planner)
        if given is not strategy:
            self.sampler.strategy = given
        # Lightning looks here to see whether rows are shuffled, and its DeepSpeed strategy for a size to log.
        self.batch_sampler: Any = SimpleNamespace(batch_size=strategy.batch_size or 1)
        self.pins = flag("pin_memory", pin_memory) and can_pin()

    def _keys_for(self, strategy: Strategy, given: PerRow | RowKeys | None) -> RowKeys | None:
        if isinstance(given, RowKeys):
            return given
        if given is not None:
            keys = as_keys(given, as_lengths=not strategy.matches_keys)
            if len(keys) != len(self.dataset):
                raise ValueError(f"keys has {len(keys)} entries for {len(self.dataset)} rows. Give one per row.")
            return RowKeys(keys, ready_made=True)
        found = self.look_for_keys(strategy)
        if found is None and strategy.needs_keys:
            raise OptionError(
                f"{type(strategy).__name__} needs a key for each row, but the data has no ragged column or sequence "
                "field. Name a field or give a function with key=, pass keys=, or use StandardBatches. If a Strategy "
                "of your own uses no keys, give it needs_keys = False.",
                "sampler",
            )
        return None if found is None else RowKeys(as_keys(found, as_lengths=not strategy.matches_keys), False)

    def key_for(self, key: Key | None) -> Key | None:
        """Return a strategy's key as the collate would have it measured."""
        return key_under(self._given_collate, self.dataset, key)

    @abstractmethod
    def look_for_keys(self, strategy: Strategy) -> np.ndarray | None:
        """Return the rows' keys, if the data has any and they are worth their cost to this strategy."""

    @abstractmethod
    def batches(self, plan: Plan, place: Place) -> Iterable[Any]:
        """Return the batches of `plan`, which is what follows `place` for this rank."""

    @abstractmethod
    def outline(self, data: Any, keys_given: bool) -> Any:
        """Return something quick to find that changes if `data` is edited in a way that outdates a loader of it."""

    def keys_to_reuse(self, verify: bool) -> RowKeys | None:
        """Return the keys for another loader of data with the same outline. With `verify`, only if they still hold."""
        return None if verify else self.fitting.row_keys

    def release(self) -> None:  # noqa: B027
        """Let go of what is kept between passes."""

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        # A generator: Lightning asks for an iterator before it has set the epoch or restored a checkpoint.
        return self.sampler.cursor.walk(self._batches_from)

    def _batches_from(self, place: Place) -> Iterable[Any]:
        plan = self.sampler.remaining(place)
        return self.batches(plan, place) if len(plan) else ()

    def seeds(self, place: Place) -> list[int]:
        """Each batch has a seed of its own, so that random augmentation repeats with any workers and on resume."""
        sampler, (epoch, done, legs) = self.sampler, place
        counts = [
            len(range(rank, sampler.planner.count(epoch), sampler.world_size)) for rank in range(sampler.world_size)
        ]
        return batch_seeds(sampler.seed, (epoch, len(legs)) if legs else (epoch,), counts)[sampler.rank][done:].tolist()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the passes that follow. Until this is first called, each pass moves on by one."""
        self.sampler.set_epoch(epoch)

    def keys(self) -> np.ndarray:
        """Return each row's key. A dataset whose strategy needed none is scanned now."""
        return self._found_keys.values.copy()

    def lengths(self) -> np.ndarray:
        """Return the keys, cut where the collate cuts their rows."""
        return self.fitting.truncated(self._found_keys)

    @cached_property
    def _found_keys(self) -> RowKeys:
        if self.fitting.row_keys is not None:
            return self.fitting.row_keys
        if (keys := find_keys(self.dataset, self.key_for(None))) is None:
            raise ValueError("The rows have no key: the data has no ragged column or sequence field. Pass keys=.")
        return RowKeys(keys, ready_made=False)

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's place and a record of its plan, as a few plain values that are the same on all ranks."""
        cursor = self.sampler.cursor
        cursor.warn_if_unclear()
        return state_at(self, cursor.place) | ({"passed_over": cursor.passed_over} if cursor.passed_over else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on where `state` was taken. It reads none of the rows that it skips.

        With other ranks, batch size or budget, it gives the rows of that epoch that were not yet seen, planned anew.
        """
        if not self.sampler.cursor.driven:
            self.sampler.cursor.restore(place_of(state, self), state["epoch_is_set"], state.get("passed_over", 0))


def builds_samplers(sampler: Any) -> bool:
    if isinstance(sampler, type) and issubclass(sampler, Strategy):
        raise TypeError(f"sampler is the class {sampler.__name__}. Give an instance, such as {sampler.__name__}(32).")
    return callable(sampler) and not isinstance(sampler, Iterable)
