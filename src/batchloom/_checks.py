"""Checks of options, for every floor. A command line gives `no` as a string and `1e3` as a float."""

from numbers import Integral
from typing import Any

import numpy as np


class OptionError(ValueError):
    """A mistake that setting `option` mends. The commands add how that is spelled on their command line."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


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
