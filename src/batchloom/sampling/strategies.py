"""The strategies that put rows into buckets, and the checks that all strategies share."""

import math
from abc import ABC, abstractmethod
from numbers import Real
from typing import Self

import numpy as np

from batchloom._checks import LongRows, OptionError, flag, integer
from batchloom._spans import offsets_of, round_up
from batchloom.sampling.buckets import Buckets, sort_by, without_lone_rows
from batchloom.sampling.edges import choose_boxes, choose_edges
from batchloom.sampling.keys import Key, check_key, codes_of, places_among, tally
from batchloom.sampling.plan import Plan
from batchloom.sampling.strategy import Grouping, Job, KeyKind, Setting, Strategy, row_totals


def size(name: str, value: int, limit: int = 2**63 - 1) -> int:
    if integer(name, value) > limit:
        raise ValueError(f"{name} must be at most {limit}, but got {value}. Lower it.")
    return int(value)


def optional_size(name: str, value: int | None) -> int | None:
    return None if value is None else size(name, value)


def amount(name: str, value: float) -> float:
    """Return a number above 0, as an integer if it is whole."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, but got {value!r}. Give one above 0.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be finite and above 0, but got {value}.")
    return size(name, int(value)) if value == int(value) else float(value)


def checked_lengths(strategy: Strategy, keys: np.ndarray, *, whole: bool = False, several: bool = False) -> np.ndarray:
    """Return the keys, if the strategy can take them for lengths. `whole` ones are returned as integers."""
    name = type(strategy).__name__
    if keys.dtype == object:
        row = next((row for row, key in enumerate(keys) if not isinstance(key, int | float)), 0)
        raise TypeError(
            f"{name} needs a length per row, but the key of row {row} is {keys[row]!r:.40}. "
            "Choose another key, or use KeyBuckets."
        )
    if keys.ndim > 1 and not several:
        raise TypeError(f"{name} takes one length a row, but got {keys.shape[1]}. Give one, or use TokenBudget.")
    fractions = whole and keys.dtype.kind == "f"
    if (bad := np.nonzero((keys < 0) | (keys % 1 != 0) if fractions else keys < 0)[0]).size:
        raise ValueError(
            f"The key of row {bad[0]} is {keys[bad[0]]}, which {name} cannot take for a length. "
            f"Give {'whole ' if whole else ''}numbers of at least 0."
        )
    return keys.astype(np.int64) if fractions else keys


def check_fit(strategy: Strategy, widths: np.ndarray, limit: float, option: str, fix: str, fixing: str) -> None:
    """Refuse rows above the limit, which `option` sets. `fix` tells of the other way out, the option `fixing`."""
    if widths.max() > limit:
        over, named = np.flatnonzero(widths > limit), f" of {strategy.key!r}" if isinstance(strategy.key, str) else ""
        excess = f"{named} takes {widths[over[0]]} positions, so it cannot fit in {option}={limit}"
        long_rows = LongRows(int(over[0]), len(over), len(widths), widths.max(), excess, option, fix)
        raise OptionError(long_rows.message(f"Row {over[0]}"), fixing, long_rows)


class _InBuckets(Strategy):
    even_sizes: bool
    key_kind: KeyKind = "length"

    def _buckets(
        self, members: np.ndarray | None, counts: np.ndarray, caps: np.ndarray | int, job: Job, **more: np.ndarray
    ) -> Buckets:
        even_over = (job.batches or job.world_size) if self.even_sizes and not self.drop_last else None
        return Buckets(members, counts, caps, self.drop_last, even_over, **more)


class StandardBatches(_InBuckets):
    """Any rows may share a batch.

    Args:
        batch_size: The rows of a batch on each rank.
        drop_last: Whether to leave out the short batch.
        costliest_first: Whether to open each epoch with its largest padded batch, so that lack of memory shows at once.
        even_sizes: Whether to spread the rows evenly over the batches, instead of leaving a short one.
    """

    batch_size: int
    needs_keys = False
    keeps_order = True  # so that two ranks see what one would in batches twice the size

    def __init__(
        self, batch_size: int, *, drop_last: bool = False, costliest_first: bool = False, even_sizes: bool = False
    ) -> None:
        self.batch_size = size("batch_size", batch_size)
        self.drop_last = flag("drop_last", drop_last)
        self.costliest_first = flag("costliest_first", costliest_first)
        self.even_sizes = flag("even_sizes", even_sizes)

    def prepare(self, keys: np.ndarray, job: Job) -> Grouping:
        return self._buckets(None, np.array([len(keys)]), self.batch_size, job)


class KeyBuckets(_InBuckets):
    """All rows of a batch have the same key: a number, a string or a tuple.

    Args:
        batch_size: The most rows of a batch on each rank.
        key: A field's name or position, or a function of a sample. By default the first length that varies.
        drop_last: Whether to leave out each key's short batch.
        costliest_first: Whether to open each epoch with its largest padded batch, so that lack of memory shows at once.
        even_sizes: Whether to spread each key's rows evenly over its batches, instead of leaving a short one.
    """

    batch_size: int
    key_kind = "category"

    def __init__(
        self,
        batch_size: int,
        *,
        key: Key | None = None,
        drop_last: bool = False,
        costliest_first: bool = False,
        even_sizes: bool = False,
    ) -> None:
        self.batch_size = size("batch_size", batch_size)
        self.key = check_key(key)
        self.drop_last = flag("drop_last", drop_last)
        self.costliest_first = flag("costliest_first", costliest_first)
        self.even_sizes = flag("even_sizes", even_sizes)

    def prepare(self, keys: np.ndarray, job: Job) -> Grouping:
        codes = codes_of(keys)
        return self._buckets(sort_by(codes), np.bincount(codes), self.batch_size, job)


class _ByLength(_InBuckets, ABC):
    num_buckets: int | None
    _shortfall_cost: float

    @abstractmethod
    def _caps(self, widths: np.ndarray) -> np.ndarray:
        """Return the rows per batch in buckets of these widths."""

    def _by_widths(self, row_widths: np.ndarray, job: Job) -> Buckets:
        bucket_of_row = choose_boxes(row_widths, self.num_buckets, self._caps, self._shortfall_cost, self.even_sizes)
        members, sizes = np.lexsort((row_widths.sum(1), bucket_of_row)), np.bincount(bucket_of_row)
        widest = np.maximum.reduceat(row_widths[members], offsets_of(sizes)[:-1])
        return self._buckets(members, sizes, self._caps(widest.sum(1)), job)

    def _by_width(self, row_widths: np.ndarray, job: Job) -> Buckets:
        if row_widths.ndim > 1:
            return self._by_widths(row_widths, job)
        widths, counts = tally(row_widths)
        edges = choose_edges(widths, counts, self.num_buckets, self._caps, self._shortfall_cost)
        if self.even_sizes:  # rows that could pair must not share a bucket with those that cannot
            edges = np.union1d(edges, np.flatnonzero(self._caps(widths) > 1)[-1:])
        sizes, caps = np.diff(counts.cumsum()[edges], prepend=0), self._caps(widths[edges])
        if self.even_sizes:
            three_fit = len(row_widths) > 2 and self._caps(widths[counts.cumsum().searchsorted([3])])[0] > 2
            sizes, caps = without_lone_rows(sizes, caps, three_fit)
            return self._buckets(sort_by(codes_of(row_widths)), sizes, caps, job, sort_keys=row_widths)
        return self._buckets(sort_by(places_among(widths[edges], row_widths)), sizes, caps, job, sort_keys=row_widths)


class LengthBuckets(_ByLength):
    """Rows of similar length share a batch.

    Args:
        batch_size: The most rows of a batch on each rank.
        num_buckets: More pad less and mix less. None means at most 30, and fewer so that each holds two full batches.
            With a tuple of keys, it means 30 for each.
        key: A field's name or position, or a function of a sample. By default the first length that varies. With
            a tuple of keys, the rows of a batch are similar in each.
        drop_last: Whether to leave out each bucket's short batch.
        costliest_first: Whether to open each epoch with its largest padded batch, so that lack of memory shows at once.
        even_sizes: Whether to spread each bucket's rows evenly over its batches, and leave no row alone in one.
    """

    batch_size: int
    _shortfall_cost = 1e18

    def __init__(
        self,
        batch_size: int,
        *,
        num_buckets: int | None = None,
        key: Key | None = None,
        drop_last: bool = False,
        costliest_first: bool = False,
        even_sizes: bool = False,
    ) -> None:
        self.batch_size = size("batch_size", batch_size)
        self.num_buckets = optional_size("num_buckets", num_buckets)
        self.key = check_key(key)
        self.drop_last = flag("drop_last", drop_last)
        self.costliest_first = flag("costliest_first", costliest_first)
        self.even_sizes = flag("even_sizes", even_sizes)

    def _caps(self, widths: np.ndarray) -> np.ndarray:
        return np.full(len(widths), self.batch_size)

    def prepare(self, keys: np.ndarray, job: Job) -> Grouping:
        return self._by_width(checked_lengths(self, keys, several=True), job)


class TokenBudget(_ByLength):
    """Rows of similar length share a batch, as many as fit a budget.

    Args:
        max_tokens: The most that a batch's rows times their padded length may be, on each rank. It is in the unit of
            the keys, and both may be fractions, such as seconds.
        batch_size: A limit on the rows as well.
        num_buckets: More pad less and mix less. None means at most 30, and fewer on small data.
        round_to: Counts lengths rounded up to a multiple. A loader adds its collate's by itself.
        key: A field's name or position, or a function of a sample. By default the first length that varies. With
            a tuple of keys, the budget is for the sum of those fields' padded sizes.
        quadratic: With a number n, a row of padded length L costs L + L²/n, as under attention. That goes for the
            budget and for balancing ranks.
        costliest_first: Whether to open each epoch with its largest padded batch, so that lack of memory shows at once.
        even_sizes: Whether to spread each bucket's rows evenly over its batches, and leave no row alone in one.

    >>> from batchloom import PlanSampler
    >>> list(PlanSampler(TokenBudget(4.5, num_buckets=2), [1.5, 4.25, 1.25, 1.5]))
    [[2, 0, 3], [1]]
    """

    key_kind = "size"
    sizes = ("max_tokens", "batch_size")
    # Finite, or one very long row would force thousands of short ones into its bucket, one to a batch.
    _shortfall_cost = 4.0

    def __init__(
        self,
        max_tokens: float,
        *,
        batch_size: int | None = None,
        num_buckets: int | None = None,
        round_to: int | None = None,
        key: Key | None = None,
        quadratic: float | None = None,
        costliest_first: bool = False,
        even_sizes: bool = False,
    ) -> None:
        self.max_tokens = amount("max_tokens", max_tokens)
        self.batch_size = optional_size("batch_size", batch_size)
        self.num_buckets = optional_size("num_buckets", num_buckets)
        self.round_to = optional_size("round_to", round_to)
        self.key = check_key(key)
        self.quadratic = None if quadratic is None else amount("quadratic", quadratic)
        self.costliest_first = flag("costliest_first", costliest_first)
        self.even_sizes = flag("even_sizes", even_sizes)

    @property
    def budget(self) -> float:
        return self.max_tokens

    def _caps(self, widths: np.ndarray) -> np.ndarray:
        widths = np.where(widths > 0, widths, 1)  # or any number of empty rows would share a batch
        rows = self.max_tokens // widths
        if rows.dtype.kind == "f":  # 1.0 // 0.1 is 9, although 10 * 0.1 is 1.0
            rows = (rows + ((rows + 1) * widths <= self.max_tokens)).clip(max=2.0**62).astype(np.int64)
        return rows.clip(1, self.batch_size)  # two rows may each fit, but not together

    def _rounded(self, lengths: np.ndarray) -> np.ndarray:
        return round_up(round_up(lengths, self.round_to), self.collate_multiple)

    def _row_costs(self, lengths: np.ndarray) -> np.ndarray:
        padded = self._rounded(lengths)
        return padded if self.quadratic is None else padded + np.square(padded, dtype=np.float64) / self.quadratic

    def prepare(self, keys: np.ndarray, job: Job) -> Grouping:
        lengths = checked_lengths(self, keys, several=True)
        if lengths.dtype.kind == "f" and lengths.max() < 2**53 and not (lengths % 1).any():
            lengths = lengths.astype(np.int64)
        costs = self._row_costs(lengths)
        fix = "truncate the rows with the collate's max_length. Keys that are not a field's lengths are not cut by it"
        check_fit(self, row_totals(costs), self.max_tokens, "max_tokens", fix, "max_length")
        return self._by_width(costs, job)

    def costs(self, plan: Plan, lengths: np.ndarray) -> np.ndarray:
        return plan.sizes * row_totals(self._row_costs(plan.maxima(lengths)))

    def positions(self, plan: Plan, lengths: np.ndarray) -> np.ndarray:
        return plan.sizes * row_totals(self._rounded(plan.maxima(lengths)))

    def folded_costs(self, plan: Plan, lengths: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        if self.quadratic is None:
            return super().folded_costs(plan, lengths, sizes)
        return sizes * (1 + self._rounded(plan.maxima(lengths)) / self.quadratic)  # attention spans a whole line

    def bind(self, setting: Setting) -> Self:
        multiple = None if setting.round_to is None else np.lcm(self.round_to or 1, setting.round_to)
        if multiple is None or multiple.ndim:
            return super().bind(setting._replace(round_to=multiple))
        # One multiple becomes the option, which is how checkpoints hold it.
        return super().bind(setting._replace(round_to=None)).replace(round_to=int(multiple))
