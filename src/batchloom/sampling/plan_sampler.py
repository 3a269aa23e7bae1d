"""`PlanSampler`: from a strategy and keys to each epoch's plan, and to this rank's share of it."""

import warnings
from collections.abc import Iterable, Iterator
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from batchloom._checks import flag, integer
from batchloom._options import describe
from batchloom._spans import round_up
from batchloom.sampling import ranks
from batchloom.sampling.drained import check_batch_sampler, drain
from batchloom.sampling.keys import as_amounts, as_keys, digest
from batchloom.sampling.plan import Plan
from batchloom.sampling.randomness import Stream, derive, resolve_seed
from batchloom.sampling.report import PlanReport, report
from batchloom.sampling.strategies import StandardBatches, Strategy


class PlanSampler(Sampler[list[int]]):
    """A torch batch sampler that yields this rank's batches of each epoch's plan.

    `strategy` may also be a batch sampler of the user's own. `keys` has one key per row; where none is needed, the row
    count will do. `training` decides what happens when batches are too small to split evenly over the ranks: training
    repeats rows, and evaluation leaves ranks one step apart. It defaults to whether rows are shuffled or weighted.

    >>> list(PlanSampler(StandardBatches(2), 5))
    [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        strategy: Strategy | Iterable[Iterable[int]],
        keys: Any,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        rank: int = 0,
        world_size: int = 1,
        weights: Any = None,
        training: bool | None = None,
    ) -> None:
        self.strategy = strategy
        self.shuffle = flag("shuffle", shuffle)
        self.seed = resolve_seed(seed)
        self.rank = integer("rank", rank, 0)
        self.world_size = integer("world_size", world_size)
        if self.rank >= self.world_size:
            raise ValueError(f"rank is {rank}, but with world_size={world_size} it must be below {world_size}.")
        self._keys = None if isinstance(keys, Integral) else as_keys(keys)
        self._rows = integer("The row count", keys, 0) if self._keys is None else len(self._keys)
        if self._rows < self.world_size:
            raise ValueError(
                f"There are {self._rows} rows for {world_size} rank(s), but each needs one. "
                "Give more rows, or use fewer devices."
            )
        self._weights = None if weights is None else _checked_weights(weights, self._rows)
        self._training = self.shuffle or weights is not None if training is None else flag("training", training)
        self._drop_last = isinstance(strategy, Strategy) and strategy.drop_last
        self._epoch, self._epoch_is_set = 0, False
        self._planned: tuple[int, Plan] | None = None
        self._count_batches()

    def _count_batches(self) -> None:
        strategy = self.strategy
        if not isinstance(strategy, Strategy):
            check_batch_sampler(strategy)
            if self._weights is not None:
                raise ValueError("weights cannot apply to a batch sampler of your own. Use a strategy, or weigh in it.")
            self._drained = 0, drain(strategy, self._rows, self.seed, 0)
            self._uncut, rows = len(self._drained[1]), len(self._drained[1].order)
        elif self._keys is None and not isinstance(strategy, StandardBatches):
            raise TypeError(f"{type(strategy).__name__} needs one key per row, but keys is the number {self._rows}.")
        else:
            self._layout = strategy._layout(np.broadcast_to(0, self._rows) if self._keys is None else self._keys)
            self._uncut, rows = self._layout.batches, self._rows

        if self._drop_last:
            self._batches = self._uncut - self._uncut % self.world_size
        else:
            self._batches = round_up(self._uncut, self.world_size)
        if not self._training and not self._drop_last and self._weights is None:
            self._batches = min(self._batches, rows)
        if self._batches < self.world_size:
            fix = "Lower batch_size or turn drop_last off" if self._drop_last else "Yield a batch for each rank"
            raise ValueError(
                f"The plan is empty: {describe(strategy)} makes {self._uncut} batches of {self._rows} rows for "
                f"{self.world_size} rank(s). {fix}."
            )
        if change := self._lasting_change(rows):
            warnings.warn(change, stacklevel=3)

    def _lasting_change(self, rows: int) -> str | None:
        if self._weights is not None:
            zero = np.count_nonzero(self._weights == 0)
            return f"{zero} of {self._rows} rows have a weight of 0, and can never be drawn." if zero else None
        if self._batches > rows:
            return (
                f"{self._batches - rows} row(s) are repeated in each epoch, because {rows} rows in batches of one "
                f"cannot give {self.world_size} ranks equal steps."
            )
        if self._drop_last and (never := self._layout.unreachable() if self.shuffle else self.report().dropped):
            cause = "their buckets hold less than one batch" if self.shuffle else "there is no shuffle"
            return f"{never} of {self._rows} rows can never be drawn: drop_last is on, and {cause}."
        return None

    def __len__(self) -> int:
        return len(range(self.rank, self._batches, self.world_size))

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, so that an iterator which is never advanced does not use up an epoch.
        yield from self._share(self._begin_pass())

    @property
    def sampler(self) -> "PlanSampler":
        """Lightning sets the epoch of a plain DataLoader on `batch_sampler.sampler`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the passes that follow. Until this is first called, each pass moves on by one."""
        self._epoch, self._epoch_is_set = integer("epoch", epoch, 0), True

    def plan(self, epoch: int = 0) -> Plan:
        """Return an epoch's batches over all ranks. Batch `i` belongs to rank `i % world_size`."""
        epoch = integer("epoch", epoch, 0)
        if isinstance(self.strategy, Strategy) and not self.shuffle and self._weights is None:
            epoch = 0
        if self._planned is None or self._planned[0] != epoch:
            self._planned = None  # frees the last plan before the next is made
            self._planned = epoch, self._make_plan(epoch)
        return self._planned[1]

    def report(self, epoch: int = 0) -> PlanReport:
        """Return an epoch's batch sizes, padding and idle share, and the rows that it drops or repeats."""
        plan = self.plan(epoch)
        return report(plan, self._costs(plan), self._lengths, self._rows, self.world_size)

    def _begin_pass(self) -> int:
        epoch = self._epoch
        self._epoch += not self._epoch_is_set
        return epoch

    def _share(self, epoch: int) -> Plan:
        plan = self.plan(epoch)
        return plan if self.world_size == 1 else plan.select(np.arange(self.rank, len(plan), self.world_size))

    def _make_plan(self, epoch: int) -> Plan:
        rng = np.random.Generator(np.random.SFC64(derive(Stream.PLAN, self.seed, epoch)))
        mixer = rng if self.shuffle or self._weights is not None else None
        if not isinstance(self.strategy, Strategy):
            plan = self._drain(epoch)
            plan = plan if mixer is None else plan.select(mixer.permutation(len(plan)))
        elif self._weights is not None:
            plan = self._layout.draw(rng, self._weights, self._batches)
        else:
            plan = self._layout.plan(mixer)
        if len(plan) > self._batches:
            plan = Plan(plan.order[: plan.bounds[self._batches]], plan.bounds[: self._batches + 1])
        plan = ranks.split_largest(plan, self._batches)
        if self._training:
            plan = ranks.repeat_rows(plan, self._batches)
        if isinstance(self.strategy, Strategy):
            # Standard batches keep their order, so that two ranks see what one would in batches twice the size.
            uneven = self.world_size > 1 and not isinstance(self.strategy, StandardBatches)
            if uneven or self.strategy.costliest_first:
                plan = ranks.deal(plan, self._costs(plan), self.world_size, mixer, self.strategy.costliest_first)
        return plan

    def _drain(self, epoch: int) -> Plan:
        if self._drained[0] != epoch:
            plan = drain(self.strategy, self._rows, self.seed, epoch)
            if len(plan) != self._uncut:
                raise ValueError(
                    f"The batch sampler gave {len(plan)} batches in epoch {epoch}, but {self._uncut} in epoch 0. "
                    "A Trainer reads the count once, so keep it constant, or use a strategy such as TokenBudget."
                )
            self._drained = epoch, plan
        return self._drained[1]

    @cached_property
    def _lengths(self) -> np.ndarray | None:
        keys = self._keys
        return None if keys is None or keys.dtype == object or keys.min() < 0 else keys

    def _costs(self, plan: Plan) -> np.ndarray:
        if self._lengths is None:
            return plan.sizes
        strategy = self.strategy if isinstance(self.strategy, Strategy) else StandardBatches(1)
        return strategy._costs(plan, self._lengths)

    @cached_property
    def _record(self) -> dict[str, Any]:
        """Everything but the epoch that the plans depend on, as plain values."""
        options = vars(self.strategy) if isinstance(self.strategy, Strategy) else {}
        return {
            "rows": self._rows,
            "keys": None if self._keys is None else digest(self._keys),
            "weights": None if self._weights is None else digest(self._weights),
            "sampler": type(self.strategy).__name__,
            **{name: describe(value) for name, value in options.items()},
            "shuffle": self.shuffle,
            "seed": self.seed,
            "world_size": self.world_size,
        }


def _checked_weights(weights: Any, rows: int) -> np.ndarray:
    if isinstance(weights, str):
        raise ValueError(
            f'weights is {weights!r}. Give one number per row, such as balanced_weights(labels). "balanced" works '
            "only on a SourceDataModule, which knows the target."
        )
    checked = as_amounts(weights, rows, "weights")
    if not checked.any():
        raise ValueError("All weights are 0, so no row can be drawn. Give at least one row a positive weight.")
    return checked / checked.max()  # a sum of huge weights would overflow
