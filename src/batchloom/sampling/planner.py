"""The planner: a pure function from an epoch to its plan over all ranks, and the report of what that costs."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from batchloom._checks import OptionError
from batchloom._options import describe
from batchloom._spans import round_up
from batchloom.sampling.keys import digest
from batchloom.sampling.plan import Plan, deal, repeat_rows, split_largest
from batchloom.sampling.randomness import Stream, derive
from batchloom.sampling.strategy import Grouping, Job, Rng, Strategy
from batchloom.sampling.weights import Resampled

_ROWS_DRAWN = (0.7, 1.4)  # an epoch's draws, as a multiple of the rows, that pass without a warning


class Leg(NamedTuple):
    """A part of an epoch that ran with other ranks or sizes, before the rows left were planned anew."""

    world_size: int
    sizes: dict[str, Any]
    steps: int
    # Set for a part that an earlier release planned by rules that were since corrected.
    cuts_freely: bool = False
    same_key: int | None = None  # of all rows: the default was the first sequence's length, even if that never varied


Legs = tuple[Leg, ...]


@dataclass(frozen=True, eq=False)
class Planner:
    """Its arguments are checked already, and nobody else holds its arrays or its strategy."""

    strategy: Strategy
    rows: int
    keys: np.ndarray | None
    weights: np.ndarray | None
    replacement: bool
    shuffle: bool
    job: Job
    cuts_freely: bool = False  # see `Leg`
    _last: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.keys is None and (self.strategy.group_size or 1) > 1:  # only the planner of windows lacks such keys
            raise OptionError(
                f"Shards are planned a window at a time, so {describe(self.strategy)} could not keep its groups: a "
                "class's rows lie in many windows, and batches are cut to even the ranks. Give it rows=1, or give the "
                "data as columns, such as a table or a store from save_columns.",
                "rows",
            )

    @cached_property
    def lengths(self) -> np.ndarray | None:
        """The keys, if they can be taken for lengths."""
        keys = None if self.strategy.group_size else self.keys
        return None if keys is None or keys.dtype == object or keys.min() < 0 else keys

    @cached_property
    def lost(self) -> np.ndarray | None:
        """How many positions the strategy cuts off each row, if it cuts any."""
        if self.lengths is None or (kept := self.strategy.kept(self.lengths)) is self.lengths:
            return None
        return self.lengths - kept

    @cached_property
    def digests(self) -> dict[str, str | None]:
        arrays = {"keys": self.keys, "weights": self.weights}
        return {name: None if array is None else digest(array) for name, array in arrays.items()}

    @cached_property
    def grouping(self) -> Grouping:
        grouping = self.strategy.prepare(self._keys, self.job)
        if self.weights is None or (self.replacement and grouping.draws):
            return grouping
        return Resampled(self.strategy, self._keys, self.job, self.weights, self.replacement, self._keeps_whole)

    @property
    def varies(self) -> bool:
        """Whether epochs may differ in their batch count."""
        return self.grouping.batches is None

    @cached_property
    def first_count(self) -> int:
        uncut, parts = self.grouping.batches, self.grouping.groups or self.rows
        return len(self.plan(0)) if uncut is None else self.at_least_one_step(self.even_count(uncut, parts), uncut)

    def count(self, epoch: int) -> int:
        """Return the number of an ordinary epoch's batches over all ranks."""
        return len(self.plan(epoch)) if self.varies and epoch else self.first_count

    def plan(self, epoch: int, legs: Legs = ()) -> Plan:
        """Return an epoch's batches or, after `legs`, the rest. Batch `i` belongs to rank `i % world_size`."""
        if not (self._random or self.grouping.follows_epoch):
            epoch = 0
        if (last := self._last.get("plan")) is None or last[0] != (epoch, legs):
            del last
            self._last.clear()  # frees the last plan before the next is made
            last = self._last["plan"] = (epoch, legs), self.rest(epoch, legs) if legs else self.whole(epoch)
        return last[1]

    def costs(self, plan: Plan) -> np.ndarray:
        if (lengths := self.lengths) is None:
            return plan.sizes
        folded = self.strategy.folded(plan, lengths)
        return (
            self.strategy.costs(plan, lengths) if folded is None else self.strategy.folded_costs(plan, lengths, folded)
        )

    def totals(self, plan: Plan) -> np.ndarray:
        """Return a plan's distinct rows, its positions, those of them that are real, and those that are cut off."""
        distinct, lengths = np.count_nonzero(np.bincount(plan.order)), self.lengths
        if lengths is None:
            return np.array([distinct, np.nan, np.nan, 0])
        lost = 0 if self.lost is None else self.lost[plan.order].sum()
        real = self.strategy.kept(lengths)[plan.order].sum()
        folded = self.strategy.folded(plan, lengths)
        positions = self.strategy.positions(plan, lengths) if folded is None else folded
        return np.array([distinct, positions.sum(), real, lost], np.float64)

    def resized(self, leg: Leg) -> "Planner":
        """Return the planner that an earlier leg had."""
        sizes = {name: leg.sizes[name] for name in self.strategy.sizes if name in leg.sizes}
        return replace(
            self,
            strategy=self.strategy.replace(**sizes),
            keys=self.keys if leg.same_key is None else np.full(self.rows, leg.same_key),
            job=self.job._replace(world_size=leg.world_size),
            cuts_freely=leg.cuts_freely,
        )

    def mean_batch(self) -> tuple[float, float]:
        """Return the rows and real tokens of the first epoch's mean batch."""
        plan = self.plan(0)
        tokens = 0.0 if self.lengths is None else float(self.lengths[plan.order].sum())
        return len(plan.order) / len(plan), tokens / len(plan)

    def caveat_of_evening(self, epoch: int, legs: Legs = ()) -> str | None:
        """Describe what it took to bring batches that a user's code planned to this plan's count."""
        if not self._keeps_whole or not len(self.plan(epoch, legs)):
            return None
        planned, count, rows = self._last["evened"]
        if count <= planned:
            return None
        if count > rows:
            return self.caveat_of_repeats(count, rows)
        fix = "Plan a multiple of the ranks"
        if self.weights is not None:
            fix = "Plan as many batches for any keys" + ", and a multiple of the ranks" * (self.job.world_size > 1)
        elif planned >= self.job.world_size:
            fix += " or, in training, give it drop_last=True, which leaves whole batches out"
        return (
            f"{describe(self.strategy)} planned {planned} batches, but equal steps on {self.job.world_size} ranks and "
            f"in every epoch take {count}, so {count - planned} of them are cut in two. {fix}."
        )

    def caveats(self) -> list[str]:
        """Describe how every epoch differs from giving each row once, and whole."""
        zero = 0 if self.weights is None else np.count_nonzero(self.weights == 0)
        unweighted = [f"{zero} of {self.rows} rows have a weight of 0, and can never be drawn."] if zero else []
        return unweighted + self.caveats_of_strategy()

    def caveats_of_strategy(self) -> list[str]:
        """Return those caveats that another strategy might not have."""
        of_rows = self._caveats_of_rows() if self.weights is None else self._caveats_of_draws()
        return of_rows + self._caveats_of_cuts() + self.grouping.caveats()

    def _caveats_of_cuts(self) -> list[str]:
        if self.lost is None or self.lengths is None:
            return []
        lost, total = int(self.lost.sum()), int(self.lengths.sum())
        return [
            f"{np.count_nonzero(self.lost):,} of {self.rows:,} rows are cut to fit a pack, which loses {lost:,} of "
            f'{total:,} positions ({lost / total:.1%}). With overflow="split", none is lost, in a loader or DataModule.'
        ]

    def _caveats_of_rows(self) -> list[str]:
        if self.first_count > (parts := self.grouping.groups or self.rows) and not self.varies:
            return [self.caveat_of_repeats(self.first_count, parts)]
        if not self.strategy.drop_last:
            return []
        never = self.grouping.unreachable() if self.shuffle else self.rows - len(self.plan(0).order)
        small = "classes hold less than one group" if self.strategy.group_size else "buckets hold less than one batch"
        cause = f"their {small}" if self.shuffle else "there is no shuffle"
        return [f"{never} of {self.rows} rows can never be drawn: drop_last is on, and {cause}."] if never > 0 else []

    def caveat_of_repeats(self, count: int, rows: int) -> str:
        part = "group" if (self.strategy.group_size or 1) > 1 else "row"
        return (
            f"{count - rows} {part}(s) are repeated in each epoch, because {rows} {part}s in batches of one "
            f"cannot give {self.job.world_size} ranks equal steps."
        )

    def _caveats_of_draws(self) -> list[str]:
        drawn = len(self.plan(0).order)
        if not self.grouping.draws or _ROWS_DRAWN[0] <= drawn / self.rows <= _ROWS_DRAWN[1]:
            return []
        return [
            f"With these weights an epoch draws {drawn} rows, but the data has {self.rows}: each batch is drawn "
            "full, and their count is kept. For an epoch of about as many rows as the data, set replacement=False."
        ]

    @property
    def _keys(self) -> np.ndarray:
        return np.broadcast_to(0, self.rows) if self.keys is None else self.keys

    @property
    def _keeps_whole(self) -> bool:
        return self.strategy.runs_user_code and not self.cuts_freely

    @property
    def _random(self) -> bool:
        return self.shuffle or self.weights is not None

    def rng(self, *place: int) -> Rng | None:
        return (
            np.random.Generator(np.random.SFC64(derive(Stream.PLAN, self.job.seed, *place))) if self._random else None
        )

    def even_count(self, batches: int, rows: int) -> int:
        """Return how many batches the ranks take where the strategy makes so many, of so many rows or groups."""
        drops_to_even = self.strategy.drops_to_even and self._keeps_whole and batches >= self.job.world_size
        if self.strategy.drop_last or drops_to_even:
            return batches - batches % self.job.world_size
        even = round_up(batches, self.job.world_size)
        return even if self.job.training or self.weights is not None else min(even, rows)

    def at_least_one_step(self, count: int, uncut: int) -> int:
        if count < self.job.world_size:
            raise ValueError(
                f"The plan is empty: {describe(self.strategy)} makes {uncut} batches of {self.rows} rows for "
                f"{self.job.world_size} rank(s). {self.strategy.fix_of_empty_plan}."
            )
        return count

    def whole(self, epoch: int) -> Plan:
        rng = self.rng(epoch)
        if rng is not None and self.weights is not None and self.grouping.draws:
            return self._for_ranks(self.grouping.draw(rng, self.weights, self.first_count), self.first_count, rng)
        plan = self.grouping.plan(rng, epoch)
        if not self.varies:
            return self._for_ranks(plan, self.first_count, rng)
        count = self.at_least_one_step(self.even_count(len(plan), len(plan.order)), len(plan))
        return self._for_ranks(plan, count, rng)

    def _for_ranks(self, plan: Plan, count: int, rng: Rng | None) -> Plan:
        self._last["evened"] = len(plan), count, len(plan.order)
        plan = plan.first(count)
        if self.strategy.group_size and len(plan) < count:
            plan = self._in_whole_groups(plan, count)
        else:
            plan = split_largest(plan, count)
            plan = repeat_rows(plan, count) if self.job.training else plan
        by_cost = self.job.world_size > 1 and not self.strategy.keeps_order
        if len(plan) and (by_cost or self.strategy.costliest_first):
            return deal(plan, self.costs(plan), self.job.world_size, rng, self.strategy.costliest_first)
        return plan

    def _in_whole_groups(self, plan: Plan, count: int) -> Plan:
        """Bring a plan up to so many batches as any other, but with groups in the place of rows."""
        groups = plan.runs_of(self._keys)
        of_groups = Plan(np.arange(len(groups)), groups.bounds.searchsorted(plan.bounds))
        return groups.joined(repeat_rows(split_largest(of_groups, count), count))

    def rest(self, epoch: int, legs: Legs) -> Plan:
        planners = [*map(self.resized, legs), self]
        plan, seen = planners[0].plan(epoch), np.zeros(self.rows, dtype=bool)
        for number, (leg, planner) in enumerate(zip(legs, planners[1:], strict=True), 1):
            done = min(leg.steps * leg.world_size, len(plan))
            seen[plan.first(done).order] = True
            rest = plan.skip(done)
            if self.weights is None and not self.varies:
                rest = _unseen(rest, seen)
            plan = planner._replanned(rest, epoch, planner.rng(epoch, number))
        return plan

    def _replanned(self, rest: Plan, epoch: int, rng: Rng | None) -> Plan:
        """Plan the rest of an epoch in no more batches than a whole one has, as a Trainer counts on that number."""
        if not len(rest):
            return rest
        plan, limit = self.strategy.replan(rest, self._keys, self.job, rng), self.count(epoch)
        only_draws = self.weights is not None and self.replacement
        if len(plan) > limit and not only_draws:
            plan = self.whole(epoch).restricted_to(rest.order)
        parts = len(plan.runs_of(self._keys)) if self.strategy.group_size else len(plan.order)
        return self._for_ranks(plan, min(self.even_count(len(plan), parts), limit), rng)


def _unseen(rest: Plan, seen: np.ndarray) -> Plan:
    """Return each row that was not seen, once: without those repeated to even the ranks, and with those dropped."""
    kept = rest.restricted_to(np.flatnonzero(~seen))
    dropped = ~seen
    dropped[kept.order] = False
    order = np.append(kept.order, np.flatnonzero(dropped))
    return Plan(order, np.unique(np.append(kept.bounds, len(order))))


@dataclass(frozen=True)
class PlanReport:
    """One epoch over all ranks. A batch's cost is its size with padding or, where keys are not lengths, its rows."""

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


def summary(sizes: np.ndarray, costs: np.ndarray, totals: np.ndarray, rows: int, world_size: int) -> PlanReport:
    """Return the report of batches with these rows, costs and `Planner.totals`."""
    (distinct, positions, real, lost), work = totals.tolist(), float(costs.sum())
    slowest = np.maximum.reduceat(costs, np.arange(0, len(sizes), world_size))
    return PlanReport(
        batches=len(sizes),
        steps=len(slowest),
        smallest_batch=int(sizes.min()),
        mean_batch=float(sizes.mean()),
        largest_batch=int(sizes.max()),
        largest_cost=costs.max().item(),
        padding=None if np.isnan(positions) else 1 - real / positions if positions else 0.0,
        idle=1 - work / float(slowest.sum() * world_size) if work else 0.0,
        dropped=rows - int(distinct),
        repeated=int(sizes.sum() - distinct),
        truncated=int(lost),
    )
