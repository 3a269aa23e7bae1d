"""Read-only arrays over files, which other processes map again instead of receiving a copy."""

import os
from typing import Any

import numpy as np


class MappedArray(np.ndarray):
    """An array, or a view of one, that lies in a `.npy` file and pickles as its place in that file."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        whole: Any = self
        while whole is not None and not isinstance(whole, np.memmap):
            whole = getattr(whole, "base", None)
        if whole is None or self.size == 0:  # a result computed from the file, which holds its own values
            return np.asarray(self).__reduce_ex__(protocol)
        offset = self.ctypes.data - whole.ctypes.data
        return _map_again, (str(whole.filename), self.shape, self.dtype, offset, self.strides)


def map_file(path: str | os.PathLike[str]) -> MappedArray:
    # Read-only, because the kernel refuses a copy-on-write map that is larger than memory.
    return np.load(os.path.abspath(path), mmap_mode="r", allow_pickle=False).view(MappedArray)


def _map_again(
    path: str, shape: tuple[int, ...], dtype: np.dtype, offset: int, strides: tuple[int, ...]
) -> MappedArray:
    return MappedArray(shape, dtype, np.load(path, mmap_mode="r", allow_pickle=False), offset, strides)
