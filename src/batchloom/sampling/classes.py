"""`ClassBatches`: a few rows each of several classes, for contrastive and metric learning."""

from bisect import bisect_left
from typing import Any, NoReturn, Self

import numpy as np

from batchloom._checks import OptionError, flag
from batchloom._spans import index_type, offsets_of, positions, round_up
from batchloom.sampling.buckets import permutation, sort_by
from batchloom.sampling.keys import Key, check_key, codes_of
from batchloom.sampling.plan import Plan
from batchloom.sampling.strategies import size
from batchloom.sampling.strategy import Grouping, Job, Rng, Setting, Strategy


class ClassBatches(Strategy):
    """A batch holds up to `classes` different keys, each with a group of up to `rows` rows side by side.

    With `rows=1`, no two rows of a batch share a class. A large class needs many batches, and then all are smaller.

    Args:
        classes: The most classes of a batch on each rank.
        rows: The most rows of one class in a batch. A class is cut into the fewest groups, of like size.
        key: The field or function that gives each row's class: a number, a string or a tuple. There is no default, so
            with None the classes must be given as `keys`.
        drop_last: Whether to leave out the fewest rows that make every batch exactly `classes` by `rows`.

    >>> from batchloom import PlanSampler
    >>> labels = "aaaabbcc"
    >>> sorted(sorted(labels[row] for row in batch) for batch in PlanSampler(ClassBatches(2, 2), list(labels)))
    [['a', 'a', 'b', 'b'], ['a', 'a', 'c', 'c']]
    """

    key_kind = "category"
    keeps_order = True  # its batches are alike, and in random order
    sizes = ("classes", "rows")

    _evaluates = False

    def __init__(self, classes: int, rows: int = 1, *, key: Key | None = None, drop_last: bool = False) -> None:
        self.classes = size("classes", classes)
        self.rows = size("rows", rows)
        self.key = check_key(key)
        self.drop_last = flag("drop_last", drop_last)

    @property
    def key(self) -> Key | None:
        """What a loader without ready-made keys asks for them. It would take None for the rows' lengths."""
        return _no_key if (key := vars(self)["key"]) is None else key

    @key.setter
    def key(self, key: Key | None) -> None:
        vars(self)["key"] = key

    @property
    def batch_size(self) -> int:  # type: ignore[override]
        return self.classes * self.rows

    @property
    def group_size(self) -> int:
        return self.rows

    @property
    def fix_of_empty_plan(self) -> str:
        if not self.drop_last:
            return "Each rank needs a whole group. Lower rows, or use fewer devices"
        return (
            f"A full batch needs {self.classes} classes with {self.rows} or more rows each. Lower classes or rows, or "
            "turn drop_last off"
        )

    def prepare(self, keys: np.ndarray, job: Job) -> Grouping:
        return _Groups(self, keys, job, warns=not self._evaluates)

    def replan(self, rest: Plan, keys: np.ndarray, job: Job, rng: Rng | None) -> Plan:
        """Deal the groups that are left. With the larger ones first, a class is cut into the same groups again."""
        sizes = rest.runs_of(keys).sizes
        rows = rest.order[np.argsort(-np.minimum(sizes, self.rows).repeat(sizes), kind="stable")]
        plan = _Groups(self, keys[rows], job, warns=False).dealt(np.arange(len(rows)), _or_fixed(rng))
        return Plan(rows[plan.order], plan.bounds)

    def bind(self, setting: Setting) -> Self:
        return super().bind(setting).replace(_evaluates=self._evaluates or setting.evaluates)

    def with_batch_size(self, batch_size: int) -> Self:
        """Return the strategy with as many classes as fit in so many rows."""
        rows = min(self.rows, batch_size)
        return self.replace(classes=batch_size // rows, rows=rows)


def _no_key(sample: Any) -> NoReturn:
    raise OptionError(
        "ClassBatches needs each row's class, but its key is None. Name the field that holds it, as in key='label', "
        "give key= a function of a sample, or pass the classes as keys=.",
        "key",
    )


def _or_fixed(rng: Rng | None) -> Rng:
    """Without a shuffle, a class must still meet changing partners."""
    return np.random.Generator(np.random.SFC64(0)) if rng is None else rng


class _Groups(Grouping):
    """How many groups each class has, and over how many batches they are dealt."""

    batches: int
    groups: int

    def __init__(self, strategy: ClassBatches, keys: np.ndarray, job: Job, warns: bool) -> None:
        self.strategy, self.keys, self.job, self.warns = strategy, keys, job, warns
        self.codes = codes_of(keys)
        self.counts = np.bincount(self.codes)
        if strategy.drop_last:
            self.batches = self._full_batches()
            self.per_class = np.minimum(self.counts // strategy.rows, self.batches)
            self.groups = self.batches * strategy.classes
        else:
            self.per_class = -(-self.counts // strategy.rows)
            self.groups = int(self.per_class.sum())
            fewest = max(int(self.per_class.max()), -(-self.groups // strategy.classes))
            # The further batches that ranks need take from all others, where the planner would halve a few.
            self.batches = min(round_up(fewest, job.batches or job.world_size), self.groups)

    def _full_batches(self) -> int:
        """Return the most full batches that any plan can have. Of each class, n batches can take at most n groups."""
        full, classes = self.counts // self.strategy.rows, self.strategy.classes
        counts = range(1, int(full.sum()) // classes + 1)
        return bisect_left(counts, True, key=lambda count: int(np.minimum(full, count).sum()) < count * classes)

    def plan(self, rng: Rng | None, epoch: int = 0) -> Plan:
        rng = _or_fixed(rng)
        return self.dealt(permutation(len(self.codes), rng), rng)

    def dealt(self, rows: np.ndarray, rng: Rng) -> Plan:
        """Return an epoch in which each class is cut into groups in the order of `rows`."""
        if not self.batches:
            return Plan(rows[:0], offsets_of([]))
        places = rng.permutation(len(self.counts)).astype(np.min_scalar_type(len(self.counts)))
        lined_up, classes = rows.take(sort_by(places.take(self.codes.take(rows)))), places.argsort()
        counts, per_class = self.counts[classes], self.per_class[classes]
        if self.strategy.drop_last:
            surplus = rng.choice(per_class.sum(), per_class.sum() - self.groups, replace=False)
            per_class -= np.bincount(per_class.cumsum().searchsorted(surplus, "right"), minlength=len(counts))
            kept = per_class * self.strategy.rows
            lined_up, counts = lined_up[positions(offsets_of(counts)[:-1], kept)], kept
        groups = _deal(per_class, self.batches, rng)
        if self.groups == len(lined_up):
            return Plan(lined_up.take(groups.order), groups.bounds)
        short, longer = np.divmod(counts, np.maximum(per_class, 1))
        sizes = short.repeat(per_class) + (positions(0, per_class) < longer.repeat(per_class))
        return Plan(lined_up, offsets_of(sizes)).joined(groups)

    def unreachable(self) -> int:
        return int(self.counts[self.per_class == 0].sum())

    def caveats(self) -> list[str]:
        classes, rows, most = self.strategy.classes, self.strategy.rows, int(self.per_class.max())
        if not self.warns or self.strategy.drop_last or most == 1 or 2 * self.groups >= most * classes:
            return []
        largest = self.counts.argmax()
        [name] = self.keys[[(self.codes == largest).argmax()]].tolist()
        fix = f"To keep every row, lower classes to {-(-self.groups // most)}"
        if full := self._full_batches() // self.job.world_size * self.job.world_size:
            fix = (
                f"With drop_last=True every batch is full, and {len(self.codes) - full * classes * rows:,} rows are "
                f"left out, others in each epoch. {fix}"
            )
        return [
            f"Batches are less than half full, with {self.groups / self.batches:.1f} of {classes} classes on average. "
            f"The largest of the data's {len(self.counts):,} class(es), {name!r:.40}, has {self.counts[largest]:,} of "
            f"the {len(self.codes):,} rows, and a batch takes only {rows} of them. {fix}."
        ]


def _deal(per_class: np.ndarray, batches: int, rng: Rng) -> Plan:
    """Return batches of groups, which are numbered class after class. No class may have more groups than `batches`.

    The groups go round the batches in laps, so batches differ by at most one. Each lap has its own order of the
    batches, or a class would keep its partners. Only a class that runs on into the next lap can then meet itself.
    """
    offsets = offsets_of(per_class)
    count, laps = int(offsets[-1]), -(-int(offsets[-1]) // batches)
    table = np.arange(laps * batches, dtype=index_type(laps * batches)).reshape(laps, batches)
    rng.permuted(table, axis=1, out=table)
    for at in np.flatnonzero(offsets[:-1] // batches < (offsets[1:] - 1) // batches).tolist():
        before, lap = table[offsets[at] // batches :][:2]
        had, has = before >= offsets[at], lap < offsets[at + 1]
        if len(twice := np.flatnonzero(had & has)):
            free = rng.choice(np.flatnonzero(~(had | has)), len(twice), replace=False)
            lap[twice], lap[free] = lap[free], lap[twice]
    sizes = laps - (table[-1] >= count)
    order = rng.permuted(table.T, axis=1).ravel()  # or a class would keep its place and neighbours in a batch
    return Plan(order[order < count], offsets_of(sizes))
