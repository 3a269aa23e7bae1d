"""Loss weights that make unequal batches count as one merged batch."""

from typing import Any

import numpy as np

from batchloom.loaders.base import Loader
from batchloom.sampling.keys import as_amounts


class LossWeights:
    def __init__(self, loader: Loader, by: Any) -> None:
        self.loader, self._by = loader, by
        self._amounts: np.ndarray | None = None
        if not isinstance(by, str):
            self._amounts = as_amounts(by, len(loader.dataset), "by")
        elif by == "tokens":
            self._amounts = as_amounts(loader._pairing.truncated(loader._found_keys), len(loader.dataset), "The keys")
        elif by != "rows":
            raise ValueError(f'by is {by!r}. Give "rows", "tokens", or one count for each training row.')

    def serves(self, loader: Loader, by: Any) -> bool:
        both_named = isinstance(by, str) and isinstance(self._by, str)
        return loader is self.loader and (by == self._by if both_named else by is self._by)

    def weight(self, epoch: int, step: int, steps: int, accumulation: int) -> float:
        """Return the batch's share of its optimizer step, times what DDP and accumulation will divide by."""
        if step >= steps:
            raise ValueError(f"batch_idx is {step}, but a training epoch has {steps} batches.")
        sampler = self.loader.sampler
        plan, ranks, first = sampler.plan(epoch), sampler.world_size, step - step % accumulation

        def amount(start: int, stop: int) -> float:
            rows = plan.order[plan.bounds[start] : plan.bounds[stop]]
            return len(rows) if self._amounts is None else float(self._amounts[rows].sum())

        batch = step * ranks + sampler.rank
        window = amount(first * ranks, min(first + accumulation, steps) * ranks)
        return amount(batch, batch + 1) * ranks * accumulation / window if window else 0.0
