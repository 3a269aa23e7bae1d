"""Epochs of rows drawn by weight, for any strategy."""

from typing import Any

import numpy as np

from batchloom._spans import in_blocks, offsets_of, round_up
from batchloom.sampling.buckets import shuffle_within, sort_by
from batchloom.sampling.keys import as_amounts, codes_of
from batchloom.sampling.plan import Plan
from batchloom.sampling.search import draw_rows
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
        self.weights = weights
        if not replacement:
            codes = codes_of(keys)
            self.by_key, self.key_offsets = sort_by(codes), offsets_of(np.bincount(codes))
            expected = weights[self.by_key] * (len(weights) / weights.sum())
            whole = np.floor(expected + 1e-9)  # or rounding would make 0.999... of equal weights
            self.sure, self.chances = whole.astype(self.by_key.dtype), (expected - whole).clip(0)
        same_keys = not replacement and self.chances.max() < 1e-9
        counts = [self._trial_count(number) for number in range(_TRIALS)]
        spare = max(counts) - min(counts) + (strategy.needs_keys and not same_keys)
        if strategy.drop_last:
            self.batches = min(counts)
        else:  # spare batches must not force rows to be alone
            self.batches = round_up(max(*counts, min(max(counts) + spare, len(keys) // 2)), job.world_size)

    def plan(self, rng: Rng | None, epoch: int = 0) -> Plan:
        assert rng is not None
        for _ in range(_ATTEMPTS):
            plan = self._batched(self._rows(rng, shuffled=True), rng)
            if len(plan) >= self.batches if self.strategy.drop_last else len(plan) <= self.batches:
                return plan
        rng = np.random.default_rng(epoch % _TRIALS)
        return self._batched(self._rows(rng, shuffled=False), rng)

    def _trial_count(self, number: int) -> int:
        rng = np.random.default_rng(number)
        grouping = self.strategy.prepare(self.keys[self._rows(rng, shuffled=False)], self.job)
        return len(grouping.plan(rng)) if grouping.batches is None else grouping.batches

    def _batched(self, rows: np.ndarray, rng: Rng) -> Plan:
        plan = self.strategy.prepare(self.keys[rows], self.job._replace(batches=self.batches)).plan(rng)
        return Plan(rows[plan.order], plan.bounds)

    def _rows(self, rng: Rng, shuffled: bool) -> np.ndarray:
        """Return the rows of one draw. Without replacement, each comes its expected number of times, rounded.

        The fractions are laid end to end, and a comb with teeth one apart picks those to round up. In the order of the
        keys, that keeps every range of keys within one row of its expected count. Rows of one key are `shuffled` for
        this, or some would always come together.
        """
        if self.replacement:
            return draw_rows(self.weights, rng)
        counts = self.sure.copy()
        if shuffled:
            places = shuffle_within(np.arange(len(counts), dtype=counts.dtype), self.key_offsets, rng)
            counts[places[self._comb(self.chances[places], rng)]] += 1
        else:
            counts[self._comb(self.chances, rng)] += 1
        return self.by_key.repeat(counts)

    def _comb(self, chances: np.ndarray, rng: Rng) -> np.ndarray:
        reach = chances.cumsum()
        teeth = rng.random() + np.arange(len(chances) - self.sure.sum())
        last, picked = reach.searchsorted(reach[-1]), np.empty(len(teeth), dtype=np.int64)
        for block in in_blocks(len(teeth)):  # each searches a stretch that fits the cache
            start, stop = reach.searchsorted(teeth[block][[0, -1]], "right")
            picked[block] = start + reach[start:stop].searchsorted(teeth[block], "right")
        return picked.clip(max=last)
