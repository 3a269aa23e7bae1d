"""What a strategy and a collate must know of each other, and of the data."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from batchloom.collate.base import Collate
from batchloom.collate.fields import Field, split_fields
from batchloom.collate.group import Group, as_collate
from batchloom.collate.pack import Pack
from batchloom.collate.pad import Pad
from batchloom.collate.sequences import SequenceCollate
from batchloom.columns import tree
from batchloom.columns.rows import Rows, ragged_columns
from batchloom.loaders.keys import read_rows
from batchloom.sampling.packing import Packing
from batchloom.sampling.strategies import TokenBudget

_PROBE_ROWS = 64


class Pairing:
    """A strategy and a collate, fitted to each other. It reads a few rows, and only if an option calls for that."""

    def __init__(self, dataset: Any, strategy: Any, collate: Any, keys: np.ndarray | None) -> None:
        self._dataset, self._keys = dataset, keys
        self.strategy = strategy
        length = strategy.pack_length if isinstance(strategy, Packing) else None
        default = Pad() if length is None else Pack()
        self.collate = _with_pack_length(default if collate is None else as_collate(collate), length)
        if isinstance(strategy, Packing):
            self._refuse_padded_packs()
        if isinstance(strategy, TokenBudget):
            multiples = [pad.round_to for pad in self._key_pads("round_to", keys) if pad.round_to]
            if multiples:
                self.strategy = strategy.replace(round_to=math.lcm(strategy.round_to or 1, *multiples))

    def truncated(self, keys: np.ndarray) -> np.ndarray:
        """Return the keys as long as the collate leaves their rows."""
        limits = [pad.max_length for pad in self._key_pads("max_length", keys)]
        return np.minimum(keys, limits[0]) if len(limits) == 1 and limits[0] and keys.dtype != object else keys

    def sample_collate(self) -> Collate:
        """Return the collate, told which fields are sequences: the rows of one batch may all be equally long."""
        collate = self.collate
        if isinstance(collate, Group):  # a wrong field name need not wait for the first batch
            collate.match(read_rows(self._dataset, [0])[0], ())
        if not isinstance(collate, SequenceCollate) or not collate.alters_equal_lengths():
            return collate
        if isinstance(self._dataset, Rows):
            sequences = frozenset(ragged_columns(self._dataset.data))
        else:
            sequences = frozenset(path for path, field in self._probe[1].items() if field.varies)
        return collate.with_sequences(sequences)

    def _key_pads(self, option: str, keys: np.ndarray | None) -> list[Pad]:
        """Return the `Pad` of the field that the keys measure, if any `Pad` has set this option."""
        if keys is None or not any(getattr(part, option, None) for part in self.collate.parts()):
            return []
        path = self._key_field(keys)
        # A budget's keys are lengths, even where the probe finds no field to match, as after a random crop. In a
        # Group they may then be any field's: to count all its rounding is safe, but to count its truncation is not.
        applies = isinstance(self.collate, Pad) or option == "round_to"
        if path is None and not (isinstance(self.strategy, TokenBudget) and applies):
            return []
        return [part for part in self.collate.parts(path) if isinstance(part, Pad)]

    def _key_field(self, keys: np.ndarray) -> tree.Path | None:
        """Return the field whose lengths the keys are, be they named, computed or ready-made."""
        rows, fields = self._probe
        wanted, named = tuple(keys[rows].tolist()), (getattr(self.strategy, "key", None),)
        if named in fields:
            return named if fields[named].is_array else None
        matches = [path for path, field in fields.items() if field.is_array and field.lengths == wanted]
        return next(iter(matches), None)

    @cached_property
    def _probe(self) -> tuple[list[int], dict[tree.Path, Field]]:
        rows = set(np.linspace(0, len(self._dataset) - 1, _PROBE_ROWS).astype(int).tolist())
        if self._keys is not None and self._keys.dtype != object:
            rows |= {int(self._keys.argmin()), int(self._keys.argmax())}
        return sorted(rows), split_fields(read_rows(self._dataset, sorted(rows)))

    def _refuse_padded_packs(self) -> None:
        if self._keys is None or not isinstance(self.collate, Pad | Group):
            return
        path = self._key_field(self._keys)
        if isinstance(self.collate, Pad) or (path and any(isinstance(part, Pad) for part in self.collate.parts(path))):
            raise ValueError(
                f"Packing fills packs, but the collate would pad each row of {tree.name(path or ())} on its own. "
                "Collate it with Pack or Flat, or choose a strategy for padding, such as TokenBudget."
            )


def _with_pack_length(collate: Collate, length: int | None) -> Collate:
    if isinstance(collate, Group):
        return collate.replace(fields={key: _with_pack_length(part, length) for key, part in collate.fields.items()})
    if not isinstance(collate, Pack):
        return collate
    if length is None and collate.length is None:
        raise ValueError("Pack has no length. Give it one, or use it with the Packing strategy.")
    if length is not None and collate.length not in (None, length):
        raise ValueError(f"Packing plans packs of {length}, but Pack has length={collate.length}. Leave Pack's out.")
    return collate.replace(length=length or collate.length)
