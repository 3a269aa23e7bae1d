"""Arithmetic on runs of consecutive positions, which describe both ragged rows and the batches of a plan."""

import numpy as np
from numpy.typing import ArrayLike


def offsets_of(lengths: ArrayLike) -> np.ndarray:
    """Return where each run starts, and where the last one ends.

    >>> offsets_of([2, 0, 3]).tolist()
    [0, 2, 2, 5]
    """
    lengths = np.asarray(lengths, dtype=np.int64)
    offsets = np.zeros(len(lengths) + 1, dtype=np.int64)
    lengths.cumsum(out=offsets[1:])
    return offsets


def positions(starts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    """Return every position of every run, run after run.

    >>> positions(np.array([10, 5]), np.array([2, 3])).tolist()
    [10, 11, 5, 6, 7]
    """
    found = (starts + lengths - lengths.cumsum()).repeat(lengths)
    found += np.arange(len(found))
    return found
