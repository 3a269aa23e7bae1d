"""What a strategy and a collate must know of each other, and of the data."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from batchloom.collate.base import Collate, Sizing
from batchloom.collate.fields import Field
from batchloom.collate.group import CollateLike, Group, as_collate
from batchloom.collate.pack import Pack
from batchloom.collate.pad import Pad
from batchloom.columns import tree
from batchloom.columns.rows import Rows, ragged_columns
from batchloom.loaders.keys import probed_rows, read_rows
from batchloom.sampling.strategy import Strategy


class Fitting:
    """A strategy and a collate, fitted to each other. It reads a few rows, and only if an option calls for that."""

    def __init__(self, dataset: Any, strategy: Strategy, collate: CollateLike | None, keys: np.ndarray | None) -> None:
        self._dataset, self.keys, self.strategy = dataset, keys, strategy
        default = Pad() if strategy.pack_length is None else Pack()
        self.collate = (default if collate is None else as_collate(collate)).with_pack_length(strategy.pack_length)
        if strategy.pack_length is not None:
            self._refuse_padded_packs()
        if strategy.budgets_keys:
            multiples = [sizing.round_to for sizing in self._key_sizings("round_to", keys) if sizing.round_to]
            self.strategy = strategy.for_collate(self._pads_keys(), math.lcm(*multiples) if multiples else None)

    def planned_keys(self) -> np.ndarray | int:
        """Return the keys to plan by or, without any, the row count."""
        if self.keys is None:
            return len(self._dataset)
        return self.keys if self.strategy.matches_keys else self.truncated(self.keys)

    def truncated(self, keys: np.ndarray) -> np.ndarray:
        """Return the keys as long as the collate leaves their rows."""
        limits = [sizing.max_length for sizing in self._key_sizings("max_length", keys)]
        return np.minimum(keys, limits[0]) if len(limits) == 1 and limits[0] and keys.dtype != object else keys

    def sample_collate(self) -> Collate:
        """Return the collate, told which fields are sequences: the rows of one batch may all be equally long."""
        collate = self.collate
        if isinstance(collate, Group):  # a wrong field name need not wait for the first batch
            collate.match(read_rows(self._dataset, [0])[0], ())
        if not collate.alters_equal_lengths():
            return collate
        if isinstance(self._dataset, Rows):
            sequences = frozenset(ragged_columns(self._dataset.data))
        else:
            sequences = frozenset(path for path, field in self._probe[1].items() if field.varies)
        return collate.with_sequences(sequences)

    def _pads_keys(self) -> bool:
        """Whether the field that the keys measure comes out padded. Of a user's collate, that is assumed."""
        parts = self.collate.parts()
        if self.keys is not None and any(part.sizing.padded is False for part in parts) and len(parts) > 1:
            parts = self.collate.parts(self._key_field(self.keys))
        return any(part.sizing.padded is not False for part in parts)

    def _key_sizings(self, option: str, keys: np.ndarray | None) -> list[Sizing]:
        """Return how the field that the keys measure is padded, if any part of the collate has set this option."""
        parts = self.collate.parts()
        if keys is None or not any(getattr(part.sizing, option) for part in parts):
            return []
        path = self._key_field(keys)
        if path is not None and len(self._probe[1][path].axes) > 1:  # the keys are areas, and the options are of sides
            return []
        # A budget's keys are lengths, even where the probe finds no field to match, as after a random crop. In a
        # Group they may then be any field's: to count all its rounding is safe, but to count its truncation is not.
        applies = parts == [self.collate] or option == "round_to"
        if path is None and not (self.strategy.budgets_keys and applies):
            return []
        return [part.sizing for part in self.collate.parts(path) if part.sizing.padded or getattr(part.sizing, option)]

    def _key_field(self, keys: np.ndarray) -> tree.Path | None:
        """Return the field whose lengths the keys are, be they named, computed or ready-made."""
        rows, fields = self._probe
        wanted, named = tuple(keys[rows].tolist()), (self.strategy.key,)
        if named in fields:
            return named if fields[named].is_array else None
        matches = [path for path, field in fields.items() if field.is_array and field.lengths == wanted]
        return next(iter(matches), None)

    @cached_property
    def _probe(self) -> tuple[list[int], dict[tree.Path, Field]]:
        rows = set(probed_rows(self._dataset))
        if self.keys is not None and self.keys.dtype != object:
            rows |= {int(self.keys.argmin()), int(self.keys.argmax())}
        return sorted(rows), self.collate.split(read_rows(self._dataset, sorted(rows)))

    def _refuse_padded_packs(self) -> None:
        whole = self.collate.parts() == [self.collate]
        if self.keys is None or (whole and not self.collate.sizing.padded):
            return
        path = self._key_field(self.keys)
        if whole or (path and any(part.sizing.padded for part in self.collate.parts(path))):
            raise ValueError(
                f"Packing fills packs, but the collate would pad each row of {tree.name(path or ())} on its own. "
                "Collate it with Pack or Flat, or choose a strategy for padding, such as TokenBudget."
            )
