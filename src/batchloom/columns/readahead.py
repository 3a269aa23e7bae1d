"""Reading scattered rows of a memory-mapped file from a cold disk.

At each page that is missing, Linux also reads the pages around it, which may be hundreds of times a row's size. Pages
that were asked for beforehand are read alone, and many at once. To ask costs a system call a row, so that is done only
while the disk is being read.
"""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import numpy as np

from batchloom.columns.arrays import Array, row_bytes

_PROBE_ROWS = 16

if sys.platform == "linux":
    import resource

    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Readahead:
    """Asks for the pages of contiguous `parts`, which start at the positions `bounds`."""

    def __init__(self, parts: Sequence[Array], bounds: np.ndarray) -> None:
        self._bounds, self._width = bounds, row_bytes(parts[0])
        self._addresses = np.array([np.asarray(part).ctypes.data for part in parts], np.int64)
        self._blocks_read: int | None = None

    @staticmethod
    def serves(parts: Sequence[Array]) -> bool:
        """Whether these may lie in files. Arrow's arrays and a store's are read-only."""
        arrays = (part for part in parts if isinstance(part, np.ndarray))
        return sys.platform == "linux" and any(isinstance(it, np.memmap) or not it.flags.writeable for it in arrays)

    def request(self, starts: np.ndarray, lengths: np.ndarray | int) -> None:
        """Call this before each read. If the thread has used the disk since the last call, it asks for these spans."""
        before, self._blocks_read = self._blocks_read, _blocks_read()
        if before == self._blocks_read:
            return
        ends = starts + lengths
        if len(starts) > 1 and np.array_equal(starts[1:], ends[:-1]):
            return  # rows in order gain from the system's own readahead
        if before is None:
            step = -(-len(starts) // _PROBE_ROWS)
            self._ask(starts[::step], ends[::step])
        if before is not None or _blocks_read() != self._blocks_read:
            self._ask(starts, ends)

    def _ask(self, starts: np.ndarray, ends: np.ndarray) -> None:
        numbers = self._bounds[1:-1].searchsorted(starts, "right")
        origins = self._addresses[numbers] - self._bounds[numbers] * self._width
        first_pages = (origins + starts * self._width) // mmap.PAGESIZE * mmap.PAGESIZE
        order = first_pages.argsort()
        first_pages, stops = first_pages[order], np.maximum.accumulate((origins + ends * self._width)[order])
        apart = np.flatnonzero(first_pages[1:] > stops[:-1])
        runs = zip(first_pages[np.append(0, apart + 1)].tolist(), stops[np.append(apart, -1)].tolist(), strict=True)
        for address, stop in runs:
            _madvise(address, stop - address, mmap.MADV_WILLNEED)


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
