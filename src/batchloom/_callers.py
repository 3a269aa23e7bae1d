"""Which part of Lightning is calling. It hands a loader nothing that says so, whatever wraps that loader."""

import inspect
from typing import Any

_PACKAGES = ("lightning.pytorch.", "pytorch_lightning.")


def calling(module: str) -> Any:
    """Return the nearest object on this thread's stack whose method stands in that module of Lightning, or None."""
    names, frame = [package + module for package in _PACKAGES], inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in names and "self" in frame.f_locals:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def calling_trainer() -> Any:
    return calling("trainer.trainer")


def calling_fetcher() -> Any:
    """Return what draws batches for one of a Trainer's loops. A callback's own look at a loader has none."""
    return calling("loops.fetchers")
