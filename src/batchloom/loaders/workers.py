"""Reading a dataset's batches in the workers of a torch DataLoader."""

import copy
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from multiprocessing.context import BaseContext
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from batchloom._checks import flag, integer, optional_integer
from batchloom.columns.arrays import host_view
from batchloom.loaders.fetcher import Task
from batchloom.loaders.transfer import pin

_PIPE_BYTES = 256 * 1024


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

    @property
    def forks(self) -> bool:
        """Whether workers inherit this process's objects, and need no pickle of them."""
        context = self._options["multiprocessing_context"]
        method = context.get_start_method() if isinstance(context, BaseContext) else context
        default = torch.multiprocessing.get_start_method(allow_none=True)
        return (method or default or torch.multiprocessing.get_all_start_methods()[0]) == "fork"

    def for_one_pass(self) -> "Workers":
        """Return the same options, for workers that end with their pass."""
        other = copy.copy(self)
        other._options = {**self._options, "persistent_workers": False}
        return other

    def run(self, fetcher: Dataset[Any], tasks: Iterable[Task], pinned: bool) -> Generator[Any, None, None]:
        """Yield `fetcher[task]` for each task. In a worker, the user's code sees `fetcher.dataset` as its dataset."""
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
