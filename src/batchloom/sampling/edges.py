"""Bucket edges that leave the least padding, by dynamic programming on the histogram of lengths."""

from collections.abc import Callable

import numpy as np

from batchloom._spans import offsets_of

DEFAULT_BUCKETS = 30
# The search takes time in the square of this, and more candidates than this gain next to nothing.
_CANDIDATES = 256


def choose_edges(
    widths: np.ndarray,
    counts: np.ndarray,
    num_buckets: int | None,
    caps: Callable[[np.ndarray], np.ndarray],
    shortfall_cost: float,
) -> np.ndarray:
    """Return, for each bucket, the place of its widest rows among the distinct, rising `widths`.

    With `num_buckets=None`, a bucket pays for each row that it lacks to fill two batches as for `shortfall_cost` rows.
    """
    if num_buckets is not None and num_buckets >= len(widths):
        return np.arange(len(widths))
    before = offsets_of(counts)
    if num_buckets is not None and num_buckets > _CANDIDATES // 2:
        return _spread(widths, before, num_buckets)
    edges = candidate_edges(widths, before)
    # Cell [j, i] is the bucket that ends at edge j and begins after edge i - 1.
    rows = before[edges + 1, None] - np.append(0, before[edges[:-1] + 1])
    charged = rows.astype(np.float64)
    if num_buckets is None:
        charged += shortfall_cost * np.maximum(2.0 * caps(widths[edges])[:, None] - rows, 0)
    costs = np.where(rows > 0, charged * np.maximum(widths[edges], widths[-1] * 1e-6 + 1e-9)[:, None], np.inf)

    best, choices = np.append(0, np.full(len(edges), np.inf)), []
    for _ in range(min(num_buckets or DEFAULT_BUCKETS, len(edges))):
        totals = costs + best[:-1]
        choices.append(totals.argmin(1))
        best[1:] = totals[np.arange(len(edges)), choices[-1]]
    chosen, end = [], len(edges)
    while end:
        chosen.append(edges[end - 1])
        end = choices.pop()[end - 1]
    return np.array(chosen[::-1])


def candidate_edges(widths: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Return the places among the distinct `widths` that are worth trying. `before` counts the rows below each."""
    return np.arange(len(widths)) if len(widths) <= _CANDIDATES else _spread(widths, before, _CANDIDATES)


def _spread(widths: np.ndarray, before: np.ndarray, count: int) -> np.ndarray:
    """Pick at most `count` edges, closer together where rows are dense, without leaving the long tail bare."""
    # Padding is least when edges are as dense as the square root of the rows' density.
    reach = np.sqrt(np.diff(before) * np.diff(widths, prepend=widths[0]).astype(np.float64)).cumsum()
    inner = reach.searchsorted(np.linspace(0, reach[-1], count + 1)[1:-1], "right") - 1
    return np.unique(np.append(inner, len(widths) - 1))
