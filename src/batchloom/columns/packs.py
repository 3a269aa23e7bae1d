"""Where ragged rows go in packs: lines of one length, each with several rows end to end."""

from typing import NamedTuple

import numpy as np

from batchloom._spans import offsets_of
from batchloom.columns.gather import Placement


class Packs(NamedTuple):
    """Where the rows of a packed batch lie: in order, and in the next pack as soon as one does not fit."""

    length: int

    def place(self, lengths: np.ndarray, bounds: np.ndarray) -> Placement:
        """Do what `fill_in_order` does, for all batches at once.

        >>> Packs(4).place(np.array([3, 1, 2, 2]), np.array([0, 3, 4])).targets.tolist()
        [0, 3, 4, 8]
        """
        if lengths.max() > self.length:
            raise ValueError(f"A row has grown to more than {self.length} positions, so it fits in no pack.")
        offsets, opens_pack = offsets_of(lengths), np.zeros(len(lengths), bool)
        firsts, stops = bounds[:-1], bounds[1:]
        while len(firsts):
            opens_pack[firsts] = True
            firsts = offsets.searchsorted(offsets[firsts] + self.length, "right") - 1
            firsts, stops = firsts[firsts < stops], stops[firsts < stops]
        firsts = np.flatnonzero(opens_pack)
        shifts = np.arange(len(firsts)) * self.length - offsets[firsts]
        counts = np.diff(firsts.searchsorted(bounds))
        targets = offsets[:-1] + shifts.repeat(np.diff(firsts, append=len(lengths)))
        return Placement(lengths, targets, np.stack([counts, np.full_like(counts, self.length)], 1))

    def place_without_firsts(self, lengths: np.ndarray, bounds: np.ndarray) -> Placement:
        """Leave each row's first position to the fill."""
        placed, skipped = self.place(lengths, bounds), np.minimum(lengths, 1)
        return Placement(lengths - skipped, placed.targets + skipped, placed.shapes, skipped)
