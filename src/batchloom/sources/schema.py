"""What a source tells a model about its columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from batchloom.sources.options import TASKS, choice

UNSEEN, FIRST_ID = 1, 2


# Neither class is frozen: Lightning's loggers refuse a frozen dataclass among a model's hyperparameters.
@dataclass(unsafe_hash=True)
class Input:
    """One input column of a source.

    A row holds float32 `[width]` if `kind` is "numbers", and int64 `[len(vocabularies)]` if it is "ids". Id 0 is
    padding and id 1 is anything unseen. A ragged row has a leading length axis; with a single vocabulary it is just
    `[length]`. The first feature of ragged numbers is always 1, so that a model can tell them from zero padding.
    """

    name: str
    kind: Literal["numbers", "ids", "edges"]  # edges are ragged int64 [edges, 2]: node numbers within the row
    ragged: bool = False
    width: int = 0
    vocabularies: tuple[int, ...] = ()  # how many ids each feature has, padding and unseen included

    def __post_init__(self) -> None:
        choice(f"The kind of the input {self.name!r}", self.kind, ("numbers", "ids", "edges"))


@dataclass(unsafe_hash=True, init=False)
class Schema:
    """The columns of a source's splits: its inputs, and "target" wherever the rows have one.

    Args:
        task: "classification" (the target is an int64 class number), "tagging" (ragged class numbers) or "regression"
            (a float32).
        inputs: One mapping for each input column, with its `name`, its `kind` ("numbers", "ids" or "edges"), whether it
            is `ragged`, and the `width` of its numbers or the sizes of the `vocabularies` of its ids. They come back
            as objects with these attributes.
        labels: The name of each class. The number `len(labels)` marks a label that training never saw.
        target_mean: With `target_scale`, what turns a regression target back into the file's units:
            `target * target_scale + target_mean`.

    >>> Schema("regression", [{"name": "x", "kind": "numbers", "width": 3}]).inputs[0].width
    3
    """

    task: str
    inputs: tuple[Input, ...]
    labels: tuple[str, ...]
    target_mean: float
    target_scale: float

    def __init__(
        self,
        task: str,
        inputs: Sequence[Input | Mapping[str, Any]],
        labels: Sequence[str] = (),
        target_mean: float = 0.0,
        target_scale: float = 1.0,
    ) -> None:
        self.task = choice("task", task, TASKS)
        self.inputs = tuple(map(_as_input, inputs))
        self.labels = tuple(map(str, labels))
        self.target_mean, self.target_scale = float(target_mean), float(target_scale)


# A model that calls save_hyperparameters() puts its schema into each checkpoint, under these classes' full names.
torch.serialization.add_safe_globals([Input, Schema])


def _as_input(given: Input | Mapping[str, Any]) -> Input:
    if isinstance(given, Input):
        return given
    return Input(**{**given, "vocabularies": tuple(map(int, given.get("vocabularies", ())))})
