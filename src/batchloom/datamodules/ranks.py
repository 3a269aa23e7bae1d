"""What ranks tell each other."""

from typing import Any

import torch.distributed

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
        form = {} if isinstance(loader.dataset, Rows) else describe_first_row(loader.dataset)
        # A user's functions may be given each rank's own arguments.
        functions = {"collate": repr(loader.fitting.collate), "transform": None}
        records[where] = form | make_record(loader) | functions | {"order": order_hash(loader.sampler.plan(0))}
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
