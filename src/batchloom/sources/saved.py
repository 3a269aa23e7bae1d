"""Finds and opens ready-made columns on disk: a column store, a saved Hugging Face dataset, or Parquet files."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from batchloom._checks import OptionError
from batchloom.columns.convert import as_columns
from batchloom.columns.store import MANIFEST, load_columns
from batchloom.columns.views import concat_rows
from batchloom.sources.base import SPLITS

log = logging.getLogger(__name__)

_SPLIT_NAMED = {split: split for split in SPLITS} | {"validation": "val", "valid": "val", "dev": "val"}


class Saved(ABC):
    """The rows of one split, in `files`. Messages call them by `place`."""

    def __init__(self, place: Path, files: Sequence[Path]) -> None:
        self.place, self.files = place, files

    @abstractmethod
    def open(self, names: Sequence[str] | None, may_lack: str | None = None) -> Any:
        """Return the columns `names`, or all of them."""

    def labels(self, name: str) -> list[str]:
        """Return the names of the classes in a column, if they were saved with it."""
        return []


class _Store(Saved):
    def open(self, names: Sequence[str] | None, may_lack: str | None = None) -> Any:
        columns = load_columns(self.place)
        if names is None:
            return columns
        named = {str(name): column for name, column in columns.items()} if isinstance(columns, dict) else {}
        return {name: named[name] for name in _present(list(named), names, may_lack, self.place)}


class _Dataset(Saved):
    def open(self, names: Sequence[str] | None, may_lack: str | None = None) -> Any:
        dataset = self._load()
        return _converted(dataset, _present(dataset.column_names, names, may_lack, self.place), self.place)

    def labels(self, name: str) -> list[str]:
        feature = self._load().features[name]
        return list(getattr(getattr(feature, "feature", feature), "names", ()))  # tags are a list of classes

    def _load(self) -> Any:
        try:
            from datasets import Dataset
        except ImportError:
            raise ImportError(f"{self.place} is a Hugging Face dataset. To read it, pip install datasets.") from None
        try:
            return Dataset.load_from_disk(str(self.place.absolute()))
        except (ValueError, KeyError, OSError) as error:
            raise ValueError(f"The dataset {self.place} cannot be opened: {error}") from error


class _Parquet(Saved):
    def open(self, names: Sequence[str] | None, may_lack: str | None = None) -> Any:
        try:
            from pyarrow import ArrowException, parquet
        except ImportError:
            raise ImportError(f"To read the Parquet files of {self.place}, pip install pyarrow.") from None
        parts = []
        for file in self.files:
            try:
                with parquet.ParquetFile(file) as opened:
                    wanted = _present(opened.schema_arrow.names, names, may_lack, file)
                    table = opened.read(wanted)
            except (ArrowException, OSError) as error:
                raise ValueError(f"{file} cannot be read as Parquet: {error}") from error
            parts.append(_converted(table, wanted, file))
        try:
            return parts[0] if len(parts) == 1 else concat_rows(parts)
        except (ValueError, TypeError) as error:
            files = [file.name for file in self.files]
            raise ValueError(f"The files {files!r:.200} differ in their columns. {error}") from error


def _present(found: Sequence[str], names: Sequence[str] | None, may_lack: str | None, place: Path) -> list[str]:
    if names is None:
        return [name for name in found if not name.startswith("__index_level_")]  # the index of a pandas frame
    if absent := [name for name in names if name not in found and name != may_lack]:
        raise ValueError(f"{place} has no column {absent[0]!r}. Name one of {list(found)}.")
    return [name for name in names if name in found]


def _converted(table: Any, names: Sequence[str], place: Path) -> Any:
    try:
        return as_columns(table, names)
    except (ValueError, TypeError) as error:
        raise OptionError(f"In {place}: {error} A source reads only those named in columns.", "columns") from error


def saved_at(path: Path) -> Saved | None:
    """Return the one set of rows that `path` holds, or None if it holds none, or splits by name."""
    if path.is_file():
        return _Parquet(path, [path])
    if (path / MANIFEST).is_file():
        return _Store(path, [path / MANIFEST, *path.glob("*.npy")])
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        # `map` and `shuffle` leave their results beside a dataset's own files.
        return _Dataset(path, [file for file in path.glob("*.arrow") if not file.name.startswith("cache-")])
    files = _parquet_files(path)
    return _Parquet(path, files) if files and not any(map(_split_in_name, files)) else None


def saved_splits(path: Path) -> dict[str, Saved]:
    """Return the splits that `path` holds. A single set of rows is the training split."""
    folders = sorted(filter(Path.is_dir, path.iterdir())) if path.is_dir() else []
    found: dict[str, Saved] = {}
    for folder in folders:
        split = _SPLIT_NAMED.get(folder.name)
        # Column stores go by the four names alone.
        if split is not None and (split == folder.name or not (folder / MANIFEST).is_file()):
            if split in found:
                raise ValueError(f"{found[split].place} and {folder} are both the {split} split. Move one away.")
            files = _parquet_files(folder)
            found[split] = _Parquet(folder, files) if files else saved_at(folder) or _Store(folder, [folder / MANIFEST])
    if not found:
        found = {"train": whole} if (whole := saved_at(path)) else _by_file_name(path)
    return {split: found[split] for split in SPLITS if split in found}


def _by_file_name(folder: Path) -> dict[str, Saved]:
    files: dict[str | None, list[Path]] = {}
    for file in _parquet_files(folder):
        files.setdefault(_split_in_name(file), []).append(file)
    if unnamed := files.get(None):
        log.warning("Skipped %s Parquet file(s) whose name holds no split, such as %s.", len(unnamed), unnamed[0])
    return {split: _Parquet(folder, own) for split, own in files.items() if split is not None}


def _parquet_files(folder: Path) -> list[Path]:
    """They come in the order of their names, with part-2 before part-10."""
    files = [file for file in folder.glob("[!._]*") if file.suffix.lower() == ".parquet" and file.is_file()]
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), file.name))


def _split_in_name(file: Path) -> str | None:
    splits = {_SPLIT_NAMED[word] for word in re.findall("[a-z]+", file.stem.lower()) if word in _SPLIT_NAMED}
    return splits.pop() if len(splits) == 1 else None
