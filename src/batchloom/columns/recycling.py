"""Memory for large batches. The system maps a new block page by page, which can take half as long as the copy."""

import math
import sys

import numpy as np
from numpy.typing import DTypeLike

_LARGE_BYTES = 1 << 20  # the allocator itself reuses smaller blocks
_BLOCKS = 4
_UNUSED = 2  # references: that of the list, and the argument of `getrefcount`


class Recycler:
    """Hands out a block again once nothing refers to it. Every view of it, and so every tensor, counts."""

    def __init__(self) -> None:
        self._blocks: list[np.ndarray] = []

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike | None) -> np.ndarray:
        """Like `np.empty`, but the array may lie in a block twice as large as the largest so far."""
        size, blocks = math.prod(shape) * np.dtype(dtype).itemsize, self._blocks
        if size < _LARGE_BYTES:
            return np.empty(shape, dtype)
        unused = [number for number in range(len(blocks)) if sys.getrefcount(blocks[number]) == _UNUSED]
        if fitting := [number for number in unused if len(blocks[number]) >= size]:
            return np.ndarray(shape, dtype, blocks[fitting[0]])
        if unused or len(blocks) == _BLOCKS:
            del blocks[unused[0] if unused else 0]
        blocks.append(np.empty(2 * size if unused else size, np.uint8))  # one that was outgrown gets room to spare
        return np.ndarray(shape, dtype, blocks[-1])
