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
    reaches by halving the largest batches. The rare draw that needs more is made again, and at last a trial stands in.
    Where batches are to stay `whole`, there is no room to spare.
    """

    batches: int

    def __init__(
        self, strategy: Strategy, keys: np.ndarray, job: Job, weights: np.ndarray, replacement: bool, whole: bool
    ) -> None:
        self.strategy, self.keys, self.job, self.weights = strategy, keys, job, weights
        self.comb = None if replacement else _Comb(keys, weights)
        counts = [self._trial_count(np.random.default_rng(number)) for number in range(_TRIALS)]
        same_keys = self.comb is not None and not self.comb.picks
        spare = 0 if whole else max(counts) - min(counts) + (strategy.needs_keys and not same_keys)
        if strategy.drop_last:
            self.batches = min(counts)
        else:  # spare batches must not force rows to be alone
            self.batches = round_up(max(*counts, min(max(counts) + spare, len(keys) // 2)), job.world_size)

    def plan(self, rng: Rng | None, epoch: int = 0) -> Plan:
        assert rng is not None
        for _ in range(_ATTEMPTS):
            plan = self._drawn(rng, trial=False)
            if len(plan) >= self.batches if self.strategy.drop_last else len(plan) <= self.batches:
                return plan
        return self._drawn(np.random.default_rng(epoch % _TRIALS), trial=True)

    def caveats(self) -> list[str]:
        return [f"In a draw by these weights: {caveat}" for caveat in self._caveats]

    def _trial_count(self, rng: Rng) -> int:
        keys = self.keys[draw_rows(self.weights, rng)] if self.comb is None else self.comb.trial_keys(rng)
        grouping = self.strategy.prepare(keys, self.job)
        self._caveats = grouping.caveats()
        return len(grouping.plan(rng)) if grouping.batches is None else grouping.batches

    def _drawn(self, rng: Rng, trial: bool) -> Plan:
        rows = draw_rows(self.weights, rng) if self.comb is None else self.comb.rows(rng, trial)
        plan = self.strategy.prepare(self.keys[rows], self.job._replace(batches=self.batches)).plan(rng)
        return Plan(rows.take(plan.order), plan.bounds)


class _Comb:
    """Gives each row its expected number of times, rounded up by the chance of its fraction.

    The fractions are laid end to end, and a comb with teeth one apart picks among them. In the order of the keys, that
    also keeps every range of keys within one row of its expected count.
    """

    def __init__(self, keys: np.ndarray, weights: np.ndarray) -> None:
        codes = codes_of(keys)
        self._by_key, self._offsets = sort_by(codes), offsets_of(np.bincount(codes))
        self._distinct, expected = keys[self._by_key[self._offsets[:-1]]], weights.take(self._by_key)
        expected *= len(weights) / weights.sum()
        self._sure = (expected + 1e-9).astype(self._by_key.dtype)  # or rounding would make 0.999... of equal weights
        expected -= self._sure
        self._chances = np.maximum(expected, 0, out=expected)
        self._key_reach = self._chances.cumsum()[self._offsets[1:] - 1]
        self.picks = len(keys) - int(self._sure.sum())

    def rows(self, rng: Rng, trial: bool) -> np.ndarray:
        """Return one draw. Unless it is a trial, each key's rows are shuffled, or some would always come together."""
        places = np.arange(len(self._sure), dtype=self._by_key.dtype)
        places = places if trial else shuffle_within(places, self._offsets, rng)
        reach, teeth, counts = self._chances.take(places).cumsum(), self._teeth(rng), self._sure.copy()
        last = reach.searchsorted(reach[-1])
        for block in in_blocks(len(teeth)):  # each searches a stretch that fits the cache
            start, stop = reach.searchsorted(teeth[block][[0, -1]], "right")
            counts[places[np.minimum(start + reach[start:stop].searchsorted(teeth[block], "right"), last)]] += 1
        return self._by_key.repeat(counts)

    def trial_keys(self, rng: Rng) -> np.ndarray:
        """Return the keys of a trial's rows, which is quicker than finding the rows."""
        reach = self._key_reach
        picked = np.where(reach < reach[-1], self._teeth(rng).searchsorted(reach), self.picks)
        sure = np.add.reduceat(self._sure, self._offsets[:-1])
        return self._distinct.repeat(sure + np.diff(picked, prepend=0), axis=0)

    def _teeth(self, rng: Rng) -> np.ndarray:
        return rng.random() + np.arange(self.picks)
