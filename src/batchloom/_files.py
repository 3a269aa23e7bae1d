"""Writes files whole or not at all."""

import errno
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` if the block ends well."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Give the name of a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    # A rename is atomic only within one file system, so the draft lies beside its target. Hosts that share a folder
    # may share process ids too, so these cannot name it.
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}.part")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        kept = " The earlier file is unchanged." if path.exists() else ""
        raise OSError(f"There is no room to write {path}: {error.strerror}. Free some disk space.{kept}") from error
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_metrics(path: Path, metrics: Mapping[str, float]) -> None:
    """JSON has no NaN or infinity, so they are written as null."""
    write_json(path, {name: value if math.isfinite(value) else None for name, value in metrics.items()})


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")
