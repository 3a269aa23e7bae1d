"""Sequence packing: rows laid end to end in packs of one length."""

from bisect import bisect_left, bisect_right
from collections import Counter
from typing import Literal, get_args

import numpy as np

from batchloom._checks import OptionError, flag
from batchloom._spans import in_blocks, offsets_of, positions
from batchloom.sampling.buckets import shuffle_within, sort_by, take_in_place
from batchloom.sampling.keys import Key, check_key, histogram
from batchloom.sampling.plan import Plan
from batchloom.sampling.search import draw_rows
from batchloom.sampling.strategies import check_fit, checked_lengths, size
from batchloom.sampling.strategy import Grouping, Job, Pieces, Strategy

MAX_PACK_LENGTH = 2**31 - 1
# Without a limit, the time would grow with the square of the number of distinct lengths.
_PAIRS_TRIED = 512

Overflow = Literal["refuse", "truncate", "split"]


class Packing(Strategy):
    """A batch holds the rows of `batch_size` packs of `pack_length` positions.

    The `Pack` collate lays the rows out; loaders use it unless told otherwise.

    Args:
        pack_length: The positions of a pack.
        batch_size: The packs of a batch on each rank.
        key: A field's name or position, or a function of a sample. By default the first length that varies.
        costliest_first: Whether to open each epoch with a full batch, so that lack of memory shows at once.
        overflow: What becomes of a row that is longer than a pack. "truncate" keeps its start, and the report counts
            what is lost. "split" makes further rows of the rest, which repeat the fields that are not cut.

    >>> from batchloom import DatasetLoader
    >>> [batch["ids"].tolist() for batch in DatasetLoader([{"ids": [1, 2, 3, 4, 5]}], Packing(3, overflow="split"))]
    [[[1, 2, 3]], [[4, 5, 0]]]
    """

    batch_size: int
    pack_length: int
    key_kind = "length"
    sizes = ("pack_length", "batch_size")

    def __init__(
        self,
        pack_length: int,
        *,
        batch_size: int = 1,
        key: Key | None = None,
        costliest_first: bool = False,
        overflow: Overflow = "refuse",
    ) -> None:
        self.pack_length = size("pack_length", pack_length, MAX_PACK_LENGTH)
        self.batch_size = size("batch_size", batch_size)
        self.key = check_key(key, several=False)
        self.costliest_first = flag("costliest_first", costliest_first)
        if overflow not in get_args(Overflow):
            raise OptionError(f'overflow is {overflow!r}. Give "refuse", "truncate" or "split".', "overflow")
        self.overflow = overflow

    def kept(self, lengths: np.ndarray) -> np.ndarray:
        cuts = self.overflow == "truncate" and lengths.max() > self.pack_length
        return np.minimum(lengths, self.pack_length) if cuts else lengths

    def pieces(self, keys: np.ndarray) -> Pieces | None:
        if self.overflow == "refuse" or (lengths := checked_lengths(self, keys, whole=True)).max() <= self.pack_length:
            return None
        long = np.flatnonzero((lengths > self.pack_length) & (self.overflow == "split"))
        further = (lengths[long].astype(np.int64) - 1) // self.pack_length
        rows = np.append(np.arange(len(lengths)), long.repeat(further))
        starts = np.append(np.zeros(len(lengths), dtype=np.int64), positions(1, further) * self.pack_length)
        return Pieces(rows, starts, np.minimum(lengths[rows] - starts, self.pack_length))

    def prepare(self, keys: np.ndarray, job: Job) -> Grouping:
        lengths = self.kept(checked_lengths(self, keys, whole=True))
        fix = 'give Packing overflow="truncate", which cuts such rows, or overflow="split", which loses nothing'
        if self.overflow == "split":
            fix = "use a loader or DataModule: a PlanSampler has only the rows' numbers, and cannot split them"
        check_fit(self, lengths, self.pack_length, "pack_length", fix, "overflow")
        return Packs(lengths, self.pack_length, self.batch_size)

    def costs(self, plan: Plan, lengths: np.ndarray) -> np.ndarray:
        if self.batch_size == 1:
            return np.full(len(plan), self.pack_length)
        packs = [_count_packs(*block, self.pack_length) for block in plan.blocks_of(self.kept(lengths))]
        return np.concatenate(packs) * self.pack_length

    positions = costs


class Packs(Grouping):
    """The lengths in each pack are fixed. Each epoch, rows of equal length trade places, and packs trade batches."""

    draws = True

    def __init__(self, lengths: np.ndarray, pack_length: int, batch_size: int) -> None:
        self.lengths, self.pack_length, self.batch_size = lengths, pack_length, batch_size
        distinct, counts, places = histogram(lengths)
        self.members, self.offsets = sort_by(places), offsets_of(counts)
        del places
        slots, sizes = _fill_packs(distinct, counts, pack_length)
        # The n-th slot of a length takes the n-th member of that length.
        self.slots, by_length = Plan(np.empty_like(self.members), offsets_of(sizes)), sort_by(slots)
        for block in in_blocks(len(slots)):
            self.slots.order[by_length[block]] = np.arange(block.start, block.stop)
        self.batches = -(-len(sizes) // batch_size)

    def _batched(self, rows: np.ndarray, packs: np.ndarray) -> Plan:
        slots = self.slots.select(packs)
        return Plan(take_in_place(rows, slots.order), np.append(slots.bounds[: -1 : self.batch_size], slots.bounds[-1]))

    def plan(self, rng: np.random.Generator | None, epoch: int = 0) -> Plan:
        if rng is None:
            return self._batched(self.members, np.arange(len(self.slots)))
        return self._batched(shuffle_within(self.members, self.offsets, rng), rng.permutation(len(self.slots)))

    def draw(self, rng: np.random.Generator, weights: np.ndarray, batches: int) -> Plan:
        # Drawn rows need more or fewer packs than an epoch has. Picking among the packs evenly keeps the proportions.
        rows = draw_rows(weights, rng)
        drawn = Packs(self.lengths[rows], self.pack_length, self.batch_size)
        packs = np.resize(rng.permutation(len(drawn.slots)), batches * min(self.batch_size, len(self.slots)))
        drawn.batch_size = len(packs) // batches
        return drawn._batched(rows[drawn.members], packs)


def _count_packs(lengths: np.ndarray, starts: np.ndarray, capacity: int) -> np.ndarray:
    """Return how many packs the rows of each batch fill in order. All batches take their next pack at once."""
    offsets, stops = offsets_of(lengths), np.append(starts[1:], len(lengths))
    packs, unfinished = np.zeros(len(starts), dtype=np.int64), np.arange(len(starts))
    while len(unfinished):
        packs[unfinished] += 1
        starts = offsets.searchsorted(offsets[starts] + capacity, "right") - 1
        more = starts < stops[unfinished]
        starts, unfinished = starts[more], unfinished[more]
    return packs


def _fill_packs(lengths: np.ndarray, counts: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the slots of all packs, as places among the distinct `lengths`, and each pack's slot count.

    This works on the histogram: it builds one pack from the longest rows, and repeats it while the rows last.
    """
    stock = dict(zip(lengths.tolist(), counts.tolist(), strict=True))
    empty, stocked = stock.pop(0, 0), list(stock)
    place_of, dtype = {length: place for place, length in enumerate(lengths.tolist())}, np.min_scalar_type(len(lengths))
    slots, used = np.empty(counts.sum() - empty, dtype=dtype), 0
    sizes: list[int] = []
    while stock:
        pack = _one_pack(stocked, stock, capacity)
        copies = min(stock[length] // count for length, count in pack.items())
        rows = sum(pack.values())
        slots[used : used + copies * rows].reshape(copies, rows)[:] = [
            place_of[each] for each in Counter(pack).elements()
        ]
        used += copies * rows
        sizes += [rows] * copies
        for length, count in pack.items():
            stock[length] -= copies * count
            if not stock[length]:
                del stock[length], stocked[bisect_left(stocked, length)]
    filled = np.array(sizes or [0])
    if not empty:
        return slots, filled
    # Empty rows take no room, and are spread over all packs.
    padded = filled + empty // len(filled) + (np.arange(len(filled)) < empty % len(filled))
    spread = np.zeros(len(slots) + empty, dtype=dtype)
    spread[positions(offsets_of(padded)[:-1], filled)] = slots
    return spread, padded


def _one_pack(lengths: list[int], stock: dict[int, int], room: int) -> dict[int, int]:
    """Return how many rows of which lengths go into the next pack. `lengths` lists the keys of `stock`, rising."""
    pack: dict[int, int] = {}
    place = len(lengths) - 1
    while place >= 0:
        length = lengths[place]
        pack[length] = min(stock[length], room // length)
        room -= pack[length] * length
        if 0 < room < length and room not in stock and sum(pack.values()) > 1:
            # Two shorter rows may fill exactly what one of these leaves open. The middle pair spares the short rows,
            # which are the only ones that can close small gaps later.
            gap = room + length
            middle, shortest = bisect_left(lengths, (gap + 1) // 2), bisect_right(lengths, room)
            for short in reversed(lengths[max(shortest, middle - _PAIRS_TRIED) : middle]):
                if gap - short in stock:
                    pack.update({length: pack[length] - 1, gap - short: 1, short: 1})
                    return {length: count for length, count in pack.items() if count}
        place = bisect_right(lengths, room, hi=place) - 1
    return pack
