"""Drawing rows by weight in linear time. A binary search of many rows would miss the cache at each of its steps."""

import numpy as np

from batchloom._spans import in_blocks, index_type

_STEPS = 6  # points that need more get a binary search after all


class Search:
    """Finds points among rising numbers of at least 0, with the result of `searchsorted(points, "right")`.

    Their range is cut into as many cells as there are numbers. A search starts at the first number in its point's cell.

    >>> Search(np.array([0.5, 1.0, 4.0])).count_up_to(np.array([0.0, 1.0, 9.0])).tolist()
    [0, 2, 3]
    """

    def __init__(self, rising: np.ndarray) -> None:
        self._rising, self._scale = rising, len(rising) / rising[-1]
        self._before = np.zeros(len(rising) + 2, dtype=index_type(len(rising) + _STEPS))
        for block in in_blocks(len(rising)):
            cells = self._cells(rising[block])
            self._before[cells[0] + 1 : cells[-1] + 2] += np.bincount(cells - cells[0])
        self._before.cumsum(out=self._before)

    def _cells(self, points: np.ndarray) -> np.ndarray:
        return np.minimum(points * self._scale, len(self._rising)).astype(np.int64)

    def count_up_to(self, points: np.ndarray) -> np.ndarray:
        counts = self._before.take(self._cells(points)).astype(np.int64)
        unsettled = np.flatnonzero(self._rising.take(counts, mode="clip") <= points)
        for _ in range(_STEPS):
            counts[unsettled] += 1
            unsettled = unsettled[self._rising.take(counts[unsettled], mode="clip") <= points[unsettled]]
        counts[unsettled] = self._rising.searchsorted(points[unsettled], "right")
        return counts


def draw_rows(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw as many rows as there are, with replacement. They are those that `rng.choice` would give."""
    reach = (weights / weights.sum()).cumsum()
    search, rows = Search(reach / reach[-1]), np.empty(len(weights), dtype=index_type(len(weights)))
    for block in in_blocks(len(rows)):
        rows[block] = search.count_up_to(rng.random(block.stop - block.start))
    return rows
