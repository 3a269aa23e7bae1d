"""Paths and frames that a user gives, and the hash of what they hold."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

AnyPath = str | PathLike[str]


@dataclass(frozen=True, eq=False)
class Frame:
    """A pandas, polars or Arrow table in the place of a file. Messages call it by `name`."""

    table: Any
    name: str

    def __str__(self) -> str:
        return self.name


def as_path(option: str, value: Any) -> Path:
    if not isinstance(value, str | PathLike):
        raise TypeError(f"{option} must be the path of one file or folder, but got {value!r}.")
    return Path(value).expanduser()


def existing_file(path: Path) -> Path:
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Name one file in it or, for saved columns, use the store source.")
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path.absolute()}. Check the path.")
    return path


def hash_files(files: Mapping[str, Path]) -> str:
    """Hash each file's bytes with the name of its part in the data, and nothing of its path."""
    total = hashlib.sha256()
    for part, path in sorted(files.items()):
        with existing_file(path).open("rb") as file:
            total.update(part.encode() + hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()
