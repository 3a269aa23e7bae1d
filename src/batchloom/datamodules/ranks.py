"""What ranks tell each other: whether their plans agree, and their predictions, which go back into row order."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch import Tensor

from batchloom.columns import tree
from batchloom.columns.rows import Rows
from batchloom.loaders.base import Loader
from batchloom.loaders.fingerprint import describe_first_row
from batchloom.loaders.record import Change, compare, make_record, order_hash


def from_all_ranks(value: Any) -> list[Any]:
    values: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def check_ranks_agree(loaders: dict[str, Loader]) -> None:
    """Refuse, on every rank, plans that differ between ranks: rows would be lost and repeated without a sign."""
    records = {}
    for where, loader in loaders.items():
        form = (
            {}
            if isinstance(loader.dataset, Rows)
            else loader.workers.call(partial(describe_first_row, loader.dataset), loader.dataset)
        )
        # A user's functions may be given each rank's own arguments.
        functions = {"collate": repr(loader.collate), "transform": None}
        records[where] = form | make_record(loader.subject) | functions | {"order": order_hash(loader.sampler.plan(0))}
    first, *others = from_all_ranks(records)
    for rank, other in enumerate(others, 1):
        changes: list[Change] = [("the splits", list(first), list(other))]
        if first.keys() == other.keys():
            changes = [(f"{at} {name}", old, new) for at in first for name, old, new in compare(first[at], other[at])]
        if changes:
            listed = "; ".join(f"{name}: {ours} and {theirs}" for name, ours, theirs in changes[:4])
            raise ValueError(
                f"The data or options of rank 0 and rank {rank} differ ({listed}). Give every rank the whole data, the "
                "same options and the same seed: each takes its own share."
            )


def in_order(predictions: Any, loader: Loader) -> Any:
    if loader.splits_rows:
        raise ValueError(
            'in_order gives one prediction a row, but overflow="split" has made several rows of some. To predict, '
            f"raise pack_length to at least {loader.lengths().max()}, or use a strategy that pads, such as TokenBudget."
        )
    sampler = loader.sampler
    plan, shares = sampler.plan(0), {sampler.rank: predictions}
    if sampler.world_size > 1:  # before any check, so that no rank is left waiting
        shares = dict(from_all_ranks((sampler.rank, predictions)))
    batches: list[Any] = [None] * len(plan)
    for rank, share in shares.items():
        expected = len(range(rank, len(plan), sampler.world_size))
        if not isinstance(share, list | tuple) or len(share) != expected:
            given = f"{len(share)} predictions" if isinstance(share, list | tuple) else f"a {type(share).__name__}"
            raise ValueError(
                f"in_order got {given} for {expected} batches. Give it all that trainer.predict returned, without "
                "limit_predict_batches. Under ddp_spawn, call it in a BasePredictionWriter's write_on_epoch_end."
            )
        batches[rank :: sampler.world_size] = share

    places, sizes = plan.order.argsort(), plan.sizes.tolist()
    return tree.fold_many(
        batches,
        lambda items, path: _ordered(items, sizes, places, _name(path)),
        lambda items: tree.fields(items[0]) is None or _lists_rows(items, sizes),
    )


def _name(path: tree.Path) -> str:
    return tree.name(path).replace("data", "prediction", 1)


def _shape(value: Any) -> tuple[int, ...]:
    return (len(value),) if isinstance(value, list | tuple) else tuple(getattr(value, "shape", ()))


def _lists_rows(items: Sequence[Any], sizes: list[int]) -> bool:
    """Tell a list with an entry for each row from a container of fields."""
    if type(items[0]) not in (list, tuple):
        return False
    entries = list(chain.from_iterable(items))
    if all(isinstance(entry, str | bytes | int | float | np.generic) for entry in entries):
        return True
    if type(items[0]) is tuple or [len(item) for item in items] != sizes:
        return False
    if len(set(sizes)) == 1 and all(_shape(entry)[:1] == (sizes[0],) for entry in entries):
        raise ValueError(
            f"A prediction is a list of {sizes[0]} sequences of length {sizes[0]}, which could be rows or fields. "
            "Return fields as a tuple or dict, and rows as one tensor."
        )
    return True


def _ordered(items: Sequence[Any], sizes: list[int], places: np.ndarray, where: str) -> Any:
    if all(item is None for item in items):
        return None
    items = [item.unbind() if isinstance(item, Tensor) and item.is_nested else item for item in items]
    for item, size in zip(items, sizes, strict=True):
        if (shape := _shape(item))[:1] != (size,):
            raise ValueError(
                f"{where} is a {type(item).__name__} of shape {list(shape)} in a batch of {size} rows. "
                "Make predict_step return one entry per row: along a tensor's first axis, or in a list."
            )
    if isinstance(items[0], Tensor | np.ndarray) and len({item.shape[1:] for item in items}) == 1:
        if isinstance(items[0], np.ndarray):
            return np.concatenate(items)[places]
        return torch.cat([item.cpu() for item in items])[torch.from_numpy(places)]
    entries = list(chain.from_iterable(items))
    return [entries[place] for place in places.tolist()]
