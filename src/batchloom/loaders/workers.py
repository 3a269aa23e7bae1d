"""Reading a dataset's batches, in this process or in the workers of a torch DataLoader."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from multiprocessing.context import BaseContext
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from batchloom._checks import flag, integer, optional_integer
from batchloom.collate.base import Collate
from batchloom.collate.group import OwnCollate
from batchloom.columns.arrays import host_view
from batchloom.loaders.transfer import pin
from batchloom.sampling.keys import fetch
from batchloom.sampling.randomness import Seeded

Task = tuple[int, list[int]]  # a batch's seed and rows

_PIPE_BYTES = 256 * 1024


class Fetcher(Dataset[Any]):
    """A dataset whose items are whole batches."""

    def __init__(self, dataset: Any, collate: Collate) -> None:
        self.dataset, self.collate = dataset, collate
        self._seeded = Seeded(apart=True)

    def __getitem__(self, task: Task) -> Any:
        return self._seeded(task[0], self._batch, task[1])

    def _batch(self, rows: list[int]) -> Any:
        try:
            return self._collated(fetch(self.dataset, rows), rows)
        except StopIteration as error:  # it would pass for the end of the epoch
            raise RuntimeError(f"The dataset or collate raised StopIteration on the rows {rows}.") from error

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


class Workers:
    """The options of worker processes, and any that persist between passes."""

    def __init__(
        self,
        count: int,
        persistent: bool,
        prefetch_factor: int | None,
        context: Any,
        init: Callable[[int], None] | None,
    ) -> None:
        self.count = integer("num_workers", count, 0)
        self._options: dict[str, Any] = {
            "persistent_workers": flag("persistent_workers", persistent),
            "prefetch_factor": optional_integer("prefetch_factor", prefetch_factor),
            "multiprocessing_context": context,
            "worker_init_fn": init,
        }
        if not self.count and (given := [name for name, value in self._options.items() if value]):
            raise ValueError(f"{given[0]} needs workers, but num_workers is 0. Raise num_workers, or leave it out.")
        if init is not None and not callable(init):
            raise TypeError(f"worker_init_fn is {init!r}. Give a function of the worker's number.")
        methods = torch.multiprocessing.get_all_start_methods()
        if not (context is None or context in methods or isinstance(context, BaseContext)):
            raise ValueError(f"multiprocessing_context is {context!r}. Give one of {methods}.")
        self._idle: DataLoader[Any] | None = None

    def run(self, fetcher: Fetcher, tasks: Iterable[Task], pinned: bool) -> Iterator[Any]:
        # A pass takes the workers for itself: a second one at the same time would restart them under the first.
        loader, self._idle = self._idle, None
        if loader is None:
            options = {**self._options, "worker_init_fn": partial(_start_worker, self._options["worker_init_fn"])}
            # Without a generator of its own, a DataLoader draws from the global one.
            generator = torch.Generator("cpu").manual_seed(0)
            loader = DataLoader(
                fetcher,
                None,
                sampler=_Tasks(),
                num_workers=self.count,
                collate_fn=_Box,
                pin_memory=pinned,
                generator=generator,
                **options,
            )
        assert isinstance(loader.sampler, _Tasks)
        loader.sampler.tasks = tasks
        try:
            for box in loader:
                yield box.batch
        except Exception as error:
            # torch's frames would keep the workers running until a garbage collection, which then stalls on them.
            traceback.clear_frames(error.__traceback__)
            loader = None  # a worker may have died, and its place would stay empty
            raise
        finally:
            if loader is not None and loader.persistent_workers:
                self._idle = loader

    def stop(self) -> None:
        self._idle = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": None}


class _Tasks:
    tasks: Iterable[Task] = ()

    def __iter__(self) -> Iterator[Task]:
        return iter(self.tasks)


class _Box:
    """Hides a batch from the DataLoader, whose own pinning turns tuples into lists and skips dataclasses."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch

    def pin_memory(self) -> "_Box":
        return _Box(pin(self.batch))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unbox, (bytes(_ByValue.dumps(self.batch)),)


def _unbox(sent: bytes) -> _Box:
    return _Box(ForkingPickler.loads(sent))  # from this process's own worker


class _ByValue(ForkingPickler):
    """Sends small tensors down the pipe. Setting up shared memory takes about a millisecond a tensor."""

    def reducer_override(self, value: Any) -> Any:
        dense = type(value) is Tensor and value.layout is torch.strided and not value.is_nested
        small = dense and value.nbytes <= _PIPE_BYTES and not value.is_shared()
        view = host_view(value) if small else None
        return NotImplemented if view is None else (_from_array, (view,))


def _from_array(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array)


def _start_worker(init: Callable[[int], None] | None, worker: int) -> None:
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # the user's code expects the user's dataset there
    if init is not None:
        init(worker)
