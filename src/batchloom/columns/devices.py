"""Moving columns to a device."""

from typing import Any

import torch

from batchloom.columns import tree
from batchloom.columns.arrays import on_device
from batchloom.columns.ragged import Ragged


def columns_to(data: Any, device: torch.device) -> Any:
    """Return the same tree of columns with their values on `device`. Those that are there already are not copied."""
    return tree.fold(data, lambda leaf, path: _column_to(leaf, device))


def _column_to(leaf: Any, device: torch.device) -> Any:
    return leaf.to(device) if isinstance(leaf, Ragged) else on_device(leaf, device)
