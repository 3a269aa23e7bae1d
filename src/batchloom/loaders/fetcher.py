"""Making one batch of a dataset, in this process or in a worker."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset

from batchloom.collate.base import Collate
from batchloom.collate.group import OwnCollate
from batchloom.loaders.transform import Transform, transformed
from batchloom.sampling.keys import fetch
from batchloom.sampling.randomness import Seeded, seeded_on

Task = tuple[int, list[int]]  # a batch's seed and rows


class Fetcher(Dataset[Any]):
    """A dataset whose items are whole batches. With `stacks`, the collate would only stack rows of one shape."""

    def __init__(self, dataset: Any, collate: Collate, transform: Transform | None, stacks: bool) -> None:
        self.dataset, self.collate, self.transform = dataset, collate, transform
        self._gathers = stacks and _holds_tensors(dataset)
        # Seeding takes as long as a small batch, and only a user's code draws.
        in_memory = self._gathers or type(dataset) in (list, tuple)
        draws = not in_memory or collate.runs_user_code or transform is not None
        self._seeded = Seeded(apart=True) if draws else None

    def __getitem__(self, task: Task) -> Any:
        seed, rows = task
        if self._seeded is None:
            return self._batch(rows)
        if self.transform is None:
            return self._seeded(seed, self._batch, rows)
        return self._seeded(seed, seeded_on, None, seed, self._batch, rows)

    def _batch(self, rows: list[int]) -> Any:
        try:
            batch = _gathered(self.dataset, rows) if self._gathers else self._collated(fetch(self.dataset, rows), rows)
            return transformed(batch, self.transform)
        except StopIteration as error:  # it would pass for the end of the epoch
            raise RuntimeError(f"The dataset, collate or transform raised StopIteration on the rows {rows}.") from error

    def _collated(self, samples: Any, rows: list[int]) -> Any:
        function = self.collate.function if isinstance(self.collate, OwnCollate) else None
        if function is None and (isinstance(samples, Mapping) or len(samples) != len(rows)):
            raise TypeError(
                f"The dataset's __getitems__ gave a {type(samples).__name__} of {len(samples)} for {len(rows)} rows. "
                "Return one sample per row or, for a ready batch, pass a collate function that returns its argument."
            )
        try:
            return (function or self.collate)(samples)
        except Exception as error:
            absent = (
                [row for row, each in zip(rows, samples, strict=False) if each is None] if type(samples) is list else []
            )
            error.add_note(f"Row {absent[0]} is None." if absent else f"The samples are, in order, the rows {rows}.")
            raise


def _holds_tensors(dataset: Any) -> bool:
    """Whether the rows are those of plain tensors. A subclass may read them in any way."""
    if type(dataset) is Subset:
        return _holds_tensors(dataset.dataset)
    return type(dataset) is TensorDataset and all(
        type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested for tensor in dataset.tensors
    )


def _gathered(dataset: Any, rows: list[int]) -> tuple[Tensor, ...]:
    while type(dataset) is Subset:
        indices, dataset = dataset.indices, dataset.dataset
        rows = [int(indices[row]) for row in rows]
    index = torch.from_numpy(np.array(rows))
    return tuple(tensor[index].contiguous() for tensor in dataset.tensors)
