"""What every command prints: results, notes and warnings, as plain lines."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from batchloom.cli.mistakes import exit_on_mistake

# Warnings whose advice is for Python code, which the user of a command cannot change.
_FOR_PROGRAMMERS = (
    "GPU available but not used",
    "You defined a `validation_step`",
    "You passed in a `val_dataloader`",
    ".*LeafSpec.*is deprecated",
)
_LEVELS = {"batchloom": logging.INFO, "lightning.pytorch": logging.WARNING, "lightning.fabric": logging.WARNING}


def is_first_rank() -> bool:
    """Say whether this process reports and writes. Unlike the Trainer, this knows before the ranks have met."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def say(text: str) -> None:
    if is_first_rank():
        print(text, flush=True)


def say_metrics(metrics: Mapping[str, float]) -> None:
    for name, value in metrics.items():
        say(f"{name:<13} {value:.4f}")


@contextmanager
def plain_output() -> Iterator[None]:
    """Print notes and warnings as plain lines, hush Lightning's banners, and exit on a mistake."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = _warn
        for message in _FOR_PROGRAMMERS:
            warnings.filterwarnings("ignore", message)
        for name, level in _LEVELS.items():
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        ours, notes = logging.getLogger("batchloom"), _Notes()
        ours.addHandler(notes)
        stack.callback(ours.removeHandler, notes)
        with exit_on_mistake():
            yield


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        (_warn if record.levelno >= logging.WARNING else say)(record.getMessage())


def _warn(message: Any, *where: Any, **more: Any) -> None:
    if is_first_rank():
        print(f"Warning: {message}", file=sys.stderr)
