"""What every command prints: results, notes, and mistakes without a traceback."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from hydra.errors import HydraException, InstantiationException, OverrideParseException
from lightning.fabric.utilities.exceptions import MisconfigurationException
from omegaconf.errors import OmegaConfBaseException
from torch import OutOfMemoryError

from batchloom._checks import OptionError

_MISTAKES = (
    ValueError,
    TypeError,
    OSError,
    ImportError,
    OutOfMemoryError,
    HydraException,
    OmegaConfBaseException,
    MisconfigurationException,
)
# Warnings whose advice is for Python code, which the user of a command cannot change.
_FOR_PROGRAMMERS = ("GPU available but not used", "You defined a `validation_step`", ".*LeafSpec.*is deprecated")
# The library words its advice for Python. This spells each `OptionError`'s option for the command line.
_SPELLINGS = {
    "sampler": "data/sampler=standard",
    "max_length": "data/collate=pad data.collate.max_length=LENGTH",
    "overflow": "data.sampler.overflow=truncate or data.sampler.overflow=split",
    "even_sizes": "data.sampler.even_sizes=true",
    "replacement": "data.replacement=false",
    "accumulate": "data.sampler.accumulate=PARTS or trainer.accumulate_grad_batches=PARTS",
    "step_rows": "data.sampler.step_rows=ROWS",
    "target": "data.source.target=COLUMN",
    "encoding": "data.source.encoding=NAME or, to evaluate or predict, --encoding NAME",
    "decimal_comma": "data.source.decimal_comma=true or, to evaluate or predict, --decimal-comma true",
    "header": "data.source.header=false or 'data.source.header=[NAME,NAME]'; to evaluate or predict, --header",
    "format": "data.source.format=spaces or, to evaluate or predict, --format spaces",
    "quoted": "data.source.quoted=false or, to evaluate or predict, --quoted false",
}
_LEVELS = {"batchloom": logging.INFO, "lightning.pytorch": logging.WARNING, "lightning.fabric": logging.WARNING}


def is_first_rank() -> bool:
    """Say whether this process reports and writes. Unlike the Trainer, this knows before the ranks have met."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def say(text: str) -> None:
    if is_first_rank():
        print(text, flush=True)


def say_metrics(metrics: Mapping[str, float]) -> None:
    for name, value in metrics.items():
        say(f"{name:<14}{value:.4f}")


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


@contextmanager
def exit_on_mistake() -> Iterator[None]:
    """Print a user's mistake as its cause, and exit with 1."""
    try:
        yield
    except _MISTAKES as error:
        if os.environ.get("BATCHLOOM_TRACEBACK") == "1":
            raise
        print(f"Error: {_cause(error)}", file=sys.stderr)
        raise SystemExit(1) from None


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        (_warn if record.levelno >= logging.WARNING else say)(record.getMessage())


def _warn(message: Any, *where: Any, **more: Any) -> None:
    if is_first_rank():
        print(f"Warning: {message}", file=sys.stderr)


def _cause(error: BaseException) -> str:
    if isinstance(error, InstantiationException) and isinstance(error.__cause__, _MISTAKES):
        return _cause(error.__cause__)
    if isinstance(error, OverrideParseException) and "=" in error.override:
        return (
            f"Cannot read the override {error.override}. A value with =, ~, a space or a non-ASCII letter needs inner"
            " quotes, as in \"data.source.path='a=b.csv'\"."
        )
    text = str(error).replace(", set env var HYDRA_FULL_ERROR=1 to see chained exception", "")
    if unknown := re.match(r"Could not override '([^'/]+)'\.\nTo append", text):
        return (
            f"There is no setting {unknown[1]!r}. Run the command with --help to list them. An argument that the "
            "settings leave out, such as one of the Trainer's, is added with a + in front."
        )
    if isinstance(error, OptionError) and error.option in _SPELLINGS:
        return f"{text} On the command line: {_SPELLINGS[error.option]}"
    return text
