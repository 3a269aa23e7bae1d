"""What every command prints: results, notes and warnings as plain lines, and a user's mistake as one message."""

import difflib
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from hydra.errors import HydraException, InstantiationException, OverrideParseException
from lightning.fabric.utilities.exceptions import MisconfigurationException
from omegaconf.errors import OmegaConfBaseException
from torch import OutOfMemoryError

from batchloom._checks import OptionError
from batchloom._urls import without_secrets

# Warnings whose advice is for Python code, which the user of a command cannot change.
_FOR_PROGRAMMERS = (
    "GPU available but not used",
    "You defined a `validation_step`",
    "You passed in a `val_dataloader`",
    ".*LeafSpec.*is deprecated",
)
_LEVELS = {"batchloom": logging.INFO, "lightning.pytorch": logging.WARNING, "lightning.fabric": logging.WARNING}
_MISTAKES = (
    ValueError,
    TypeError,
    OSError,
    ImportError,
    HydraException,
    OmegaConfBaseException,
    MisconfigurationException,
)
_OURS = Path(__file__).parents[1]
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
    "columns": "'data.source.columns=[NAME,NAME]'",
    "rest": "data.source.rest=true",
    "split": "data.source.split=column",
    "split_by": "data.source.split_by=COLUMN",
    "folds": "data.source.folds=5",
    "date_format": "\"data.source.date_format='FORMAT'\"",
    "delimiter": "\"data.source.delimiter='MARK'\" or, to evaluate or predict, --delimiter 'MARK'",
    "encoding": "data.source.encoding=NAME or, to evaluate or predict, --encoding NAME",
    "decimal_comma": "data.source.decimal_comma=true or, to evaluate or predict, --decimal-comma true",
    "header": "data.source.header=false or 'data.source.header=[NAME,NAME]'; to evaluate or predict, --header",
    "format": "data.source.format=spaces or, to evaluate or predict, --format spaces",
    "quoted": "data.source.quoted=false or, to evaluate or predict, --quoted false",
}


def is_first_rank() -> bool:
    """Say whether this process reports and writes. Unlike the Trainer, this knows before the ranks have met."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def say(text: str) -> None:
    if is_first_rank():
        print(text, flush=True)


def shown(override: str) -> str:
    """Return an override as it may be printed."""
    key, _, value = override.partition("=")
    if "storage_options" in override and value != "null":
        return f"{key}=..."
    return without_secrets(override)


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


@contextmanager
def exit_on_mistake() -> Iterator[None]:
    """Print a user's mistake as its cause, and exit with 1."""
    try:
        yield
    except Exception as error:
        expected = isinstance(error, _MISTAKES) or _lacks_memory(error)
        if not expected or os.environ.get("BATCHLOOM_TRACEBACK") == "1":
            raise
        print(f"Error: {_cause(error)}", file=sys.stderr)
        raise SystemExit(1) from None


def no_such_setting(name: str, known: Iterable[str], advice: str) -> ValueError:
    """Suggest the known setting with the same last word, or else the nearest in spelling."""
    known = list(known)
    same_end = [other for other in known if other.rpartition(".")[2] == name.rpartition(".")[2]]
    nearest = difflib.get_close_matches(name, same_end or known, n=1, cutoff=0 if same_end else 0.7)
    suggestion = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return ValueError(f"There is no setting {name!r}.{suggestion} {advice}")


def _lacks_memory(error: BaseException) -> bool:
    # On the CPU, torch has no class for it.
    on_the_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_the_cpu or isinstance(error, MemoryError | OutOfMemoryError)


def _cause(error: BaseException) -> str:
    inner = error.__cause__
    if isinstance(error, InstantiationException) and inner and (isinstance(inner, _MISTAKES) or _lacks_memory(inner)):
        return _cause(inner)
    if isinstance(error, OverrideParseException) and "=" in error.override:
        return (
            f"Cannot read the override {shown(error.override)}. A value with =, ~, a semicolon, a space or a"
            " non-ASCII letter needs inner quotes, as in \"data.source.path='a=b.csv'\"."
        )
    text = str(error)
    if _lacks_memory(error):
        return (
            "There is not enough memory. Lower the batch size or budget, or the model's size. For data larger than "
            f"memory, use data/source=shards or store.\n{text}".rstrip()
        )
    if isinstance(error, OptionError) and error.option in _SPELLINGS:
        return f"{text} On the command line: {_SPELLINGS[error.option]}"
    return text + _place_in_own_code(error)


def _place_in_own_code(error: BaseException) -> str:
    """A bug in the user's model raises the same classes as a mistake in the settings, and they need its line."""
    libraries = [_OURS, Path(sys.prefix), Path(sys.base_prefix)]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        installed = "site-packages" in file.parts or any(map(file.is_relative_to, libraries))
        if file.is_absolute() and not installed:
            return f"\nIt came from {file}, line {frame.lineno}. Set BATCHLOOM_TRACEBACK=1 to see the traceback."
    return ""
