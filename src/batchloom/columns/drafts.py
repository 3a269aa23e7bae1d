"""Writing a folder so that it appears whole or not at all."""

import contextlib
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def draft_of(folder: Path, last: str) -> Iterator[Path]:
    """Yield a hidden folder, whose files become those of `folder` if no error ends the block.

    A folder that exists may be a mount point or the working directory, and Windows renames nothing onto one. So it
    stays, and the files move into it, ending with `last`, without which it must not count as written.
    """
    folder = folder.resolve()  # a link leads to where the files go
    for stale in (*_drafts(folder, folder.parent), *_drafts(folder, folder)):
        _remove_stale(stale, folder)
    _refuse_unless_empty(folder)
    inside = folder.exists()
    draft = _new_name(folder, folder if inside else folder.parent)
    draft.mkdir(parents=True)
    try:
        with _locked(draft, folder):
            yield draft
            if not inside:
                os.replace(draft, folder)
                return
            _refuse_unless_empty(folder, but=draft)
            for file in sorted(draft.iterdir(), key=lambda file: file.name == last):
                file.replace(folder / file.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _new_name(folder: Path, parent: Path) -> Path:
    return parent / f".{folder.name}.{uuid.uuid4().hex}.partial"


def _drafts(folder: Path, parent: Path) -> list[Path]:
    pattern = re.compile(rf"\.{re.escape(folder.name)}\.[0-9a-f]{{32}}\.partial")
    return [path for path in parent.glob(".*.partial") if pattern.fullmatch(path.name)]


def _refuse_unless_empty(folder: Path, but: Path | None = None) -> None:
    if folder.exists() and (not folder.is_dir() or any(path != but for path in folder.iterdir())):
        raise FileExistsError(f"{folder} exists already. Remove it, or choose another folder.")


def _remove_stale(draft: Path, folder: Path) -> None:
    # Renamed first: where locks do not work, its writer then fails instead of finishing a folder with files missing.
    with contextlib.suppress(FileNotFoundError), _locked(draft, folder):
        shutil.rmtree(draft.rename(_new_name(folder, draft.parent)))


@contextlib.contextmanager
def _locked(draft: Path, folder: Path) -> Iterator[None]:
    """Hold a lock that ends with the process, which tells a draft in work from that of a killed save."""
    if sys.platform == "win32":  # there a folder with open files cannot be renamed
        yield
        return
    descriptor = os.open(draft, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"Another save is writing {folder}. Save on one rank only, or wait for it.") from None
        except OSError:
            pass  # some network file systems cannot lock a folder
        yield
    finally:
        os.close(descriptor)
