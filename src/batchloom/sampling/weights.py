"""Epochs of rows drawn by weight, for any strategy."""

from typing import Any

import numpy as np

from batchloom._spans import offsets_of
from batchloom.sampling.buckets import shuffle_within, sort_by
from batchloom.sampling.keys import as_amounts, codes_of
from batchloom.sampling.plan import Plan
from batchloom.sampling.strategy import Grouping, Job, Rng, Strategy

_TRIALS = 4
_ATTEMPTS = 16


def checked_weights(weights: Any, rows: int) -> np.ndarray:
    if isinstance(weights, str):
        raise ValueError(
            f'weights is {weights!r}. Give one number per row, such as balanced_weights(labels). "balanced" works '
            "only on a SourceDataModule, which knows the target."
        )
    checked = as_amounts(weights, rows, "weights")
    if not checked.any():
        raise ValueError("All weights are 0, so no row can be drawn. Give at least one row a positive weight.")
    return checked / checked.max()  # a sum of huge weights would overflow


class Resampled(Grouping):
    """Each epoch draws as many rows as the data has, and the strategy batches those.

    Draws differ a little in how many batches they need. A few trials fix a count with room to spare, which the planner
    reaches by halving the largest batches. The rare draw that needs more is made again.
    """

    batches: int

    def __init__(self, strategy: Strategy, keys: np.ndarray, job: Job, weights: np.ndarray, replacement: bool) -> None:
        self.strategy, self.keys, self.job, self.replacement = strategy, keys, job, replacement
        self.expected = weights * (len(weights) / weights.sum())
        whole = np.floor(self.expected + 1e-9)  # or rounding would make 0.999... of equal weights
        self.sure, self.chances = whole.astype(np.int64), (self.expected - whole).clip(0)
        codes = codes_of(keys)
        self.by_key, self.key_offsets = sort_by(codes), offsets_of(np.bincount(codes))
        counts = [len(self._trial(number)) for number in range(_TRIALS)]
        same_keys = not replacement and self.chances.max() < 1e-9
        spare = max(counts) - min(counts) + (strategy.needs_keys and not same_keys)
        self.batches = min(counts) if strategy.drop_last else min(max(counts) + spare, len(keys))

    def plan(self, rng: Rng | None, epoch: int = 0) -> Plan:
        assert rng is not None
        for _ in range(_ATTEMPTS):
            plan = self._drawn(rng)
            if len(plan) >= self.batches if self.strategy.drop_last else len(plan) <= self.batches:
                return plan
        return self._trial(epoch % _TRIALS)

    def _trial(self, number: int) -> Plan:
        return self._drawn(np.random.default_rng(number))

    def _drawn(self, rng: Rng) -> Plan:
        count = len(self.keys)
        rows = rng.choice(count, count, p=self.expected / count) if self.replacement else self._rounded(rng)
        plan = self.strategy.prepare(self.keys[rows], self.job).plan(rng)
        return Plan(rows[plan.order], plan.bounds)

    def _rounded(self, rng: Rng) -> np.ndarray:
        """Return each row its expected number of times, rounded up by the chance of its fraction.

        The fractions are laid end to end, and a comb with teeth one apart picks among them. In the order of the keys,
        that also keeps every range of keys within one row of its expected count.
        """
        order = shuffle_within(self.by_key, self.key_offsets, rng)
        reach = self.chances[order].cumsum()
        teeth = rng.random() + np.arange(len(order) - self.sure.sum())
        counts = self.sure.copy()
        counts[order[reach.searchsorted(teeth, "right").clip(max=reach.argmax())]] += 1
        return np.arange(len(order)).repeat(counts)
