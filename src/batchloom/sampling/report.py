"""What a plan costs, and what it leaves out or repeats."""

from dataclasses import dataclass

import numpy as np

from batchloom.sampling.plan import Plan
from batchloom.sampling.planner import Planner


@dataclass(frozen=True)
class PlanReport:
    """One epoch over all ranks. A batch's cost is its padded size or, where keys are not lengths, its rows."""

    batches: int
    steps: int
    smallest_batch: int
    mean_batch: float
    largest_batch: int
    largest_cost: float
    padding: float | None  # the share of all positions that is padding; None without lengths
    idle: float  # the share of the ranks' time spent waiting for each step's costliest batch
    dropped: int  # rows that do not appear
    repeated: int  # appearances after a row's first
    truncated: int = 0  # positions that are cut off rows too long for a pack


def report(plan: Plan, planner: Planner) -> PlanReport:
    costs, world_size = planner.costs(plan), planner.job.world_size
    sizes, work = plan.sizes, float(costs.sum())
    slowest = np.maximum.reduceat(costs, np.arange(0, len(plan), world_size))
    distinct = int(np.count_nonzero(np.bincount(plan.order)))
    return PlanReport(
        batches=len(plan),
        steps=len(slowest),
        smallest_batch=int(sizes.min()),
        mean_batch=float(sizes.mean()),
        largest_batch=int(sizes.max()),
        largest_cost=costs.max().item(),
        padding=_padding(plan, planner),
        idle=1 - work / float(slowest.sum() * world_size) if work else 0.0,
        dropped=planner.rows - distinct,
        repeated=len(plan.order) - distinct,
        truncated=0 if planner.lost is None else int(planner.lost[plan.order].sum()),
    )


def _padding(plan: Plan, planner: Planner) -> float | None:
    if (lengths := planner.lengths) is None:
        return None
    positions = float(planner.strategy.positions(plan, lengths).sum())
    return 1 - float(planner.strategy.kept(lengths)[plan.order].sum()) / positions if positions else 0.0
