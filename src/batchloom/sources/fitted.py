"""What the table and array sources share: read, split, fit on the training rows, then encode every split."""

from abc import abstractmethod
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from batchloom.sources import preprocessing
from batchloom.sources.files import AnyPath, as_path, existing_file, hash_files
from batchloom.sources.options import STATE_VERSION, Names, check_state
from batchloom.sources.raw import RawRows
from batchloom.sources.schema import Schema
from batchloom.sources.splitting import Splitter
from batchloom.sources.whole_file import FileSource, Whole


class FittedSource(FileSource):
    def __init__(
        self,
        paths: Mapping[str, AnyPath | None],
        roles: dict[str, Any],
        task: str | None,
        *,
        split: str,
        split_by: Names,
        fractions: Mapping[str, float],
        split_seed: int,
        min_count: int = 1,
    ) -> None:
        self._paths = {"train": as_path("path", paths["train"])}
        self._paths |= {name: as_path(f"{name}_path", paths[name]) for name in fractions if paths[name] is not None}
        for name, share in fractions.items():
            if name in self._paths and share not in (0, 0.1):  # the default cannot be told from a choice
                raise ValueError(f"{name}_fraction has no effect beside {name}_path. Leave one of them out.")
        cut = {name: share for name, share in fractions.items() if name not in self._paths}
        self.splitter = Splitter(split, split_by, cut, split_seed)
        self.roles, self.task, self._min_count = roles, task, min_count
        self._state: dict[str, Any] | None = None
        self._splits: dict[str, Any] | None = None

    @abstractmethod
    def read(self, path: Path, split: str, settled: Mapping[str, Any] | None) -> RawRows:
        """Read a file as the training file `settled` it, or else settle that. Only "train" needs `split_by`."""

    def splits(self) -> dict[str, Any]:
        if self._splits is None:
            paths = {split: existing_file(path) for split, path in self._paths.items()}
            # What the training file settles is stored under the key "layout".
            stored = self._state["layout"] if self._state else None
            rows = self.read(paths.pop("train"), "train", stored)
            settled, parts = rows.settled, self.splitter.split(rows)
            del rows
            parts |= {split: self.read(path, split, settled) for split, path in paths.items()}
            if self._state is None:
                head = {"version": STATE_VERSION, "roles": self.roles, "task": settled["task"], "layout": settled}
                self._state = head | preprocessing.fit(parts["train"], self._min_count)
            order = [split for split in ("train", "val", "test") if split in parts]
            self._splits = {split: preprocessing.encode(parts.pop(split), self._state, split) for split in order}
        return dict(self._splits)

    def _fitted(self) -> dict[str, Any]:
        if self._state is None:
            self.splits()
        assert self._state is not None
        return self._state

    def schema(self) -> Schema:
        return preprocessing.describe(self._fitted())

    def data_hash(self) -> str:
        return hash_files(self._paths)

    def state_dict(self) -> dict[str, Any]:
        return deepcopy(self._fitted())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state(state, self.roles, self.task)
        if state != self._state:
            self._state, self._splits = deepcopy(dict(state)), None

    def read_whole(self, path: Path | None, split: str) -> Whole:
        rows = self.read(existing_file(path or self._paths["train"]), split, self._fitted()["layout"])
        return preprocessing.encode(rows, self._fitted(), split), rows.names

    def hash_whole(self, path: Path | None, split: str) -> str:
        return hash_files({split: path or self._paths["train"]})
