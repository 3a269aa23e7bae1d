"""Strategies: which rows may share a batch. They hold options and no data."""

from abc import ABC, abstractmethod

import numpy as np

from batchloom._checks import OptionError, flag, integer
from batchloom._options import Options
from batchloom._spans import round_up
from batchloom.sampling.edges import choose_edges
from batchloom.sampling.keys import Key, check_key, codes_of, histogram
from batchloom.sampling.layout import Buckets, Layout, sort_by
from batchloom.sampling.plan import Plan


def size(name: str, value: int, limit: int = 2**63 - 1) -> int:
    if integer(name, value) > limit:
        raise ValueError(f"{name} must be at most {limit}, but got {value}. Lower it.")
    return int(value)


def _optional_size(name: str, value: int | None) -> int | None:
    return None if value is None else size(name, value)


class Strategy(Options, ABC):
    """Every strategy takes `costliest_first`, which opens each epoch with its largest padded batch."""

    batch_size: int | None
    key: Key | None = None
    drop_last = False
    costliest_first = False

    @abstractmethod
    def _layout(self, keys: np.ndarray) -> Layout:
        """Check the keys, and fix what all epochs share."""

    def _costs(self, plan: Plan, lengths: np.ndarray) -> np.ndarray:
        """Return each batch's padded size."""
        return plan.sizes * plan.maxima(lengths)

    def _check_lengths(self, keys: np.ndarray, *, whole: bool) -> np.ndarray:
        if keys.dtype == object:
            row = next((row for row, key in enumerate(keys) if not isinstance(key, int | float)), 0)
            raise TypeError(
                f"{type(self).__name__} needs a length per row, but the key of row {row} is {keys[row]!r:.40}. "
                "Choose another key, or use KeyBuckets."
            )
        fractions = whole and keys.dtype.kind == "f"
        if (bad := np.flatnonzero((keys < 0) | (keys % 1 != 0) if fractions else keys < 0)).size:
            raise ValueError(
                f"The key of row {bad[0]} is {keys[bad[0]]}, which {type(self).__name__} cannot take for a length. "
                f"Give {'whole ' if whole else ''}numbers of at least 0."
            )
        return keys.astype(np.int64) if fractions else keys

    def _check_fit(self, widths: np.ndarray, limit: int, option: str) -> None:
        if widths.max() > limit:
            over, named = np.flatnonzero(widths > limit), f" of {self.key!r}" if isinstance(self.key, str) else ""
            raise OptionError(
                f"Row {over[0]}{named} takes {widths[over[0]]} positions, so it cannot fit in {option}={limit} "
                f"({len(over)} of {len(widths)} rows cannot). Raise {option} to at least {widths.max()}, or truncate "
                "the rows, as Pad(max_length=...) does.",
                "max_length",
            )


class StandardBatches(Strategy):
    """Any rows may share a batch."""

    batch_size: int

    def __init__(self, batch_size: int, *, drop_last: bool = False, costliest_first: bool = False) -> None:
        self.batch_size = size("batch_size", batch_size)
        self.drop_last = flag("drop_last", drop_last)
        self.costliest_first = flag("costliest_first", costliest_first)

    def _layout(self, keys: np.ndarray) -> Layout:
        return Buckets(None, np.array([len(keys)]), self.batch_size, self.drop_last)


class KeyBuckets(Strategy):
    """All rows of a batch have the same key: a number, a string or a tuple."""

    batch_size: int

    def __init__(
        self, batch_size: int, *, key: Key | None = None, drop_last: bool = False, costliest_first: bool = False
    ) -> None:
        self.batch_size = size("batch_size", batch_size)
        self.key = check_key(key)
        self.drop_last = flag("drop_last", drop_last)
        self.costliest_first = flag("costliest_first", costliest_first)

    def _layout(self, keys: np.ndarray) -> Layout:
        codes = codes_of(keys)
        return Buckets(sort_by(codes), np.bincount(codes), self.batch_size, self.drop_last)


class _ByLength(Strategy):
    num_buckets: int | None
    _shortfall_cost: float

    @abstractmethod
    def _caps(self, widths: np.ndarray) -> np.ndarray:
        """Return the rows per batch in buckets of these widths."""

    def _buckets(self, row_widths: np.ndarray) -> Buckets:
        widths, counts, places = histogram(row_widths)
        edges = choose_edges(widths, counts, self.num_buckets, self._caps, self._shortfall_cost)
        bucket_of_width = edges.searchsorted(np.arange(len(widths))).astype(np.min_scalar_type(len(edges)))
        members, sizes = sort_by(bucket_of_width.take(places)), np.diff(counts.cumsum()[edges], prepend=0)
        return Buckets(members, sizes, self._caps(widths[edges]), self.drop_last, sort_keys=places)


class LengthBuckets(_ByLength):
    """Rows of similar length share a batch.

    `num_buckets=None` means at most 30, and fewer where needed so that each holds two full batches.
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
    ) -> None:
        self.batch_size = size("batch_size", batch_size)
        self.num_buckets = _optional_size("num_buckets", num_buckets)
        self.key = check_key(key)
        self.drop_last = flag("drop_last", drop_last)
        self.costliest_first = flag("costliest_first", costliest_first)

    def _caps(self, widths: np.ndarray) -> np.ndarray:
        return np.full(len(widths), self.batch_size)

    def _layout(self, keys: np.ndarray) -> Layout:
        return self._buckets(self._check_lengths(keys, whole=False))


class TokenBudget(_ByLength):
    """Rows times their padded length never exceeds `max_tokens`, nor the rows `batch_size`."""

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
    ) -> None:
        self.max_tokens = size("max_tokens", max_tokens)
        self.batch_size = _optional_size("batch_size", batch_size)
        self.num_buckets = _optional_size("num_buckets", num_buckets)
        self.round_to = _optional_size("round_to", round_to)
        self.key = check_key(key)
        self.costliest_first = flag("costliest_first", costliest_first)

    def _caps(self, widths: np.ndarray) -> np.ndarray:
        return np.minimum(self.max_tokens // np.maximum(widths, 1), self.batch_size or self.max_tokens)

    def _layout(self, keys: np.ndarray) -> Layout:
        widths = round_up(self._check_lengths(keys, whole=True), self.round_to)
        self._check_fit(widths, self.max_tokens, "max_tokens")
        return self._buckets(widths)

    def _costs(self, plan: Plan, lengths: np.ndarray) -> np.ndarray:
        return plan.sizes * round_up(plan.maxima(lengths), self.round_to)
