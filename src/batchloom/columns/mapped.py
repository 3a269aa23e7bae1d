"""Read-only arrays over files, which other processes map again instead of receiving a copy."""

import os
from typing import Any

import numpy as np


class MappedArray(np.ndarray):
    """An array, or a view of one, that lies in a `.npy` file and pickles as its place in that file."""

    def _whole(self) -> Any:
        """Return the map of the file, or None for a result computed from it, which holds its own values."""
        whole: Any = self
        while whole is not None and not isinstance(whole, np.memmap):
            whole = getattr(whole, "base", None)
        return whole if self.size else None

    def __reduce_ex__(self, protocol: Any) -> Any:
        if (whole := self._whole()) is None:
            return np.asarray(self).__reduce_ex__(protocol)
        offset = self.ctypes.data - whole.ctypes.data
        return _map_again, (str(whole.filename), whole.stamp, self.shape, self.dtype, offset, self.strides)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy() if self._whole() is None else self  # nobody can edit it


def map_file(path: str | os.PathLike[str]) -> MappedArray:
    return _map(os.path.abspath(path)).view(MappedArray)


def _stamp(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _map(path: str) -> Any:
    # Read-only, because the kernel refuses a copy-on-write map that is larger than memory.
    whole = np.load(path, mmap_mode="r", allow_pickle=False)
    whole.stamp = _stamp(path)
    return whole


def _map_again(
    path: str, stamp: tuple[int, ...], shape: tuple[int, ...], dtype: np.dtype, offset: int, strides: tuple[int, ...]
) -> MappedArray:
    whole = _map(path) if os.path.isfile(path) and _stamp(path) == stamp else None
    if whole is None or whole.stamp != stamp:
        raise ValueError(
            f"The column store {os.path.dirname(path)} was replaced or removed while it was open, so another process "
            "cannot read the same rows. Open it again with load_columns, and write new data to a new folder."
        )
    return MappedArray(shape, dtype, whole, offset, strides)
