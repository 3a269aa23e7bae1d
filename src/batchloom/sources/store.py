"""A folder of column stores as a source, for data larger than memory."""

import logging
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from batchloom._checks import OptionError
from batchloom.columns.store import MANIFEST, load_columns
from batchloom.sources.base import SPLITS
from batchloom.sources.describe import check_fit, describe, describe_target
from batchloom.sources.files import AnyPath, as_path, hash_files
from batchloom.sources.options import STATE_VERSION, Names, check_state, one_name, optional_task
from batchloom.sources.schema import Schema
from batchloom.sources.whole_file import FileSource, Whole

log = logging.getLogger(__name__)


class StoreSource(FileSource):
    """Opens the column stores `train` and, where they exist, `val`, `test` and `predict` in the folder `path`.

    Values are memory-mapped, and neither copied nor preprocessed; the column `target` is only renamed to "target".
    `splits` takes any columns. `schema` needs those that a reference model can read, as docs/own-data.md lists them.
    """

    def __init__(self, path: AnyPath, *, target: Names = "target", task: str | None = None) -> None:
        self._path = as_path("path", path)
        self._target = one_name("target", target) or "target"
        self._task = optional_task(task)
        self._state: dict[str, Any] | None = None

    def splits(self) -> dict[str, Any]:
        return {split: self._open(folder, split) for split, folder in self._folders().items()}

    def schema(self) -> Schema:
        state = self._state or {}
        if "inputs" not in state:
            self._state = state = self._describe()
        return Schema(state["task"], state["inputs"], labels=[str(number) for number in range(state["classes"])])

    def classes(self) -> np.ndarray:
        # Balancing needs the target alone, so it must not depend on inputs that a schema can describe.
        train = self.splits()["train"]
        task, _ = describe_target({"train": train}, self._task)
        return np.asarray(train["target"]) if task == "classification" else super().classes()

    def data_hash(self) -> str:
        return _hash(self._folders())

    def state_dict(self) -> dict[str, Any]:
        """Return the schema if a model has asked for it. A user's own model may read columns that have none."""
        return deepcopy(self._state or self._head(self._task))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state(state, {"target": self._target}, self._task)
        self._state = deepcopy(dict(state))

    def _head(self, task: str | None) -> dict[str, Any]:
        return {"version": STATE_VERSION, "roles": {"target": self._target}, "task": task}

    def _folders(self) -> dict[str, Path]:
        if not (self._path / "train").is_dir():
            raise FileNotFoundError(
                f"There is no folder {self._path.absolute() / 'train'}. Set path to a folder that holds the column "
                'stores of the splits, as written by save_columns("my_folder/train", columns).'
            )
        return {split: self._path / split for split in SPLITS if (self._path / split).is_dir()}

    def _open(self, folder: Path, split: str) -> Any:
        columns = load_columns(folder)
        if self._target == "target":
            return columns
        found = [str(name) for name in columns] if isinstance(columns, dict) else []
        if self._target not in found:
            if split == "predict":
                return columns
            raise OptionError(f"{folder} has no column {self._target!r}. Set target to one of {found}.", "target")
        if "target" in found:
            raise ValueError(f"{folder} has a column 'target' beside the target {self._target!r}. Rename that column.")
        return {"target" if str(name) == self._target else name: column for name, column in columns.items()}

    def _describe(self) -> dict[str, Any]:
        schema = describe(self.splits(), self._task)
        if self._task is None:
            log.info("Inferred task=%s from the type of the target %r.", schema.task, self._target)
        return {**self._head(schema.task), "inputs": list(map(asdict, schema.inputs)), "classes": len(schema.labels)}

    def _whole_folder(self, path: Path | None, split: str) -> Path:
        if path is not None and (path / MANIFEST).is_file():
            return path
        parent = path or self._path
        if (parent / split).is_dir():
            return parent / split
        return path or parent / "train"

    def read_whole(self, path: Path | None, split: str) -> Whole:
        columns = self._open(self._whole_folder(path, split), split)
        if isinstance(columns, dict) and split == "predict":
            columns.pop("target", None)
        if self._state and "inputs" in self._state:
            check_fit(self.schema(), columns, split)
        return columns, {}

    def hash_whole(self, path: Path | None, split: str) -> str:
        return _hash({split: self._whole_folder(path, split)})


def _hash(folders: Mapping[str, Path]) -> str:
    return hash_files(
        {
            f"{split}/{file.name}": file
            for split, folder in folders.items()
            for file in (folder / MANIFEST, *folder.glob("*.npy"))
        }
    )
