"""Checks of the options that several collates have."""

from collections.abc import Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchloom.columns.arrays import cast, zero
from batchloom.columns.samples import NUMBERS

DType = torch.dtype | np.dtype | type | str


def field_name(option: str, value: Any) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{option} is {value!r}. Give the name of the new field, or None.")
    return value


def parse_dtype(dtype: DType | None) -> torch.dtype | None:
    """Take a torch or numpy dtype, or its name."""
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    name = dtype.removeprefix("torch.") if isinstance(dtype, str) else np.dtype(dtype).name
    if not isinstance(found := getattr(torch, name, None), torch.dtype):
        raise ValueError(f"dtype is {dtype!r}. Give a torch dtype or its name, such as 'float32'.")
    return found


def parse_axis(axis: int | Sequence[int] | None) -> int | tuple[int, ...] | None:
    if axis is None:
        return None
    axes = list(axis) if isinstance(axis, Sequence) else [axis]
    numbers = all(isinstance(each, Integral) and not isinstance(each, bool) for each in axes)
    if not axes or not numbers or len(set(axes)) < len(axes):
        raise TypeError(f"axis is {axis!r}. Give the number of an axis of a row, or several different ones.")
    return tuple(map(int, axes)) if isinstance(axis, Sequence) else int(axis)


def check_val(val: Any) -> Any:
    if isinstance(val, Tensor | np.generic) and val.ndim == 0:
        val = val.item()
    if val is not None and (not isinstance(val, NUMBERS) or np.array(val).dtype == object):
        raise TypeError(f"val is {val!r:.40}. Give the number to pad with, of at most 64 bits.")
    return val


@lru_cache(maxsize=64, typed=True)
def fill_value(val: float | None, dtype: torch.dtype, where: str) -> Tensor:
    """Return the pad value as a 0-d tensor of `dtype`, if that can hold it. It is shared, so never edit it."""
    if not val:
        return zero(dtype)
    return cast(torch.from_numpy(np.array(val)), dtype, f"The padding (val) of {where}")
