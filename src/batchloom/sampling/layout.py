"""Layouts: what a strategy fixes once for all epochs, so that the batch count never changes."""

from abc import ABC, abstractmethod
from itertools import pairwise

import numpy as np
import torch

from batchloom._shuffle import shuffled_rows
from batchloom._spans import offsets_of
from batchloom.sampling.plan import Plan

_LONG_RUN = 4096  # below this, starting a torch generator costs more than it saves


class Layout(ABC):
    batches: int

    @abstractmethod
    def plan(self, rng: np.random.Generator | None) -> Plan:
        """Return an epoch without replacement: shuffled by `rng`, or always the same."""

    @abstractmethod
    def draw(self, rng: np.random.Generator, weights: np.ndarray, batches: int) -> Plan:
        """Return so many batches of rows drawn by weight, with replacement."""

    def unreachable(self) -> int:
        """Return how many rows no shuffle can bring into a batch."""
        return 0


def sort_by(codes: np.ndarray) -> np.ndarray:
    """Return the rows in the order of their codes. numpy sorts narrow integers in linear time."""
    return np.argsort(codes.astype(np.min_scalar_type(codes.max()), copy=False), kind="stable")


def permutation(count: int, rng: np.random.Generator) -> np.ndarray:
    return shuffled_rows(count, torch.Generator("cpu").manual_seed(int(rng.integers(2**32))))


def shuffle_within(members: np.ndarray, offsets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a copy with each run shuffled in itself."""
    order = members.copy()
    for start, stop in pairwise(offsets.tolist()):
        if stop - start > _LONG_RUN:
            members[start:stop].take(permutation(stop - start, rng), out=order[start:stop], mode="wrap")
        elif stop - start > 1:
            rng.shuffle(order[start:stop])
    return order


class Buckets(Layout):
    """Rows share a batch only within a bucket. Each bucket is cut into full batches and one remainder.

    `members` lists the rows bucket after bucket (None means 0, 1, 2...), and `caps` is each one's rows per batch.
    Without a shuffle, a bucket's rows go in the order of `sort_keys`.
    """

    def __init__(
        self,
        members: np.ndarray | None,
        counts: np.ndarray,
        caps: np.ndarray | int,
        drop_last: bool,
        sort_keys: np.ndarray | None = None,
    ) -> None:
        self.members, self.counts, self.sort_keys = members, counts, sort_keys
        self.offsets = offsets_of(counts)
        self.caps = np.broadcast_to(caps, counts.shape)
        self.drop_last = drop_last
        full, rest = np.divmod(counts, self.caps)
        per_bucket = full + (rest > 0)
        sizes = self.caps.repeat(per_bucket)
        short = (per_bucket.cumsum() - 1)[rest > 0]
        sizes[short] = rest[rest > 0]
        self.bounds = offsets_of(sizes)
        self.kept = np.delete(np.arange(len(sizes)), short if drop_last else [])
        self.batches = len(self.kept)

    def _members(self) -> np.ndarray:
        return np.arange(self.offsets[-1]) if self.members is None else self.members

    def plan(self, rng: np.random.Generator | None) -> Plan:
        if rng is None:
            order = self._members() if self.sort_keys is None else sort_by(self.sort_keys)
        elif self.members is None:
            order = permutation(int(self.offsets[-1]), rng)
        else:
            order = shuffle_within(self.members, self.offsets, rng)
        if len(self.counts) == 1:  # the batches are in random order already, and the short one stays last
            bounds = self.bounds[: self.batches + 1]
            return Plan(order[: bounds[-1]], bounds)
        return Plan(order, self.bounds).select(self.kept if rng is None else rng.permutation(self.kept))

    def draw(self, rng: np.random.Generator, weights: np.ndarray, batches: int) -> Plan:
        members = self._members()
        drawable = weights[members] > 0
        members, offsets = members[drawable], offsets_of(drawable)[self.offsets]
        reach = np.concatenate(([0], weights[members].cumsum()))
        masses, caps = np.diff(reach[offsets]), np.minimum(self.caps, self.offsets[-1])
        # Dividing by the rows per batch keeps a row's chance in proportion to its weight, whatever its bucket.
        chances = masses / caps
        chosen = rng.choice(len(masses), batches, p=chances / chances.sum())
        buckets = chosen.repeat(caps[chosen])
        first, last = offsets[buckets], offsets[buckets + 1] - 1
        places = reach.searchsorted(reach[first] + rng.random(len(buckets)) * masses[buckets], "right") - 1
        return Plan(members[places.clip(first, last)], offsets_of(caps[chosen]))

    def unreachable(self) -> int:
        return int(self.counts[self.counts < self.caps].sum()) if self.drop_last else 0
