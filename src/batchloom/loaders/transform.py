"""A user's function of a whole batch."""

from collections.abc import Callable
from typing import Any

from batchloom._options import describe

Transform = Callable[[Any], Any]


def checked_transform(transform: Any) -> Transform | None:
    if transform is not None and (isinstance(transform, type) or not callable(transform)):
        raise TypeError(f"transform is {transform!r:.60}. Give a function that takes a batch and returns it.")
    return transform


def transformed(batch: Any, transform: Transform | None) -> Any:
    if transform is None:
        return batch
    if (result := transform(batch)) is None:
        raise TypeError(f"The transform {describe(transform)} returned None. Let it return the batch.")
    return result
