"""What a source gives to a DataModule, and what it tells a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal

import numpy as np

SPLITS = ("train", "val", "test", "predict")
UNSEEN, FIRST_ID = 1, 2


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Schema:
    """The columns of a source's splits: its inputs, and "target" wherever the rows have one.

    A target is an int64 class number (ragged for tagging; `len(labels)` marks a label that training never saw), or for
    regression a float32 that `target * target_scale + target_mean` turns back into the file's units.
    """

    task: Literal["classification", "regression", "tagging"]
    inputs: tuple[Input, ...]
    labels: tuple[str, ...] = ()
    target_mean: float = 0.0
    target_scale: float = 1.0


class Source(ABC):
    """Gives splits of columns to a `SourceDataModule`. Nothing is read before the first call that needs it."""

    @abstractmethod
    def splits(self) -> dict[str, Any]:
        """Return the columns of those of "train", "val", "test" and "predict" that exist."""

    @abstractmethod
    def schema(self) -> Schema:
        """Describe the columns. After `load_state_dict` this reads no file."""

    @abstractmethod
    def data_hash(self) -> str:
        """Return a hash of the data as stored, whatever its path."""

    def classes(self) -> np.ndarray:
        """Return the class of each training row, for `weights="balanced"`."""
        if (task := self.schema().task) != "classification":
            raise ValueError(f'weights="balanced" needs one class per row, but the task is {task}. Leave weights out.')
        return np.asarray(self.splits()["train"]["target"])

    def state_dict(self) -> dict[str, Any]:
        """Return the fitted preprocessing as plain, versioned values."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Use stored preprocessing from now on, instead of fitting it."""

    def for_file(self, path: str | PathLike[str] | None, split: str) -> "Source":
        """Return a source with this one's preprocessing, whose only split ("test" or "predict") is the whole of `path`.

        None stands for this source's main file. "predict" has no target, and one row per input row or group, in order.
        """
        raise ValueError(f"{type(self).__name__} cannot read another file. Use its own splits, or define for_file.")

    def row_names(self) -> dict[str, list[str]]:
        """Return, by column, the values that name each row of "predict". Empty where rows are known by position."""
        return {}
