"""What ranks tell each other."""

from typing import Any

import torch.distributed

from batchloom._options import differences
from batchloom.columns.rows import Rows
from batchloom.loaders.base import Loader
from batchloom.loaders.fingerprint import describe_first_row


def from_all_ranks(value: Any) -> list[Any]:
    values: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def check_ranks_agree(loaders: dict[str, Loader]) -> None:
    """Refuse, on every rank, plans that differ between ranks: rows would be lost and repeated without a sign."""
    record: dict[str, Any] = {"the splits": list(loaders)}
    for where, loader in loaders.items():
        form = {} if isinstance(loader.dataset, Rows) else describe_first_row(loader.dataset)
        record |= {f"{where} {name}": value for name, value in (form | loader._record).items()}
        record[f"{where} order"] = loader._order_hash(0)
    first, *others = from_all_ranks(record)
    for rank, other in enumerate(others, 1):
        if changes := differences(first, other):
            listed = "; ".join(f"{name}: {ours} and {theirs}" for name, ours, theirs in changes[:4])
            raise ValueError(
                f"The data or options of rank 0 and rank {rank} differ ({listed}). Give every rank the whole data, the "
                "same options and the same seed: each takes its own share."
            )
