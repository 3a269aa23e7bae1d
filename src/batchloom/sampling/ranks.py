"""Making a plan fit several ranks. In the result, batch `i` belongs to rank `i % world_size`."""

import heapq

import numpy as np

from batchloom._spans import offsets_of
from batchloom.sampling.plan import Plan


def split_largest(plan: Plan, batches: int) -> Plan:
    """Halve the largest batches until there are so many, or until all have one row."""
    missing = min(batches, len(plan.order)) - len(plan)
    if missing <= 0:
        return plan
    sizes = plan.sizes
    largest = np.argsort(sizes, kind="stable")[-missing:]
    heap = sorted(zip((-sizes[largest]).tolist(), (-plan.bounds[largest]).tolist(), strict=True))
    cuts = []
    for _ in range(missing):
        size, start = (-number for number in heapq.heappop(heap))
        half = (size + 1) // 2
        cuts.append(start + half)
        heapq.heappush(heap, (-half, -start))
        heapq.heappush(heap, (half - size, -start - half))
    return Plan(plan.order, np.sort(np.append(plan.bounds, cuts)))


def repeat_rows(plan: Plan, batches: int) -> Plan:
    """Add the first rows again, one to a batch, until there are so many batches."""
    missing = batches - len(plan)
    if missing <= 0:
        return plan
    order = np.append(plan.order, np.resize(plan.order, missing))
    return Plan(order, offsets_of(np.append(plan.sizes, np.ones(missing, dtype=np.int64))))


def deal(
    plan: Plan, costs: np.ndarray, world_size: int, rng: np.random.Generator | None, costliest_first: bool
) -> Plan:
    """Put batches of like cost into the same step, so that no rank waits for another."""
    by_cost = np.argsort(-costs, kind="stable")
    whole = len(plan) - len(plan) % world_size
    steps = by_cost[:whole].reshape(-1, world_size)
    # Steps keep the places that the plan gave their batches, unless they are shuffled.
    order = np.argsort(steps[:, 0]) if rng is None else rng.permutation(len(steps))
    if costliest_first:
        order = np.append(0, order[order != 0])
    steps = steps[order] if rng is None else rng.permuted(steps[order], axis=1)
    return plan.select(np.append(steps, by_cost[whole:]))
