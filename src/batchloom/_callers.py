"""Which part of Lightning or Accelerate is calling. They hand a loader nothing that says so."""

import inspect
from collections.abc import Iterator
from typing import Any

_PACKAGES = ("lightning.pytorch.", "pytorch_lightning.")


def calling(module: str) -> Any:
    """Return the nearest object on this thread's stack whose method stands in that module of Lightning, or None."""
    return next(_callers([package + module for package in _PACKAGES]), None)


def _callers(modules: list[str]) -> Iterator[Any]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in modules and "self" in frame.f_locals:
            yield frame.f_locals["self"]
        frame = frame.f_back


def accelerate_shares() -> int:
    """Return among how many processes Accelerate deals out the batches that are being drawn."""
    for caller in _callers(["accelerate.data_loader"]):
        if type(caller).__name__ == "BatchSamplerShard":
            return int(caller.num_processes)
        if type(caller).__name__ == "DataLoaderDispatcher":
            return int(caller.state.num_processes)
    return 1


def calling_trainer() -> Any:
    return calling("trainer.trainer")


def calling_fetcher() -> Any:
    """Return what draws batches for one of a Trainer's loops. A callback's own look at a loader has none."""
    return calling("loops.fetchers")
