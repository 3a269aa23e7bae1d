"""Buckets for rows with several lengths: boxes in the space of those lengths, split where that saves most padding."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from batchloom._spans import offsets_of
from batchloom.sampling.edges import DEFAULT_BUCKETS, candidate_edges
from batchloom.sampling.keys import histogram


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
