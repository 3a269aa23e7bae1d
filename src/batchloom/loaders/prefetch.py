"""Batches made ahead in a thread and, on CUDA, on a stream of their own."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from batchloom.loaders.transfer import used_on

_END = object()


class Ahead:
    """One pass over `batches`, of which a thread keeps `count` ready. They must draw no random numbers."""

    def __init__(self, batches: Iterator[Any], count: int, device: torch.device | None) -> None:
        self._batches, self._count = batches, count
        # A new thread would pin through GPU 0, and each rank would then hold memory there.
        start = partial(torch.cuda.set_device, torch.cuda.current_device()) if torch.cuda.is_initialized() else None
        self._thread: ThreadPoolExecutor | None = ThreadPoolExecutor(1, "batchloom-prefetch", start)
        self._stream = None
        if device is not None and device.type == "cuda":
            self._stream = torch.cuda.Stream(device)
            self._stream.wait_stream(torch.cuda.current_stream(device))  # which may still be writing the columns

    def __iter__(self) -> Iterator[Any]:
        coming: deque[Future[Any]] = deque()
        try:
            while True:
                while self._thread is not None and len(coming) <= self._count:
                    coming.append(self._thread.submit(self._make))
                batch, copied = coming.popleft().result() if coming else self._make()
                if batch is _END:
                    return
                if self._stream is not None:
                    own = torch.cuda.current_stream(self._stream.device)
                    own.wait_event(copied)
                    used_on(batch, own)
                yield batch
        finally:
            for future in coming:
                future.cancel()
            self.stop()

    def _make(self) -> tuple[Any, Any]:
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            batch = next(self._batches, _END)
        return batch, None if self._stream is None else self._stream.record_event()

    def stop(self) -> None:
        """End the thread. If the pass goes on after all, it makes its further batches itself."""
        thread, self._thread = self._thread, None
        if thread is not None:
            thread.shutdown()
