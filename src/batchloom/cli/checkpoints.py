"""Reads and writes checkpoints. Each holds its run's settings and preprocessing, and none can run code when loaded."""

import io
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from batchloom._files import replacing
from batchloom.cli.run_folder import FORMAT, RunFolder, check_format
from batchloom.sources.base import Source, hash_splits


def hash_training_rows(source: Source) -> str:
    return hash_splits({"train": source.splits()["train"]})


def find_checkpoint(path: Path) -> Path:
    """Return `path` or, for a run folder, its best checkpoint, or else its last."""
    if not path.is_dir():
        return path
    folder = RunFolder(path)
    for checkpoint in (folder.best, folder.last):
        if checkpoint.is_file():
            return checkpoint
    raise ValueError(f"{path} has no checkpoints/best.ckpt or last.ckpt. Give a folder that batchloom-train wrote.")


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(f"There is no checkpoint at {path}. batchloom-train writes them to runs/NAME/checkpoints.")
    with path.open("rb") as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # A damaged file fails in many ways, and torch's advice is to turn the safety off.
            raise ValueError(
                f"{path} is damaged, is not a checkpoint, or holds more than tensors and plain values."
            ) from None
    if not isinstance(checkpoint, dict) or "batchloom" not in checkpoint:
        raise ValueError(f"{path} was not written by batchloom-train.")
    check_format(checkpoint["batchloom"], path)
    return checkpoint


class CheckpointFiles(TorchCheckpointIO):
    """Adds `record` to each checkpoint. Lightning's own writer may copy across file systems, which is not atomic."""

    def __init__(self, record: dict[str, Any]) -> None:
        super().__init__()
        self.record = {"format": FORMAT, **record}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        checkpoint = {**checkpoint, "batchloom": self.record}
        if saved := checkpoint.get("hyper_parameters"):
            # One object among them would make the file unreadable. The commands build the model from its settings.
            checkpoint["hyper_parameters"] = {name: value for name, value in saved.items() if _loads_safely(value)}
        with replacing(Path(path)) as draft, draft.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:
                # When a write fails, torch fails again as it closes the archive, and so hides the cause.
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint(Path(path))


def _loads_safely(value: Any) -> bool:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return not torch.serialization.get_unsafe_globals_in_checkpoint(buffer)
