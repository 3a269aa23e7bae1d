"""Where buckets end, so that they leave the least padding: at edges for one length a row, and in boxes for several."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from batchloom._spans import offsets_of
from batchloom.sampling.keys import histogram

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


class _Split(NamedTuple):
    saving: float
    parts: tuple[np.ndarray, ...]


def choose_boxes(
    costs: np.ndarray,
    num_buckets: int | None,
    caps: Callable[[np.ndarray], np.ndarray],
    shortfall_cost: float,
    even_sizes: bool,
) -> np.ndarray:
    """Return each row's bucket, numbered from the cheapest. `costs` has a line a row, and a column a field.

    Each row of a bucket costs the sum of its columns' maxima. The other arguments are as for `choose_edges`.
    """
    corners, counts, cell_of_row = _cells(costs)

    def charge(rows: np.ndarray, widths: np.ndarray) -> np.ndarray:
        lacking = np.maximum(2.0 * caps(widths) - rows, 0) if num_buckets is None else 0
        return (rows + shortfall_cost * lacking) * widths

    def best_split(cells: np.ndarray) -> _Split:
        best = _Split(0.0, ())
        for axis in range(corners.shape[1]):
            cells = cells[np.argsort(corners[cells, axis], kind="stable")]
            box, rows = corners[cells], counts[cells].cumsum()
            below, above = np.maximum.accumulate(box).sum(1), np.maximum.accumulate(box[::-1])[::-1].sum(1)
            left, right = rows[:-1], rows[-1] - rows[:-1]
            savings = charge(rows[-1:], below[-1:]) - charge(left, below[:-1]) - charge(right, above[1:])
            allowed = np.diff(box[:, axis]) > 0
            if even_sizes and caps(below[-1:])[0] > 1:
                allowed &= (left > 1) & (right > 1)
            if allowed.any() and (savings := np.where(allowed, savings, 0)).max() > best.saving:
                best = _Split(savings.max(), tuple(np.split(cells, [savings.argmax() + 1])))
        return best

    boxes = [np.arange(len(counts))]
    splits = [best_split(boxes[0])]
    while len(boxes) < (num_buckets or DEFAULT_BUCKETS * corners.shape[1]):
        at = max(range(len(boxes)), key=lambda box: splits[box].saving)
        if not (parts := splits[at].parts):
            break
        boxes[at : at + 1], splits[at : at + 1] = parts, map(best_split, parts)
    bucket_of_cell = np.empty(len(counts), dtype=np.min_scalar_type(len(boxes)))
    for bucket, cells in enumerate(sorted(boxes, key=lambda cells: corners[cells].max(0).sum())):
        bucket_of_cell[cells] = bucket
    return bucket_of_cell[cell_of_row]


def _cells(costs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Lay a grid over the rows. Return each filled cell's upper corner and row count, and each row's cell."""
    corners, cell_of_row = np.empty((1, 0)), np.zeros(len(costs), dtype=np.int64)
    for column in costs.T:
        widths, counts, places = histogram(column)
        edges = candidate_edges(widths, offsets_of(counts))
        line_of_row = edges.searchsorted(np.arange(len(widths)))[places]
        cells, counts, cell_of_row = histogram(cell_of_row.astype(np.int64) * len(edges) + line_of_row)
        corners = np.column_stack([corners[cells // len(edges)], widths[edges][cells % len(edges)]])
    return corners, counts, cell_of_row
