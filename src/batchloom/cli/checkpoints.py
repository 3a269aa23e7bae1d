"""Reads and writes checkpoints. Each holds its run's settings and preprocessing, and none can run code when loaded."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from batchloom._files import replacing
from batchloom.cli.run_folder import FORMAT, RunFolder, check_format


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
        with replacing(Path(path)) as draft, draft.open("wb") as file:
            torch.save({**checkpoint, "batchloom": self.record}, file)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint(Path(path))
