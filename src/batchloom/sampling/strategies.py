"""The strategies that put rows into buckets, and the checks that all strategies share."""

import math
from abc import ABC, abstractmethod
from typing import Self

import numpy as np

from batchloom._checks import OptionError, flag, integer
from batchloom._spans import round_up
from batchloom.sampling.buckets import Buckets, sort_by, without_lone_rows
from batchloom.sampling.edges import choose_edges
from batchloom.sampling.keys import Key, check_key, codes_of, histogram
from batchloom.sampling.plan import Plan
from batchloom.sampling.strategy import Grouping, Job, Strategy


def size(name: str, value: int, limit: int = 2**63 - 1) -> int:
    if integer(name, value) > limit:
        raise ValueError(f"{name} must be at most {limit}, but got {value}. Lower it.")
    return int(value)


def optional_size(name: str, value: int | None) -> int | None:
    return None if value is None else size(name, value)


def checked_lengths(strategy: Strategy, keys: np.ndarray, *, whole: bool) -> np.ndarray:
    if keys.dtype == object:
        row = next((row for row, key in enumerate(keys) if not isinstance(key, int | float)), 0)
        raise TypeError(
            f"{type(strategy).__name__} needs a length per row, but the key of row {row} is {keys[row]!r:.40}. "
            "Choose another key, or use KeyBuckets."
        )
    fractions = whole and keys.dtype.kind == "f"
    if (bad := np.flatnonzero((keys < 0) | (keys % 1 != 0) if fractions else keys < 0)).size:
        raise ValueError(
            f"The key of row {bad[0]} is {keys[bad[0]]}, which {type(strategy).__name__} cannot take for a length. "
            f"Give {'whole ' if whole else ''}numbers of at least 0."
        )
    return keys.astype(np.int64) if fractions else keys


def check_fit(strategy: Strategy, widths: np.ndarray, limit: int, option: str) -> None:
    if widths.max() > limit:
        over, named = np.flatnonzero(widths > limit), f" of {strategy.key!r}" if isinstance(strategy.key, str) else ""
        raise OptionError(
            f"Row {over[0]}{named} takes {widths[over[0]]} positions, so it cannot fit in {option}={limit} "
            f"({len(over)} of {len(widths)} rows cannot). Raise {option} to at least {widths.max()}, or truncate "
            "the rows, as Pad(max_length=...) does.",
            "max_length",
        )


class _InBuckets(Strategy):
    even_sizes: bool

    def _buckets(
        self, members: np.ndarray | None, counts: np.ndarray, caps: np.ndarray | int, job: Job, **more: np.ndarray
    ) -> Buckets:
        even_over = job.world_size if self.even_sizes and not self.drop_last else None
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
        key: A field's name or position, or a function of a sample. By default the length of the first sequence.
        drop_last: Whether to leave out each key's short batch.
        costliest_first: Whether to open each epoch with its largest padded batch, so that lack of memory shows at once.
        even_sizes: Whether to spread each key's rows evenly over its batches, instead of leaving a short one.
    """

    batch_size: int
    matches_keys = True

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

    def _by_width(self, row_widths: np.ndarray, job: Job) -> Buckets:
        widths, counts, places = histogram(row_widths)
        edges = choose_edges(widths, counts, self.num_buckets, self._caps, self._shortfall_cost)
        if self.even_sizes:  # rows that could pair must not share a bucket with those that cannot
            edges = np.union1d(edges, np.flatnonzero(self._caps(widths) > 1)[-1:])
        sizes, caps = np.diff(counts.cumsum()[edges], prepend=0), self._caps(widths[edges])
        if self.even_sizes:
            return self._buckets(sort_by(places), *without_lone_rows(sizes, caps), job, sort_keys=places)
        bucket_of_width = edges.searchsorted(np.arange(len(widths))).astype(np.min_scalar_type(len(edges)))
        return self._buckets(sort_by(bucket_of_width.take(places)), sizes, caps, job, sort_keys=places)


class LengthBuckets(_ByLength):
    """Rows of similar length share a batch.

    Args:
        batch_size: The most rows of a batch on each rank.
        num_buckets: More pad less and mix less. None means at most 30, and fewer so that each holds two full batches.
        key: A field's name or position, or a function of a sample. By default the length of the first sequence.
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
        return self._by_width(checked_lengths(self, keys, whole=False), job)


class TokenBudget(_ByLength):
    """Rows of similar length share a batch, as many as fit a budget.

    Args:
        max_tokens: The most that a batch's rows times their padded length may be, on each rank.
        batch_size: A limit on the rows as well.
        num_buckets: More pad less and mix less. None means at most 30, and fewer on small data.
        round_to: Counts lengths rounded up to a multiple. A loader adds its collate's by itself.
        key: A field's name or position, or a function of a sample. By default the length of the first sequence.
        costliest_first: Whether to open each epoch with its largest padded batch, so that lack of memory shows at once.
        even_sizes: Whether to spread each bucket's rows evenly over its batches, and leave no row alone in one.
    """

    budgets_keys = True
    sizes = ("max_tokens", "batch_size")
    # Finite, or one very long row would force thousands of short ones into its bucket, one to a batch.
    _shortfall_cost = 4.0

    def __init__(
        self,
        max_tokens: int,
        *,
        batch_size: int | None = None,
        num_buckets: int | None = None,
        round_to: int | None = None,
        key: Key | None = None,
        costliest_first: bool = False,
        even_sizes: bool = False,
    ) -> None:
        self.max_tokens = size("max_tokens", max_tokens)
        self.batch_size = optional_size("batch_size", batch_size)
        self.num_buckets = optional_size("num_buckets", num_buckets)
        self.round_to = optional_size("round_to", round_to)
        self.key = check_key(key)
        self.costliest_first = flag("costliest_first", costliest_first)
        self.even_sizes = flag("even_sizes", even_sizes)

    def _caps(self, widths: np.ndarray) -> np.ndarray:
        return np.minimum(self.max_tokens // np.maximum(widths, 1), self.batch_size or self.max_tokens)

    def prepare(self, keys: np.ndarray, job: Job) -> Grouping:
        widths = round_up(checked_lengths(self, keys, whole=True), self.round_to)
        check_fit(self, widths, self.max_tokens, "max_tokens")
        return self._by_width(widths, job)

    def costs(self, plan: Plan, lengths: np.ndarray) -> np.ndarray:
        return plan.sizes * round_up(plan.maxima(lengths), self.round_to)

    def for_collate(self, padded: bool, round_to: int | None) -> Self:
        return self if round_to is None else self.replace(round_to=math.lcm(self.round_to or 1, round_to))
