"""A padded batch laid out in lines: where each position goes, and what it may attend to."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchloom.columns.arrays import upload
from batchloom.columns.layout import best_fit

_FILLER, _NO_KEY = -1, -2
_SLACK = 1.03  # best fit seldom fills lines to the last place


def spans(marked: np.ndarray) -> np.ndarray:
    """Mark everything from the first to the last marked position of each row.

    >>> spans(np.array([[0, 1, 0, 1, 0]], bool)).astype(int).tolist()
    [[0, 1, 1, 1, 0]]
    """
    return np.logical_or.accumulate(marked, 1) & np.logical_or.accumulate(marked[:, ::-1], 1)[:, ::-1]


def cost(shape: tuple[int, ...], hidden_size: int) -> float:
    """Estimate the work of a transformer layer on so many lines of such a width. Attention grows with the width."""
    return shape[0] * shape[1] * (1 + shape[1] / (6 * hidden_size))


def arrange(lengths: np.ndarray, hidden_size: int, widest: int) -> tuple[np.ndarray, tuple[int, int]]:
    """Return where each row starts, counted through all lines, and the number and width of the lines.

    Lines are as wide as the longest row, unless it costs less to fill one or two fewer that are a little wider.

    >>> arrange(np.array([6, 4, 4]), 64, 512)[1]
    (1, 14)
    """
    longest, total = int(lengths.max()), int(lengths.sum())
    fewest = math.ceil(total / longest)
    wider = [math.ceil(_SLACK * total / count) for count in (fewest - 1, fewest - 2) if count > 0]
    layouts = []
    for width in [longest, *(each for each in wider if each <= widest)]:
        starts, (count,) = best_fit(lengths, width)
        lines, offsets = np.divmod(starts, width)
        used = int((offsets + lengths).max())
        layouts.append((lines * used + offsets, (int(count), used)))
    return min(layouts, key=lambda layout: cost(layout[1], hidden_size))


class Marks(NamedTuple):
    """Sets of a padded batch's positions. Each includes the one before."""

    real: np.ndarray  # others attend to these
    shown: np.ndarray  # these get their outputs back
    kept: np.ndarray  # these get a place in a line


class Lines:
    """The places of one batch. It costs one copy to the device, and no wait.

    A row's places lie side by side, from its entry of `starts`. `shape` is the number of lines, and their width.
    Places that no row takes are filler.
    """

    def __init__(self, marks: Marks, starts: np.ndarray, shape: tuple[int, int], device: torch.device) -> None:
        real, shown, kept = marks
        self.padded, self.shape = real.shape, shape
        positions, lengths = np.flatnonzero(kept), kept.sum(1)
        places = np.repeat(starts - lengths.cumsum() + lengths, lengths) + np.arange(len(positions))
        rows, columns = np.divmod(positions, real.shape[1])
        # Filler repeats the first position, so its values are valid. It is a row of its own, which attends to itself.
        table = np.repeat([[0], [0], [_FILLER], [_FILLER]], shape[0] * shape[1], 1)
        table[:, places] = positions, columns, rows, np.where(real[kept], rows, _NO_KEY)
        pairs = np.stack([positions, places])[:, shown[kept]]
        uploaded = upload(np.concatenate([table.ravel(), pairs.ravel()]), device)
        self._sources, self._columns, self._query_rows, self._key_rows = uploaded[: table.size].view(4, *shape)
        self._shown_positions, self._shown_places = uploaded[table.size :].view(2, -1)

    def fold(self, values: Tensor) -> Tensor:
        """Turn `[rows, columns, ...]` into `[lines, width, ...]`."""
        return values.flatten(0, 1).index_select(0, self._sources.flatten().to(values.device)).unflatten(0, self.shape)

    def unfold(self, values: Tensor) -> Tensor:
        """Turn `[lines, width, ...]` into `[rows, columns, ...]`, with zeros where nothing is shown."""
        shown = values.flatten(0, 1).index_select(0, self._shown_places.to(values.device))
        padded = values.new_zeros(self.padded[0] * self.padded[1], *values.shape[2:])
        return padded.index_copy_(0, self._shown_positions.to(values.device), shown).unflatten(0, self.padded)

    def allowed(self, back: int, ahead: int) -> Tensor:
        """Return `[lines, 1, queries, keys]`: whether the key is real, of the query's row, and within its reach."""
        allowed = self._query_rows[:, :, None] == self._key_rows[:, None]
        queries, keys = self._columns[:, :, None], self._columns[:, None]
        if back < self.padded[1]:
            allowed &= keys >= queries - back
        if ahead < self.padded[1]:
            allowed &= keys <= queries + ahead
        return allowed[:, None]
