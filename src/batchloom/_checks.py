"""Checks of options, and warnings, for every floor. A command line gives `no` as a string and `1e3` as a float."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

_SAID: ContextVar[set[str] | None] = ContextVar("said", default=None)


class LongRows(NamedTuple):
    """The rows that exceed a limit. Data that is planned in parts adds these up before it tells of them."""

    first: int
    rows: int
    among: int
    longest: Any
    excess: str  # of the first
    option: str
    fix: str

    def message(self, first: str) -> str:
        return (
            f"{first}{self.excess} ({self.rows} of {self.among} rows cannot). "
            f"Raise {self.option} to at least {self.longest}, or {self.fix}."
        )


class OptionError(ValueError):
    """A mistake that setting `option` mends. The commands add how that is spelled on their command line."""

    def __init__(self, message: str, option: str | None = None, long_rows: LongRows | None = None) -> None:
        super().__init__(message)
        self.option, self.long_rows = option, long_rows


def integer(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int, or say why it is not a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, but got {value!r}. Give a whole number of at least {minimum}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but got {value}.")
    return int(value)


def optional_integer(name: str, value: Any, minimum: int = 1) -> int | None:
    return None if value is None else integer(name, value, minimum)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, but got {value!r}.")
    return bool(value)


def warn(message: str, topic: str | None = None) -> None:
    """Warn, unless `once_each` has heard of this topic. By default the message is its own topic."""
    said = _SAID.get()
    if said is None or (topic or message) not in said:
        warnings.warn(message, stacklevel=3)
    if said is not None:
        said.add(topic or message)


@contextmanager
def once_each(said: set[str]) -> Iterator[None]:
    """Let `warn` note its topics in `said`. A DataModule builds several loaders, and builds them again."""
    token = _SAID.set(said)
    try:
        yield
    finally:
        _SAID.reset(token)
