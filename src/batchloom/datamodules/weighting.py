"""Loss weights that make unequal batches count as one merged batch, or every row count the same."""

import warnings
from typing import Any

import numpy as np

from batchloom.loaders.base import Loader
from batchloom.sampling.cursor import Place
from batchloom.sampling.keys import as_amounts
from batchloom.sampling.plan import Plan


class LossWeights:
    def __init__(self, loader: Loader, by: Any) -> None:
        self.loader, self._by = loader, by
        self._amounts: np.ndarray | None = None
        self._mean_step: dict[tuple[int, int, int], float] = {}
        if not isinstance(by, str):
            if loader.splits_rows:
                raise ValueError(
                    'by has a count for each row, but overflow="split" has made several rows of some. '
                    'Give by="labels" or by="tokens", which count each piece.'
                )
            self._amounts = as_amounts(by, len(loader.dataset), "by")
        elif by == "tokens":
            self._amounts = as_amounts(loader.tokens(), len(loader.served), "The keys")
        elif by == "labels":
            self._amounts = loader.count_labels()
        elif by != "rows":
            raise ValueError(f'by is {by!r}. Give "rows", "tokens", "labels", or one count for each training row.')

    def serves(self, loader: Loader, by: Any) -> bool:
        both_named = isinstance(by, str) and isinstance(self._by, str)
        return loader is self.loader and (by == self._by if both_named else by is self._by)

    def weight(self, place: Place, steps: int, accumulation: int, across: str) -> float:
        """Return the share of the batch at `place`, times what DDP and accumulation will divide by.

        An epoch has `steps` batches on each rank.
        """
        sampler, (epoch, step, legs) = self.loader.sampler, place
        if across not in ("step", "epoch"):
            raise ValueError(f'across is {across!r}. Give "step" or "epoch".')
        # Before the plan of `legs`, which the planner then keeps.
        total = self._of_mean_step(epoch, steps, accumulation) if across == "epoch" else None
        ranks, skipped = sampler.world_size, sampler.first_step(epoch, legs)
        if not skipped <= step < steps:
            raise ValueError(f"batch_idx is {step}, but this epoch's batches are numbered {skipped} to {steps - 1}.")
        plan = sampler.planner.plan(epoch, legs)
        if total is None:
            first = step - step % accumulation
            start, stop = max(first, skipped) - skipped, min(first + accumulation, steps) - skipped
            total = self._amount(plan, start * ranks, stop * ranks)
        batch = (step - skipped) * ranks + sampler.rank
        amount = self._amount(plan, batch, batch + 1)
        if not amount and isinstance(self._by, str) and self._by == "labels":
            warnings.warn(
                "A training batch has no label to predict, so its mean loss is NaN, even at a weight of 0. Use larger "
                "batches, or drop the rows that keep no label. A cut or split row may be left with only its prompt.",
                stacklevel=3,
            )
        return amount * ranks * accumulation / total if total else 0.0

    def _of_mean_step(self, epoch: int, steps: int, accumulation: int) -> float:
        sampler, asked = self.loader.sampler, (epoch, steps, accumulation)
        if asked not in self._mean_step:
            total = self._amount(sampler.planner.plan(epoch), 0, steps * sampler.world_size)
            self._mean_step = {asked: total / -(-steps // accumulation)}
        return self._mean_step[asked]

    def _amount(self, plan: Plan, start: int, stop: int) -> float:
        rows = plan.order[plan.bounds[start] : plan.bounds[stop]]
        return len(rows) if self._amounts is None else float(self._amounts[rows].sum())
