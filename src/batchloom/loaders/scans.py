"""One number for each row of some shards, found a window at a time. Ranks share the work, and a cache keeps it."""

import io
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from batchloom import hosts
from batchloom._files import replacing
from batchloom.loaders.corpus import Corpus


@dataclass(eq=False)
class Scan:
    """Calling it gives what `measure` finds in the columns `names` of a window.

    `what` describes the measure in plain values. With None, as for a user's function, nothing is shared or cached.
    """

    corpus: Corpus
    windows: Sequence[np.ndarray]
    names: Sequence[str]
    measure: Callable[[int, pa.Table], np.ndarray]
    what: Any
    _own: dict[str, np.ndarray] = field(default_factory=dict)

    def run(self) -> None:
        """Measure the windows that nobody else has begun. Each rank starts elsewhere."""
        rank, ranks = hosts.job_ranks()
        for window in np.roll(np.arange(len(self.windows)), -len(self.windows) * rank // ranks).tolist():
            name = self._name(window)
            if self._kept(name) is None and (self.what is None or hosts.claim(name)):
                self._keep(name, found := self._measured(window))
                if self.what is not None and ranks > 1:
                    hosts.publish(name, _as_bytes(found))

    def __call__(self, window: int) -> np.ndarray:
        if (found := self._kept(name := self._name(window))) is None:
            sent = None if self.what is None else hosts.published(name)
            found = self._measured(window) if sent is None else np.load(io.BytesIO(sent), allow_pickle=False)
            self._keep(name, found)
        return found

    def _name(self, window: int) -> str:
        return self.corpus.name_of(self.windows[window], self.what)

    def _measured(self, window: int) -> np.ndarray:
        with closing(self.corpus.read([self.windows[window]], self.names)) as tables:
            found = self.measure(window, next(tables))
        is_count = found.dtype.kind == "i" and found.min() >= 0
        return found.astype(np.min_scalar_type(found.max())) if is_count else found

    def _file(self, name: str) -> Path | None:
        return None if self.corpus.cache is None or self.what is None else self.corpus.cache / f"{name}.npy"

    def _kept(self, name: str) -> np.ndarray | None:
        if (file := self._file(name)) is None:
            return (self._own if self.what is None else self.corpus.scanned).get(name)
        with suppress(OSError, ValueError, EOFError):  # a damaged file is written again
            return np.load(file, allow_pickle=False)
        return None

    def _keep(self, name: str, found: np.ndarray) -> None:
        if (file := self._file(name)) is None:
            (self._own if self.what is None else self.corpus.scanned)[name] = found
            return
        with replacing(file) as draft:
            draft.write_bytes(_as_bytes(found))


def _as_bytes(array: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()
