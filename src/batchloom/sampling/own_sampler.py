"""A user's own batch sampler, adapted to a strategy."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from batchloom.sampling.plan import Plan, checked_plan
from batchloom.sampling.randomness import Seeded, Stream, derive_seed
from batchloom.sampling.strategy import Grouping, Job, Rng, Strategy

Batches = Iterable[Iterable[int]]  # a batch sampler


def as_strategy(sampler: Strategy | Batches, weighted: bool = False) -> Strategy:
    if isinstance(sampler, Strategy):
        return sampler
    if isinstance(sampler, Iterator):
        raise TypeError(f"sampler is a {type(sampler).__name__}, which lasts one epoch only. Give a re-iterable one.")
    if isinstance(sampler, str | type) or not isinstance(sampler, Iterable):
        raise TypeError(f"sampler is {sampler!r:.60}. Give a strategy such as StandardBatches(32), or a batch sampler.")
    for part in _parts(sampler):
        if any(getattr(part, name, None) not in (None, 1) for name in ("num_replicas", "world_size")):
            raise ValueError(
                f"This {type(part).__name__} yields one rank's share, which would be shared out again. "
                "Give a batch sampler that yields the whole epoch."
            )
    if weighted:
        raise ValueError("weights cannot apply to a batch sampler of your own. Use a strategy, or weigh in it.")
    return _OwnSampler(sampler)


class _OwnSampler(Strategy):
    needs_keys = False
    keeps_order = True
    sizes = ()

    def __init__(self, sampler: Batches) -> None:
        self._sampler = sampler

    def __repr__(self) -> str:
        return type(self._sampler).__name__

    def recorded_as(self) -> type:
        return type(self._sampler)

    def prepare(self, keys: np.ndarray, job: Job) -> Grouping:
        return _Passes(self._sampler, len(keys), job.seed)

    def replan(self, rest: Plan, keys: np.ndarray, job: Job, rng: Rng | None) -> Plan:
        return rest  # only the sampler knows which rows may share a batch


class _Passes(Grouping):
    """Reads the sampler once an epoch, so that its batches are the same on every rank and after a restart."""

    follows_epoch = True

    def __init__(self, sampler: Batches, rows: int, seed: int) -> None:
        self.sampler, self.rows, self.seed = sampler, rows, seed
        self._recent: dict[int, Plan] = {}

    def plan(self, rng: Rng | None, epoch: int = 0) -> Plan:
        if epoch not in self._recent:  # two are kept: between passes, the last epoch and the next are both asked for
            self._recent = dict([*self._recent.items(), (epoch, self._read_seeded(epoch))][-2:])
        plan = self._recent[epoch]
        return plan if rng is None else plan.select(rng.permutation(len(plan)))

    def _read_seeded(self, epoch: int) -> Plan:
        seed = derive_seed(Stream.OWN_SAMPLER, self.seed, epoch)
        # A sampler's generator would otherwise depend on how many passes this process has made.
        generators = [getattr(part, "generator", None) for part in _parts(self.sampler)]
        states = {each: each.get_state() for each in generators if isinstance(each, torch.Generator)}
        try:
            for generator in states:
                generator.manual_seed(derive_seed(Stream.OWN_SAMPLER, seed, generator.initial_seed()))
            return Seeded()(seed, self._read, epoch)
        finally:
            for generator, state in states.items():
                generator.set_state(state)

    def _read(self, epoch: int) -> Plan:
        for part in _parts(self.sampler):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        return checked_plan(self.sampler, self.rows, "The batch sampler")


def _parts(sampler: Any) -> list[Any]:
    inner = getattr(sampler, "sampler", None)
    return [sampler] if inner is None or inner is sampler else [sampler, inner]
