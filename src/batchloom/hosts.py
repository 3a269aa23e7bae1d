"""What drives a loader: a Trainer, Accelerate or a plain loop.

None of them hands a loader anything that says so. This module alone looks for them, on the calling thread's stack.
"""

import inspect
import time
import warnings
from collections.abc import Iterator
from typing import Any

from torch import distributed

_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")
_STORED_BYTES = 1 << 22  # the store refuses values of over 8 MB
_PATIENCE_SECONDS = 120


def _callers(*modules: str) -> Iterator[Any]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in modules and "self" in frame.f_locals:
            yield frame.f_locals["self"]
        frame = frame.f_back


def _in_lightning(module: str) -> Any:
    """Return the nearest caller whose method stands in that module of Lightning, or None."""
    return next(_callers(*(package + module for package in _LIGHTNING)), None)


def trainer() -> Any:
    return _in_lightning("trainer.trainer")


def fetcher() -> Any:
    """Return what draws batches for one of a Trainer's loops. A callback's own look at a loader has none."""
    return _in_lightning("loops.fetchers")


def epoch() -> int | None:
    """Return the host's epoch, if it has one. A Trainer asks for a loader's length before it sets the epoch."""
    return getattr(trainer(), "current_epoch", None)


def asks_again() -> bool:
    """Whether one of a Trainer's loops is asking for its loaders, and has had some before."""
    loop = _in_lightning("loops.evaluation_loop") or _in_lightning("loops.fit_loop")
    had_some = getattr(loop, "_combined_loader", None) is not None
    return had_some and _in_lightning("trainer.connectors.data_connector") is not None


def batches_taken(batches: int) -> int:
    """Return how many of an evaluation's batches the host will take. Of any other pass it takes all."""
    loop = _in_lightning("loops.evaluation_loop")
    if loop is None or fetcher() is None:
        return batches
    host = loop.trainer
    taken = limited(batches, host.limit_test_batches if host.testing else host.limit_val_batches)
    return int(min(taken, host.num_sanity_val_steps)) if host.sanity_checking else taken


def limited(batches: int, limit: float) -> int:
    """Apply one of a Trainer's `limit_*_batches`: a count, or a share."""
    return min(batches, limit) if isinstance(limit, int) else int(batches * limit)


def reads_length_once() -> bool:
    return fetcher() is not None and getattr(trainer(), "reload_dataloaders_every_n_epochs", 1) != 1


def job_ranks() -> tuple[int, int]:
    """Return this process's rank in a distributed job, and how many there are."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def from_all_ranks(value: Any) -> list[Any]:
    values: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def _store() -> Any:
    """Ranks share work through their job's key-value store. Unlike a collective call, it needs no rank to take part."""
    return distributed.PrefixStore("batchloom", distributed.distributed_c10d._get_default_store())


def claim(name: str) -> bool:
    """Return whether this process is the first of its job to take up the work of that name."""
    return job_ranks()[1] == 1 or _store().add(f"{name}/claims", 1) == 1


def publish(name: str, result: bytes) -> None:
    store, starts = _store(), range(0, len(result), _STORED_BYTES)
    for part, start in enumerate(starts):
        store.set(f"{name}/{part}", result[start : start + _STORED_BYTES])
    store.set(name, str(len(starts)))


def published(name: str) -> bytes | None:
    """Wait for the result of work that a rank has claimed. If that takes too long, as the rank may be gone, give up."""
    if job_ranks()[1] == 1 or not (store := _store()).check([f"{name}/claims"]):
        return None
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not store.check([name]):
        if time.monotonic() > deadline:
            return None
        time.sleep(0.02)
    return b"".join(store.get(f"{name}/{part}") for part in range(int(store.get(name))))


def warn_of_shares(world_size: int, may_be_forgotten: bool) -> None:
    """Warn if a pass that takes one of `world_size` shares is shared out again, or not at all."""
    dealt, ranks = _accelerate_shares(), job_ranks()[1]
    if fetcher() is not None:
        shares = getattr(trainer(), "distributed_sampler_kwargs", None)
        if shares and shares["num_replicas"] > 1 and world_size == 1:
            warnings.warn(
                f"This loader gives all rows to each of the Trainer's {shares['num_replicas']} ranks. Use one of "
                "batchloom's DataModules, or build it with rank=trainer.global_rank and world_size=trainer.world_size.",
                stacklevel=2,
            )
    elif dealt > 1 and world_size > 1:
        warnings.warn(
            f"This sampler takes one of {world_size} shares, and Accelerate divides that by {dealt} again, "
            "so most rows are never seen. Keep its DataLoader from prepare, or leave out rank and world_size.",
            stacklevel=2,
        )
    elif ranks > 1 and dealt == 1 and may_be_forgotten:
        warnings.warn(
            f"This loader gives all rows to each of the job's {ranks} processes. Build it with this process's "
            "rank= and world_size=. If each is to get all rows, give world_size=1.",
            stacklevel=2,
        )


def _accelerate_shares() -> int:
    """Return among how many processes Accelerate deals out the batches that are being drawn."""
    for caller in _callers("accelerate.data_loader"):
        if type(caller).__name__ == "BatchSamplerShard":
            return int(caller.num_processes)
        if type(caller).__name__ == "DataLoaderDispatcher":
            return int(caller.state.num_processes)
    return 1
