"""Moving columns to a device."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchloom._spans import offsets_of
from batchloom.columns import tree
from batchloom.columns.arrays import Array, blocks, own_tensor
from batchloom.columns.column import Column, Spans, as_column
from batchloom.columns.gather import row_blocks
from batchloom.columns.ragged import Ragged


def columns_to(data: Any, device: torch.device) -> Any:
    """Return the same tree of columns with their values on `device`. Strings, and what is there already, stay."""
    return tree.fold(data, lambda leaf, path: _column_to(leaf, device))


def _column_to(leaf: Any, device: torch.device) -> Any:
    column = as_column(leaf)
    if column.kind == "text" or column.device == device:
        return leaf
    if isinstance(leaf, Tensor | Ragged):
        return leaf.to(device)
    starts, lengths = column.locate(np.arange(len(column)))
    used, held = int(lengths.sum()), int(column.part_bounds()[-1])
    if used > held:  # rows overlap, as windows do
        return Spans(column.kind, [_joined_on(device, column, column.parts, held)], starts, lengths)
    values = _joined_on(device, column, (block for block, _ in row_blocks(column)), used)
    return Ragged(values, offsets_of(lengths)) if column.ragged else values


def _joined_on(device: torch.device, column: Column, arrays: Iterable[Array], count: int) -> Tensor:
    """Join arrays block by block, so that the host never holds a copy of them all."""
    joined, start = torch.empty(count, *column.features, dtype=column.dtype, device=device), 0
    for array in arrays:
        for block in blocks(array):
            joined[start : start + len(block)] = block if isinstance(block, Tensor) else own_tensor(block)
            start += len(block)
    return joined
