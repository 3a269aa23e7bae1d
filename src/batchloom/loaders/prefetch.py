"""Batches made ahead in a thread and, on CUDA, on a stream of their own."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from queue import SimpleQueue
from typing import Any

import torch

from batchloom.loaders.transfer import used_on

_END, _FAILED, _STOPPED = object(), object(), object()


class Ahead:
    """One pass over `batches`, of which a thread keeps `count` ready. They must draw no random numbers."""

    def __init__(self, batches: Iterator[Any], count: int, device: torch.device | None) -> None:
        self._batches, self._count = batches, count
        self._thread: threading.Thread | None = None
        self._stopped = False
        # Each order asks for one more batch. It carries a used one, so that freeing that does not hold up the loop.
        self._orders: SimpleQueue[Any] = SimpleQueue()
        self._made: SimpleQueue[tuple[Any, Any]] = SimpleQueue()
        self._stream = None
        if device is not None and device.type == "cuda":
            self._stream = torch.cuda.Stream(device)
            self._stream.wait_stream(torch.cuda.current_stream(device))  # which may still be writing the columns

    def __iter__(self) -> Iterator[Any]:
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._thread = threading.Thread(target=self._work, args=(gpu,), name="batchloom-prefetch", daemon=True)
        self._thread.start()
        for _ in range(self._count):
            self._orders.put(None)
        batch, alone = None, False
        try:
            while True:
                if not alone:
                    self._orders.put(batch)
                    batch, copied = self._made.get()
                    alone = batch is _STOPPED
                if alone:
                    batch, copied = self._make()
                if batch is _END:
                    return
                if batch is _FAILED:
                    raise copied
                if self._stream is not None:
                    own = torch.cuda.current_stream(self._stream.device)
                    own.wait_event(copied)
                    used_on(batch, own)
                yield batch
        finally:
            self.stop()

    def _work(self, gpu: int | None) -> None:
        try:
            if gpu is not None:  # a new thread would pin through GPU 0, and each rank would then hold memory there
                torch.cuda.set_device(gpu)
            used: deque[Any] = deque(maxlen=1)  # by the next order, the loop has let go of this one
            while not self._stopped:
                used.append(self._orders.get())
                if not self._stopped:
                    self._made.put(self._make())
            self._made.put((_STOPPED, None))
        except BaseException as error:
            self._made.put((_FAILED, error))

    def _make(self) -> tuple[Any, Any]:
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            batch = next(self._batches, _END)
        return batch, None if self._stream is None else self._stream.record_event()

    def stop(self) -> None:
        """End the thread. If the pass goes on after all, it makes its further batches itself."""
        self._stopped = True
        self._orders.put(None)
        # A garbage collection may get here in any thread.
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()
