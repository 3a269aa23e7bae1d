"""What a strategy is: options that say which rows may share a batch, with traits that callers plan by."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from batchloom._options import Options
from batchloom._spans import round_up
from batchloom.sampling.keys import Key
from batchloom.sampling.plan import Plan, checked_plan
from batchloom.sampling.randomness import Seeded

if TYPE_CHECKING:
    from batchloom.sampling.planner import Planner

Rng = np.random.Generator
Multiple = int | np.ndarray | None  # what lengths are rounded up to: of several lengths a row, a number for each


class Job(NamedTuple):
    """What plans are made for."""

    world_size: int = 1
    training: bool = True
    seed: int = 0
    batches: int | None = None  # the count that a plan will be brought up to, where more than ranks decide it


class Pieces(NamedTuple):
    """Parts of rows, which take the rows' place. Each row's first has the row's number, and any further ones follow."""

    rows: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray


class Grouping(ABC):
    """A strategy applied to keys: what all epochs share."""

    batches: int | None = None  # the count of every epoch; None for a user's code, which may vary it
    draws = False  # whether it has a `draw` of its own
    follows_epoch = False  # whether its epochs differ without a shuffle

    @abstractmethod
    def plan(self, rng: Rng | None, epoch: int = 0) -> Plan:
        """Return an epoch: shuffled by `rng`, or always the same."""

    def draw(self, rng: Rng, weights: np.ndarray, batches: int) -> Plan:
        """Return so many batches of rows drawn by weight, with replacement."""
        raise NotImplementedError

    def unreachable(self) -> int:
        """Return how many rows no shuffle can bring into a batch."""
        return 0


class Strategy(Options):
    """The base of strategies. To write one, define `plan`. Ranks, weights, reports and resuming then work for it.

    Keep its options in public attributes named as in the constructor: a checkpoint records them.

    Attributes:
        key: The field or function that gives each row's key. None means the length of the first sequence.
        needs_keys: Set it to False if `plan` uses only the number of keys.
        sizes: The options that say how large batches are. A run may resume in mid-epoch with other values of these.

    >>> class Pairs(Strategy):
    ...     def plan(self, keys, rng):
    ...         return keys.argsort().reshape(-1, 2)
    >>> from batchloom import PlanSampler
    >>> list(PlanSampler(Pairs(), [9, 1, 8, 2]))
    [[1, 3], [2, 0]]
    """

    key: Key | None = None
    needs_keys = True
    sizes: tuple[str, ...] = ("batch_size",)

    def plan(self, keys: np.ndarray, rng: Rng | None) -> Plan | Iterable[Iterable[int]]:
        """Return one epoch's batches for all ranks, as a `Plan` or as lists of row numbers.

        Args:
            keys: One key a row. Where a row has several numbers, they are a line of the array.
            rng: What to draw random numbers from. It is None where rows are not to be shuffled.
        """
        raise TypeError(f"{type(self).__name__} defines no plan(keys, rng), so it cannot make batches.")

    def costs(self, plan: Plan, lengths: np.ndarray) -> np.ndarray:
        """Return each batch's cost, by default its padded size. Batches of like cost share a step."""
        return plan.sizes * row_totals(plan.maxima(lengths))

    # The rest serves this library's own strategies. Callers ask these, and never for a strategy's class.

    batch_size: int | None = None
    drop_last = False
    costliest_first = False
    accumulate: int | None = None  # how many batches of each rank make up an optimizer step, if it plans for that
    pack_length: int | None = None  # set if it fills packs, which the collate must then lay out
    budgets_keys = False  # whether it plans by batches' costs, so that keys must be lengths as the collate leaves them
    matches_keys = False  # whether keys are compared for equality, so that no collate changes them
    keeps_order = False  # whether ranks take its batches as they come, and not by cost
    narrow_keys = False  # whether its arithmetic is safe with keys in 32 bits, which saves memory
    _multiple: Multiple = None

    @property
    def collate_multiple(self) -> Multiple:
        """What the collate rounds lengths up to."""
        return self._multiple

    @property
    def budget(self) -> float | None:
        """The most positions of a padded batch, if it promises that."""
        return None

    @property
    def looks_for_keys(self) -> bool:
        """Whether keys are worth a scan of the data."""
        return self.needs_keys or self.costliest_first

    def prepare(self, keys: np.ndarray, job: Job) -> Grouping:
        """Check the keys, and fix what all epochs share. Data without keys gets zeros."""
        return _OwnPlans(self, keys)

    def kept(self, lengths: np.ndarray) -> np.ndarray:
        """Return the lengths as far as its batches have room for them."""
        return lengths

    def pieces(self, keys: np.ndarray) -> Pieces | None:
        """Return what a loader must make of the rows, if any of them is to be cut or split."""
        return None

    def positions(self, plan: Plan, lengths: np.ndarray) -> np.ndarray:
        """Return how many positions each batch has, padding included."""
        return plan.sizes * row_totals(round_up(plan.maxima(lengths), self._multiple))

    def replan(self, rest: Plan, keys: np.ndarray, job: Job, rng: Rng | None) -> Plan:
        """Return new batches of the rows of `rest`, which may hold a row several times."""
        plan = self.prepare(keys[rest.order], job).plan(None if self.keeps_order else rng)
        return Plan(rest.order[plan.order], plan.bounds)

    def for_collate(self, padded: bool, round_to: Multiple) -> Self:
        """Return the strategy for a collate that does or does not pad the keys' field, to a multiple of `round_to`."""
        return self if round_to is None else self.replace(_multiple=round_to)

    def for_trainer(self, accumulate: int) -> Self:
        """Return the strategy for a Trainer that accumulates so many batches. It may refuse."""
        return self

    def for_evaluation(self, training: Callable[[], "Planner | None"]) -> "Strategy":
        """Return the strategy for splits that lose no row. `training` gives the training split's planner, if any."""
        return self.replace(drop_last=False) if self.drop_last else self

    def with_batch_size(self, batch_size: int) -> Self:
        if "batch_size" not in vars(self):
            raise ValueError(
                f"{self!r} has no batch_size to replace. Leave batch_size out, and set the strategy's size."
            )
        return self.replace(batch_size=batch_size)


def row_totals(amounts: np.ndarray) -> np.ndarray:
    """Add up the numbers of each row, if it has several."""
    return amounts if amounts.ndim == 1 else amounts.sum(1)


class _OwnPlans(Grouping):
    def __init__(self, strategy: Strategy, keys: np.ndarray) -> None:
        self.strategy, self.keys = strategy, keys.view()
        self.keys.flags.writeable = False

    def plan(self, rng: Rng | None, epoch: int = 0) -> Plan:
        # Ranks must agree on the plan, also where it draws from a global generator.
        return Seeded()(0 if rng is None else int(rng.integers(2**32)), self._checked, rng)

    def _checked(self, rng: Rng | None) -> Plan:
        return checked_plan(self.strategy.plan(self.keys, rng), len(self.keys), type(self.strategy).__name__)
