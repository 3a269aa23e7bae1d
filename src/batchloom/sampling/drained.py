"""A user's own batch sampler, drained once an epoch into a plan."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch

from batchloom._spans import offsets_of
from batchloom.sampling.plan import Plan
from batchloom.sampling.randomness import Seeded, Stream, derive_seed

# An epoch may repeat rows, but one this much longer than the data is taken for an endless sampler.
_MAX_BATCHES_PER_ROW, _MAX_BATCHES_OF_SMALL_DATA = 10, 1_000_000


def check_batch_sampler(sampler: Any) -> None:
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


def _parts(sampler: Any) -> list[Any]:
    inner = getattr(sampler, "sampler", None)
    return [sampler] if inner is None or inner is sampler else [sampler, inner]


def drain(sampler: Any, rows: int, seed: int, epoch: int) -> Plan:
    """Return the sampler's batches for an epoch, the same on every rank and after a restart."""
    seed = derive_seed(Stream.OWN_SAMPLER, seed, epoch)
    # A sampler's generator would otherwise depend on how many passes this process has made.
    generators = [getattr(part, "generator", None) for part in _parts(sampler)]
    states = {each: each.get_state() for each in generators if isinstance(each, torch.Generator)}
    try:
        for generator in states:
            generator.manual_seed(derive_seed(Stream.OWN_SAMPLER, seed, generator.initial_seed()))
        batches = Seeded()(seed, _batches, sampler, rows, epoch)
    finally:
        for generator, state in states.items():
            generator.set_state(state)
    order = np.array(list(chain.from_iterable(batches)))
    if batches and (order.ndim != 1 or order.dtype.kind not in "iu"):
        raise TypeError(f"The batch sampler gave {order.dtype} values such as {batches[0]!r:.40}. Yield row numbers.")
    if (outside := order[(order < 0) | (order >= rows)]).size:
        raise ValueError(f"The batch sampler gave row {outside[0]}, but the rows are 0 to {rows - 1}.")
    return Plan(order.astype(np.int64), offsets_of([len(batch) for batch in batches]))


def _batches(sampler: Any, rows: int, epoch: int) -> list[list[Any]]:
    for part in _parts(sampler):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)
    batches, limit = [], max(_MAX_BATCHES_PER_ROW * rows, _MAX_BATCHES_OF_SMALL_DATA)
    for number, batch in enumerate(sampler):
        # Copied at once: a sampler may fill the same list again.
        batch = batch.tolist() if hasattr(batch, "tolist") else batch
        if not isinstance(batch, Iterable):
            raise TypeError(f"The sampler gave {batch!r}, not a list of rows. Wrap it in BatchSampler(sampler=...).")
        batches.append(list(batch))
        if not batches[-1]:
            raise ValueError(f"Batch {number} of the batch sampler is empty. Yield at least one row in each.")
        if number >= limit:
            raise ValueError(f"The batch sampler gave over {limit} batches for {rows} rows. Make it end each epoch.")
    return batches
