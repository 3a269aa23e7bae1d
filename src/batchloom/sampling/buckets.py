"""Buckets of rows, cut into batches once for all epochs, so that the batch count never changes."""

from itertools import pairwise

import numpy as np
import torch

from batchloom._shuffle import shuffled_rows
from batchloom._spans import in_blocks, index_type, offsets_of, positions, runs_in_blocks
from batchloom.sampling.keys import codes_of
from batchloom.sampling.plan import Plan
from batchloom.sampling.search import Search
from batchloom.sampling.strategy import Grouping

_LONG_RUN = 4096  # below this, starting a torch generator costs more than it saves


def sort_by(codes: np.ndarray) -> np.ndarray:
    """Return the rows in the order of their codes. numpy sorts narrow integers in linear time."""
    kinds, blocks = int(codes.max()) + 1, in_blocks(len(codes))
    codes = codes.astype(np.min_scalar_type(kinds - 1), copy=False)
    if len(blocks) == 1 or kinds > 2**16:
        return np.argsort(codes, kind="stable").astype(index_type(len(codes)))
    # A sort of all rows at once would take 16 bytes for each.
    counts = [np.bincount(codes[block], minlength=kinds) for block in blocks]
    rows, free = np.empty(len(codes), dtype=index_type(len(codes))), offsets_of(sum(counts))[:-1]
    for block, count in zip(blocks, counts, strict=True):
        rows[positions(free, count)] = np.argsort(codes[block], kind="stable") + block.start
        free += count
    return rows


def take_in_place(values: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Replace each entry of `index` by the value that it numbers."""
    for block in in_blocks(len(index)):
        index[block] = values.take(index[block])
    return index


def permutation(count: int, rng: np.random.Generator) -> np.ndarray:
    return shuffled_rows(count, torch.Generator("cpu").manual_seed(int(rng.integers(2**32))))


def shuffle_within(members: np.ndarray, offsets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a copy with each run shuffled in itself."""
    order = members.copy()
    for start, stop in pairwise(offsets.tolist()):
        if stop - start > _LONG_RUN:
            order[start:stop] = take_in_place(members[start:stop], permutation(stop - start, rng))
        elif stop - start > 1:
            rng.shuffle(order[start:stop])
    return order


def without_lone_rows(counts: np.ndarray, caps: np.ndarray, three_fit: bool) -> tuple[np.ndarray, np.ndarray]:
    """Move the edges of buckets of rising width so that none has to leave a row alone. Return their counts and caps.

    `three_fit` says whether the three shortest rows may share a batch.
    """
    counts = counts.copy()
    for bucket in range(len(counts) - 1, 0, -1):
        odd_pair = caps[bucket] == 2 and counts[bucket] % 2
        if odd_pair or (counts[bucket] == 1 and caps[bucket] > 1):  # a row of the bucket below always fits
            counts[bucket] += 1
            counts[bucket - 1] -= 1
    above = np.flatnonzero(counts[1:]) + 1
    if counts[0] == 1 and len(above) and caps[above[0]] > 1:
        counts[0], counts[above[0]] = 0, counts[above[0]] + 1
    counts, caps = counts[counts > 0], caps[counts > 0]
    if three_fit and caps[0] == 2 and counts[0] % 2 and counts[0] > 1:
        counts, caps = np.append([3, counts[0] - 3], counts[1:]), np.append(3, caps)
    return counts[counts > 0], caps[counts > 0]


def _even_sizes(counts: np.ndarray, batches: np.ndarray, multiple: int) -> np.ndarray:
    """Spread each bucket over its batches, with further ones where those are largest, to reach a multiple of ranks."""
    batches = batches.copy()
    for _ in range(-batches.sum() % multiple):
        if (after := counts / (batches + 1)).max() >= 2:
            batches[after.argmax()] += 1
    short, longer = np.divmod(counts, batches)
    return short.repeat(batches) + (positions(0, batches) < longer.repeat(batches))


class Buckets(Grouping):
    """Rows share a batch only within a bucket. Each bucket is cut into full batches and one remainder.

    `members` lists the rows bucket after bucket (None means 0, 1, 2...), and `caps` is each one's rows per batch.
    With `even_over` ranks, a bucket's batches differ by at most one row instead. Without a shuffle, a bucket's rows
    go in the order of `sort_keys`.
    """

    batches: int
    draws = True

    def __init__(
        self,
        members: np.ndarray | None,
        counts: np.ndarray,
        caps: np.ndarray | int,
        drop_last: bool,
        even_over: int | None = None,
        sort_keys: np.ndarray | None = None,
    ) -> None:
        self.members, self.counts, self.sort_keys = members, counts, sort_keys
        self.offsets = offsets_of(counts)
        self.caps = np.broadcast_to(caps, counts.shape)
        self.drop_last = drop_last
        full, rest = np.divmod(counts, self.caps)
        per_bucket = full + (rest > 0)
        short = (per_bucket.cumsum() - 1)[rest > 0]
        if even_over is None:
            sizes = self.caps.repeat(per_bucket)
            sizes[short] = rest[rest > 0]
        else:
            sizes = _even_sizes(counts, per_bucket, even_over)
        self.bounds = offsets_of(sizes)
        self.kept = np.delete(np.arange(len(sizes)), short if drop_last else [])
        self.batches = len(self.kept)

    def _members(self) -> np.ndarray:
        return np.arange(self.offsets[-1], dtype=index_type(self.offsets[-1])) if self.members is None else self.members

    def plan(self, rng: np.random.Generator | None, epoch: int = 0) -> Plan:
        if rng is None:
            order = self._members() if self.sort_keys is None else sort_by(codes_of(self.sort_keys))
        elif self.members is None:
            order = permutation(int(self.offsets[-1]), rng)
        else:
            order = shuffle_within(self.members, self.offsets, rng)
        if len(self.counts) == 1:  # the batches are in random order already, and the short one stays last
            return Plan(order, self.bounds).first(self.batches)
        return Plan(order, self.bounds).select(self.kept if rng is None else rng.permutation(self.kept))

    def draw(self, rng: np.random.Generator, weights: np.ndarray, batches: int) -> Plan:
        members = self._members()
        weights, offsets = weights if self.members is None else weights[members], self.offsets
        if not (drawable := weights > 0).all():
            members, weights, offsets = members[drawable], weights[drawable], offsets_of(drawable)[offsets]
        reach = np.zeros(len(weights) + 1)
        weights.cumsum(out=reach[1:])
        masses, caps = np.diff(reach[offsets]), np.minimum(self.caps, self.offsets[-1])
        # Dividing by the rows per batch keeps a row's chance in proportion to its weight, whatever its bucket.
        chances = masses / caps
        chosen = rng.choice(len(masses), batches, p=chances / chances.sum())
        bounds, search = offsets_of(caps[chosen]), Search(reach)
        order = np.empty(bounds[-1], dtype=members.dtype)
        for start, stop in runs_in_blocks(bounds):
            buckets = chosen[start:stop].repeat(caps[chosen[start:stop]])
            first, last = offsets[buckets], offsets[buckets + 1] - 1
            places = search.count_up_to(reach[first] + rng.random(len(buckets)) * masses[buckets]) - 1
            order[bounds[start] : bounds[stop]] = members.take(places.clip(first, last))
        return Plan(order, bounds)

    def widest(self, lengths: np.ndarray) -> np.ndarray:
        """Return the length of each bucket's longest row."""
        return np.maximum.reduceat(lengths[self._members()], self.offsets[:-1])

    def unreachable(self) -> int:
        return int(self.counts[self.counts < self.caps].sum()) if self.drop_last else 0
