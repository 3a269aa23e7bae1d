"""What a strategy is: options that say which rows may share a batch. A user's batch sampler is adapted to one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch

from batchloom._options import Options, is_built_in
from batchloom._spans import round_up
from batchloom.sampling.keys import Key, as_keys
from batchloom.sampling.plan import Plan, checked_plan
from batchloom.sampling.randomness import Seeded, Stream, derive_seed

Rng = np.random.Generator
Multiple = int | np.ndarray | None  # what lengths are rounded up to: of several lengths a row, a number for each
# From the lengths of some batches' rows, end to end, and the batches' bounds: the positions of each, once it is folded.
FoldSizes = Callable[[np.ndarray, np.ndarray], np.ndarray]

# What a strategy takes its keys for:
# - "category": they are only compared for equality, so no collate changes them.
# - "length": the rows' lengths.
# - "size": lengths that it adds up to a batch's size, so they must be as the collate leaves them.
# - "unknown": a user's code reads them.
KeyKind = Literal["category", "length", "size", "unknown"]


class Setting(NamedTuple):
    """What a strategy is used with. A loader says what its collate does, and a DataModule the rest."""

    padded: bool | None = None  # whether the field that the keys measure comes out padded
    round_to: Multiple = None
    fold_sizes: FoldSizes | None = None
    accumulate: int | None = None  # the Trainer's accumulation
    evaluates: bool = False  # whether no row may be lost
    training_batch: Callable[[], tuple[float, float] | None] = lambda: None  # its mean rows and real tokens, if any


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
    groups: int | None = None  # how many an epoch has, under a strategy with a `group_size`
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

    def caveats(self) -> list[str]:
        """Describe what these keys make of the batches, where a user would not expect it."""
        return []


class Strategy(Options):
    """The base of strategies. To write one, define `plan`. Ranks, weights, reports and resuming then work for it.

    Keep its options in public attributes named as in the constructor: a checkpoint records them.

    Attributes:
        key: The field or function that gives each row's key. None means the length of the first field that varies.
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
    key_kind: KeyKind = "unknown"
    keeps_order = False  # whether ranks take its batches as they come, and not by cost
    drops_to_even = False  # whether ranks are evened by leaving batches out, although the strategy itself drops no row
    _multiple: Multiple = None
    _fold_sizes: FoldSizes | None = None

    @property
    def collate_multiple(self) -> Multiple:
        """What the collate rounds lengths up to."""
        return self._multiple

    @property
    def budget(self) -> float | None:
        """The most positions of a padded batch, if it promises that."""
        return None

    @property
    def group_size(self) -> int | None:
        """The most rows of a group, if its keys are classes. A batch is then cut only where the class changes."""
        return None

    @property
    def fix_of_empty_plan(self) -> str:
        size = next((name for name in self.sizes if name in vars(self)), None)
        return f"Lower {size} or turn drop_last off" if self.drop_last and size else "Yield a batch for each rank"

    @property
    def runs_user_code(self) -> bool:
        """Whether a user's code plans the batches. Nothing is then known of what may be cut."""
        return type(self).prepare is Strategy.prepare

    @property
    def looks_for_keys(self) -> bool:
        """Whether keys are worth a scan of the data."""
        return self.needs_keys or self.costliest_first

    def checked_keys(self, keys: Any) -> np.ndarray:
        """Return a new array of the keys. Our own arithmetic is safe in 32 bits, which saves memory."""
        return as_keys(keys, as_lengths=self.key_kind != "category", narrow=self.key_kind != "unknown")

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

    def folded(self, plan: Plan, lengths: np.ndarray) -> np.ndarray | None:
        """Return what becomes of `positions` if the collate folds."""
        if self._fold_sizes is None or not len(plan):
            return None
        blocks = plan.blocks_of(self.kept(lengths))
        return np.concatenate([self._fold_sizes(own, np.append(starts, len(own))) for own, starts in blocks])

    def folded_costs(self, plan: Plan, lengths: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the costs of batches that fold to these sizes. A user's own `costs` stand."""
        return sizes if is_built_in(type(self).costs) else self.costs(plan, lengths)

    def replan(self, rest: Plan, keys: np.ndarray, job: Job, rng: Rng | None) -> Plan:
        """Return new batches of the rows of `rest`, which may hold a row several times."""
        plan = self.prepare(keys[rest.order], job).plan(None if self.keeps_order else rng)
        return Plan(rest.order[plan.order], plan.bounds)

    def bind(self, setting: Setting) -> Self:
        """Return the strategy for what `setting` says. It may refuse."""
        said: dict[str, Any] = {"_multiple": setting.round_to, "_fold_sizes": setting.fold_sizes}
        said["drop_last"] = False if setting.evaluates and self.drop_last else None
        changes = {name: value for name, value in said.items() if value is not None}
        return self.replace(**changes) if changes else self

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


Batches = Iterable[Iterable[int]]  # a batch sampler


def as_strategy(sampler: Strategy | Batches, weighted: bool = False, evaluates: bool = False) -> Strategy:
    if isinstance(sampler, Strategy):
        return sampler
    if isinstance(sampler, Mapping):
        raise TypeError(
            f"sampler is a {type(sampler).__name__}. Give one sampler. A DataModule takes another for validation, "
            "testing and prediction as eval_sampler."
        )
    if isinstance(sampler, Iterator):
        raise TypeError(f"sampler is a {type(sampler).__name__}, which lasts one epoch only. Give a re-iterable one.")
    if isinstance(sampler, str | type) or not isinstance(sampler, Iterable):
        raise TypeError(f"sampler is {sampler!r:.60}. Give a strategy such as StandardBatches(32), or a batch sampler.")
    for part in _parts(sampler):
        if any(getattr(part, name, None) not in (None, 1) for name in ("num_replicas", "world_size")):
            raise ValueError(
                f"This {type(part).__name__} yields one rank's share, which would be shared out again. "
                "Give a batch sampler that yields the whole epoch."
            )
    if weighted:
        raise ValueError("weights cannot apply to a batch sampler of your own. Use a strategy, or weigh in it.")
    return _OwnSampler(sampler, getattr(sampler, "drop_last", False) is True and not evaluates)


class _OwnSampler(Strategy):
    needs_keys = False
    keeps_order = True
    runs_user_code = True
    sizes = ()

    def __init__(self, sampler: Batches, drops_to_even: bool) -> None:
        self._sampler, self.drops_to_even = sampler, drops_to_even

    def __repr__(self) -> str:
        return type(self._sampler).__name__

    def recorded_as(self) -> type:
        return type(self._sampler)

    def prepare(self, keys: np.ndarray, job: Job) -> Grouping:
        return _Passes(self._sampler, len(keys), job.seed)

    def replan(self, rest: Plan, keys: np.ndarray, job: Job, rng: Rng | None) -> Plan:
        return rest  # only the sampler knows which rows may share a batch


class _Passes(Grouping):
    """Reads the sampler once an epoch, so that its batches are the same on every rank and after a restart."""

    follows_epoch = True

    def __init__(self, sampler: Batches, rows: int, seed: int) -> None:
        self.sampler, self.rows, self.seed = sampler, rows, seed
        self._recent: dict[int, Plan] = {}

    def plan(self, rng: Rng | None, epoch: int = 0) -> Plan:
        if epoch not in self._recent:  # two are kept: between passes, the last epoch and the next are both asked for
            self._recent = dict([*self._recent.items(), (epoch, self._read_seeded(epoch))][-2:])
        plan = self._recent[epoch]
        return plan if rng is None else plan.select(rng.permutation(len(plan)))

    def _read_seeded(self, epoch: int) -> Plan:
        seed = derive_seed(Stream.OWN_SAMPLER, self.seed, epoch)
        # A sampler's generator would otherwise depend on how many passes this process has made.
        generators = [getattr(part, "generator", None) for part in _parts(self.sampler)]
        states = {each: each.get_state() for each in generators if isinstance(each, torch.Generator)}
        try:
            for generator in states:
                generator.manual_seed(derive_seed(Stream.OWN_SAMPLER, seed, generator.initial_seed()))
            return Seeded()(seed, self._read, epoch)
        finally:
            for generator, state in states.items():
                generator.set_state(state)

    def _read(self, epoch: int) -> Plan:
        for part in _parts(self.sampler):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        return checked_plan(self.sampler, self.rows, "The batch sampler")


def _parts(sampler: Any) -> list[Any]:
    inner = getattr(sampler, "sampler", None)
    return [sampler] if inner is None or inner is sampler else [sampler, inner]
