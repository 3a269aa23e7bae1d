"""What a strategy and a collate must know of each other, and of the data."""

import math
from typing import Any

import numpy as np

from batchloom.collate.base import Collate, Sizing
from batchloom.collate.group import CollateLike, Group, as_collate
from batchloom.collate.pack import Pack
from batchloom.collate.pad import Pad
from batchloom.columns import tree
from batchloom.columns.rows import Rows, ragged_columns
from batchloom.loaders.keys import RowKeys, read_rows
from batchloom.loaders.measures import Measure, Probe
from batchloom.loaders.overflow import in_pieces
from batchloom.loaders.overrun import warn_of_overrun
from batchloom.sampling.keys import PerRow
from batchloom.sampling.planner import Planner
from batchloom.sampling.strategy import Multiple, Strategy
from batchloom.sampling.weights import checked_weights


class Fitting:
    """A strategy and a collate, fitted to each other. It reads a few rows, and only if an option calls for that."""

    def __init__(self, dataset: Any, strategy: Strategy, collate: CollateLike | None, keys: RowKeys | None) -> None:
        self._dataset, self.row_keys, self.strategy = dataset, keys, strategy
        self.keys = None if keys is None else keys.values
        default = Pad() if strategy.pack_length is None else Pack()
        self.collate = (default if collate is None else as_collate(collate)).with_pack_length(strategy.pack_length)
        self._probe = Probe(dataset, self.collate, self.keys)
        self._measures = [] if keys is None else self._measures_of(keys)
        if strategy.pack_length is not None:
            self._refuse_padded_packs()
        self.strategy = strategy.for_collate(not strategy.budgets_keys or self._pads_keys(), self._multiple())
        self.pieces, self.served = None, dataset  # `served` has the rows that plans number
        if keys is not None and strategy.pack_length is not None:
            self.pieces = strategy.pieces(self.truncated(keys))
            if self.pieces is not None:
                self.served = in_pieces(dataset, keys.values, self.pieces, self._probe.rows)

    @property
    def splits_rows(self) -> bool:
        return len(self.served) > len(self._dataset)

    def planned_keys(self) -> np.ndarray | int:
        """Return the keys to plan by or, without any, the row count."""
        if self.row_keys is None:
            return len(self._dataset)
        if self.pieces is not None and self.splits_rows:
            return self.pieces.lengths
        return self.row_keys.values if self.strategy.matches_keys else self.truncated(self.row_keys)

    def planned_weights(self, weights: PerRow | None) -> PerRow | None:
        """Return the weights to plan by: each piece of a row has that row's."""
        if weights is None or self.pieces is None:
            return weights
        return checked_weights(weights, len(self._dataset))[self.pieces.rows]

    def truncated(self, keys: RowKeys) -> np.ndarray:
        """Return the keys as long as the collate leaves their rows."""
        limits = [self._max_length(measure) for measure in self._measures_of(keys)]
        if not any(limits):
            return keys.values
        return np.minimum(keys.values, np.array([limit or keys.values.max() for limit in limits]))

    def warn_of_overrun(self, planner: Planner) -> None:
        """Warn where the default key leaves out a field or axis that breaks the strategy's budget."""
        if self.strategy.budget is not None and self._measures and self._measures[0].is_default:
            warn_of_overrun(self._probe, self._measures[0], lambda: planner.plan(0), self.strategy.budget)

    def sample_collate(self) -> Collate:
        """Return the collate, told which fields are sequences: the rows of one batch may all be equally long."""
        collate = self.collate
        if isinstance(collate, Group):  # a wrong field name need not wait for the first batch
            collate.match(read_rows(self._dataset, [0])[0], ())
        if not collate.alters_equal_lengths():
            return collate
        if isinstance(self._dataset, Rows):
            sequences = frozenset(ragged_columns(self.served.data))
        else:
            sequences = frozenset(path for path, field in self._probe.fields.items() if field.varies)
            if self.pieces is not None:  # rows of one length have pieces of several
                sequences |= set(self._measures[0].paths)
        return collate.with_sequences(sequences)

    def _measures_of(self, keys: RowKeys) -> list[Measure]:
        if keys.values.dtype == object:
            return []
        key, count = self.strategy.key, keys.values[0].size
        if not (isinstance(key, tuple) and len(key) == count):
            return [Measure(self._probe, keys, place, key if count == 1 else None) for place in range(count)]
        return [Measure(self._probe, keys, place, each) for place, each in enumerate(key)]

    @property
    def _whole(self) -> bool:
        """Whether one collate treats all fields."""
        return self.collate.parts() == [self.collate]

    def _pads_keys(self) -> bool:
        """Whether the field that the keys measure comes out padded. Of a user's collate, that is assumed."""
        parts = self.collate.parts()
        if self._measures and any(part.sizing.padded is False for part in parts) and len(parts) > 1:
            parts = self.collate.parts(next(iter(self._measures[0].paths), None))
        return any(part.sizing.padded is not False for part in parts)

    def _sizings(self, measure: Measure) -> list[Sizing]:
        """Return how the fields come out whose lengths the keys seem to be."""
        if measure.names_a_value and not self.strategy.budgets_keys:
            return []
        # With several axes the keys are areas, and the options are of sides.
        return [self._probe.sizing(path) for path in measure.paths if len(self._probe.fields[path].axes) == 1]

    def _max_length(self, measure: Measure) -> int | None:
        """Return where the keys are cut. A wrong guess would break a budget, so this takes no guess."""
        if not any(part.sizing.max_length for part in self.collate.parts()):
            return None
        if measure.is_default and not measure.paths:  # the first sequence, cropped at random
            return self.collate.sizing.max_length if self._whole and self.strategy.budgets_keys else None
        limits = [sizing.max_length or 0 for sizing in self._sizings(measure)]
        return max(limits) if limits and all(limits) and measure.holds_above(max(limits)) else None

    def _multiple(self) -> Multiple:
        if not any(part.sizing.round_to for part in self.collate.parts()):
            return None
        multiples = [self._multiple_of(measure) for measure in self._measures]
        return np.array([each or 1 for each in multiples]) if len(multiples) > 1 else next(iter(multiples), None)

    def _multiple_of(self, measure: Measure) -> int | None:
        sizings = self._sizings(measure)[:1]
        # Upper bounds hold a budget only if they are rounded like the lengths that they stand for.
        if not measure.paths and self.strategy.budgets_keys and (measure.is_default or measure.bounds_all_sequences()):
            sizings = [part.sizing for part in self.collate.parts()]
        multiples = [sizing.round_to for sizing in sizings if sizing.round_to]
        return math.lcm(*multiples) if multiples else None

    def _refuse_padded_packs(self) -> None:
        if not self._measures or (self._whole and not self.collate.sizing.padded):
            return
        path = next(iter(self._measures[0].paths), None)
        if self._whole or (path and any(part.sizing.padded for part in self.collate.parts(path))):
            raise ValueError(
                f"Packing fills packs, but the collate would pad each row of {tree.name(path or ())} on its own. "
                "Collate it with Pack or Flat, or choose a strategy for padding, such as TokenBudget."
            )
