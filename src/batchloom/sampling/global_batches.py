"""`GlobalBatches`: random optimizer steps, each cut by length into its ranks' and accumulation's batches."""

from typing import Self

import numpy as np

from batchloom._checks import OptionError, flag
from batchloom._spans import offsets_of, round_up
from batchloom.sampling.buckets import permutation
from batchloom.sampling.keys import Key, check_key
from batchloom.sampling.plan import Plan
from batchloom.sampling.strategies import checked_lengths, optional_size, size
from batchloom.sampling.strategy import Grouping, Job, Rng, Setting, Strategy

_BISECTIONS = 16  # which bring the largest cost of a step to within 0.002% of the least possible
_STEPS_AT_ONCE, _ROWS_AT_ONCE = 256, 1 << 18  # enough to be worth each call to numpy, in little memory


class GlobalBatches(Strategy):
    """Each optimizer step is a random set of rows, on any hardware. It is cut by length into batches of like cost.

    With `loss_weight`, the gradient is that of one plain random batch, at a fraction of its padding. Evaluation gets
    batches sorted by length that cost no more, unless one row does.

    Args:
        step_rows: The most rows of an optimizer step, over all ranks. Steps differ by at most one row.
        accumulate: How many batches each rank takes a step. A DataModule takes it from the Trainer; else None means 1.
        key: The field or function that gives each row's length. By default the first length that varies, if any.
        drop_last: Whether to leave rows out of each epoch so that every step has exactly `step_rows`.

    >>> from batchloom import PlanSampler
    >>> list(PlanSampler(GlobalBatches(4, accumulate=2), [1, 9, 2, 3], training=True))
    [[1], [3, 2, 0]]
    """

    needs_keys = False
    looks_for_keys = True
    key_kind = "size"
    keeps_order = True
    sizes = ("step_rows", "accumulate")

    _padded = True
    _training_batch: tuple[float, float] | None = None  # the mean rows and real tokens

    def __init__(
        self, step_rows: int, *, accumulate: int | None = None, key: Key | None = None, drop_last: bool = False
    ) -> None:
        self.step_rows = size("step_rows", step_rows)
        self.accumulate = optional_size("accumulate", accumulate)
        self.key = check_key(key, several=False)
        self.drop_last = flag("drop_last", drop_last)

    def prepare(self, keys: np.ndarray, job: Job) -> Grouping:
        lengths = round_up(checked_lengths(self, keys), self.collate_multiple)
        parts = job.world_size * (self.accumulate or 1)
        steps = len(keys) // self.step_rows if self.drop_last else -(-len(keys) // self.step_rows)
        if not job.training:
            rows = min(len(keys), self.step_rows) if self.drop_last else len(keys) / steps
            own = rows / parts, rows / parts * float(lengths.mean())
            return _Sorted(lengths, *(self._training_batch or own))
        rows = steps * self.step_rows if self.drop_last else len(keys)
        if steps and rows // steps < parts:
            enough = parts if self.drop_last else 2 * parts  # steps that share all rows evenly may be half as large
            fixes = [f"give more rows (at least {parts})"] if len(keys) < parts else []
            fixes += [f"raise step_rows to {enough}"] if self.step_rows < enough else []
            raise OptionError(
                f"A step of {rows // steps} rows cannot be cut into {parts} batches, for {job.world_size} rank(s) that "
                f"accumulate {self.accumulate or 1}. Lower the accumulation or the devices, or {' and '.join(fixes)}.",
                "step_rows",
            )
        return _Steps(lengths, steps, rows, job.world_size, parts, self._padded)

    def costs(self, plan: Plan, lengths: np.ndarray) -> np.ndarray:
        if not self._padded:
            return np.concatenate([np.add.reduceat(*block) for block in plan.blocks_of(lengths)])
        return plan.sizes * round_up(plan.maxima(lengths), self.collate_multiple)

    positions = costs

    def bind(self, setting: Setting) -> Self:
        if setting.accumulate is not None and self.accumulate not in (None, setting.accumulate):
            raise OptionError(
                f"GlobalBatches has accumulate={self.accumulate}, but the Trainer has accumulate_grad_batches="
                f"{setting.accumulate}. Leave accumulate out: the DataModule takes it from the Trainer.",
                "accumulate",
            )
        said = {
            "accumulate": setting.accumulate,
            "_padded": setting.padded,
            "_training_batch": setting.training_batch(),
        }
        return super().bind(setting).replace(**{name: value for name, value in said.items() if value is not None})

    def with_batch_size(self, batch_size: int) -> Self:
        raise OptionError(
            "GlobalBatches sizes its batches itself. Leave batch_size out, and set step_rows: the rows of an optimizer "
            "step over all ranks.",
            "step_rows",
        )


class _Steps(Grouping):
    def __init__(self, lengths: np.ndarray, steps: int, rows: int, ranks: int, parts: int, padded: bool) -> None:
        self.lengths, self.steps, self.rows = lengths, steps, rows
        self.ranks, self.parts, self.padded = ranks, parts, padded
        self.batches = steps * parts

    def plan(self, rng: Rng | None, epoch: int = 0) -> Plan:
        order = np.arange(len(self.lengths)) if rng is None else permutation(len(self.lengths), rng)
        if not self.steps:
            return Plan(order[:0], offsets_of([]))
        # The longer steps come first. So the rows after any step fall into the same steps when planned anew.
        short, longer = divmod(self.rows, self.steps)
        middle = longer * (short + 1)
        blocks = order[:middle].reshape(longer, short + 1), order[middle : self.rows].reshape(-1, short)
        at_once = max(_STEPS_AT_ONCE, _ROWS_AT_ONCE // short)
        plans = [
            self._cut(block[first : first + at_once]) for block in blocks for first in range(0, len(block), at_once)
        ]
        sizes = np.concatenate([plan.sizes for plan in plans])
        return Plan(np.concatenate([plan.order for plan in plans]), offsets_of(sizes))

    def _cut(self, rows: np.ndarray) -> Plan:
        """Cut steps of one size, which are the lines of `rows`."""
        lengths = self.lengths[rows]
        if self.parts == 1 or lengths.min() == lengths.max():
            cuts = np.arange(self.parts + 1) * rows.shape[1] // self.parts
            return Plan(rows.ravel(), offsets_of(np.tile(np.diff(cuts), len(rows))))
        longest_first = _longest_first(lengths)
        rows, lengths = (np.take_along_axis(each, longest_first, 1) for each in (rows, lengths))
        lengths = np.maximum(lengths, lengths.max() * 1e-6)  # an empty row takes a place all the same
        if self.padded:
            sizes, costs = _cut_padded(lengths, self.parts)
        else:
            part_of_row, sizes, costs = _deal_unpadded(lengths, self.parts)
            rows = np.take_along_axis(rows, np.argsort(part_of_row, axis=1, kind="stable"), 1)
        # Parts of like cost run side by side. Every other turn is reversed, which evens each rank's total too.
        turns = np.argsort(-costs, axis=1, kind="stable").reshape(len(rows), -1, self.ranks)
        turns[:, 1::2] = turns[:, 1::2, ::-1]
        batches = turns.reshape(len(rows), -1) + np.arange(len(rows))[:, None] * self.parts
        return Plan(rows.ravel(), offsets_of(sizes.ravel())).select(batches.ravel())


def _longest_first(lengths: np.ndarray) -> np.ndarray:
    """Return the order of falling lengths along the last axis. numpy sorts 16-bit integers in linear time."""
    narrow = lengths.dtype.kind == "i" and lengths.max() < 2**15
    return np.argsort(-(lengths.astype(np.int16) if narrow else lengths), kind="stable")


def _cut_padded(lengths: np.ndarray, parts: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut lines of falling lengths so that the largest padded part is least. Return the parts' sizes and costs."""
    steps, rows = lengths.shape
    flat, firsts = lengths.ravel(), np.arange(steps) * rows

    def fill(limit: np.ndarray) -> np.ndarray:
        bounds = np.zeros((parts + 1, steps), dtype=np.int64)
        for part in range(parts):
            fitting = (limit / flat[firsts + bounds[part]]).astype(np.int64)
            bounds[part + 1] = np.minimum(
                bounds[part] + fitting, rows - (parts - 1 - part)
            )  # a row for each later part
        return bounds

    low = lengths[:, 0].astype(np.float64)
    high = low * (-(-rows // parts) + 0.5)
    for _ in range(_BISECTIONS):
        middle = np.sqrt(low * high)
        enough = fill(middle)[-1] == rows
        low, high = np.where(enough, low, middle), np.where(enough, middle, high)
    bounds = fill(high).T
    sizes = np.diff(bounds, axis=1)
    return sizes, sizes * np.take_along_axis(lengths, bounds[:, :-1], 1)


def _deal_unpadded(lengths: np.ndarray, parts: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give each row, longest first, to its line's lightest part. Return each row's part, and parts' sizes and costs."""
    steps = np.arange(len(lengths))
    costs, sizes = np.zeros((len(steps), parts)), np.zeros((len(steps), parts), dtype=np.int64)
    part_of_row = np.empty(lengths.shape, dtype=np.min_scalar_type(parts))
    for place, column in enumerate(lengths.T):
        part_of_row[:, place] = lightest = costs.argmin(1)
        costs[steps, lightest] += column
        sizes[steps, lightest] += 1
    return part_of_row, sizes, costs


class _Sorted(Grouping):
    """Batches for evaluation, the longest rows first, each padded to at most `tokens` or, without those, of `rows`."""

    def __init__(self, lengths: np.ndarray, rows: float, tokens: float) -> None:
        self.order = _longest_first(lengths)
        falling, bounds = lengths[self.order], [0]
        while (start := bounds[-1]) < len(falling):
            fitting = tokens / falling[start] if tokens and falling[start] else rows
            bounds.append(min(start + max(int(fitting + 1e-9), 1), len(falling)))
        self.bounds, self.batches = np.array(bounds), len(bounds) - 1

    def plan(self, rng: Rng | None, epoch: int = 0) -> Plan:
        plan = Plan(self.order, self.bounds)
        return plan if rng is None else plan.select(rng.permutation(len(plan)))
