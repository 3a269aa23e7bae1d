"""A plan: one epoch's batches, as a row order and batch boundaries."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from batchloom._spans import offsets_of, positions


@dataclass(frozen=True, eq=False)
class Plan:
    """Batch `i` holds the rows `order[bounds[i]:bounds[i + 1]]`. Iterating gives each batch as a list."""

    order: np.ndarray
    bounds: np.ndarray

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __iter__(self) -> Iterator[list[int]]:
        order = self.order.data
        return (order[start:stop].tolist() for start, stop in pairwise(self.bounds.data))

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.bounds)

    def maxima(self, amounts: np.ndarray) -> np.ndarray:
        return np.maximum.reduceat(amounts[self.order], self.bounds[:-1])

    def select(self, batches: np.ndarray) -> "Plan":
        """Return the plan of just these batches, in this order."""
        starts, sizes = self.bounds[batches], self.sizes[batches]
        if 0 < 32 * len(batches) <= len(self.order) * len(batches) / len(self):  # large batches copy faster whole
            spans = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
            return Plan(np.concatenate([self.order[start:stop] for start, stop in spans]), offsets_of(sizes))
        return Plan(self.order[positions(starts, sizes)], offsets_of(sizes))

    def skip(self, batches: int) -> "Plan":
        start = self.bounds[batches]
        return Plan(self.order[start:], self.bounds[batches:] - start) if batches else self
