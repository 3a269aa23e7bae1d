"""What the data shows of its fields' lengths, and which field's lengths the keys are."""

from functools import cached_property
from typing import Any

import numpy as np

from batchloom.collate.base import Collate, Sizing
from batchloom.collate.fields import Field
from batchloom.columns import tree
from batchloom.columns.rows import Rows, ragged_columns
from batchloom.loaders.keys import RowKeys, probed_rows, read_rows
from batchloom.sampling.keys import Key, scan


class Probe:
    """The fields of a few rows, as a collate sees them. The rows are read when first asked for."""

    def __init__(self, dataset: Any, collate: Collate, keys: np.ndarray | None) -> None:
        self.dataset, self.collate, self._keys = dataset, collate, keys

    @cached_property
    def rows(self) -> list[int]:
        rows, keys = set(probed_rows(self.dataset)), self._keys
        if keys is not None and keys.dtype != object:
            rows.update(np.append(keys.argmin(0), keys.argmax(0)).tolist())
        return sorted(rows)

    @cached_property
    def fields(self) -> dict[tree.Path, Field]:
        return self.collate.split(read_rows(self.dataset, self.rows))

    def sizing(self, path: tree.Path) -> Sizing:
        """Return how a field comes out. Where several collates share it, nothing is known."""
        parts = self.collate.parts(path)
        return parts[0].sizing if len(parts) == 1 else Sizing()

    def column_lengths(self, path: tree.Path) -> np.ndarray | None:
        """Return a field's length in every row, if that takes no reading."""
        columns = ragged_columns(self.dataset.data) if isinstance(self.dataset, Rows) else {}
        return columns[path].row_lengths() if path in columns and self.fields[path].axes == (0,) else None

    def lengths(self, path: tree.Path, rows: np.ndarray) -> np.ndarray:
        """Return a field's length in these rows."""
        if (every := self.column_lengths(path)) is not None:
            return every[rows]
        return scan(self.dataset, lambda sample: self.collate.split([sample])[path].lengths[0], rows)


class Measure:
    """One number of each row's key. It may be a field's length, but also a cost, a duration or a bound."""

    def __init__(self, probe: Probe, keys: RowKeys, place: int, key: Key | None) -> None:
        self._probe, self._keys, self._place, self._key = probe, keys, place, key
        self.values = keys.values if keys.values.ndim == 1 else keys.values[:, place]

    @property
    def is_default(self) -> bool:
        return self._key is None and self._keys.values.ndim == 1 and not self._keys.ready_made

    @cached_property
    def paths(self) -> list[tree.Path]:
        """The field that the key names, or else those that are as long as the keys say in the probed rows."""
        fields, wanted = self._probe.fields, tuple(self.values[self._probe.rows].tolist())
        if (self._key,) in fields and fields[self._key,].is_array:
            return [(self._key,)]
        paths = [path for path, field in fields.items() if field.is_array and field.lengths == wanted]
        return paths[:1] if self.is_default else paths

    @property
    def names_a_value(self) -> bool:
        field = self._probe.fields.get((self._key,))
        return field is not None and not field.is_array

    def bounds_all_sequences(self) -> bool:
        """Whether the keys look like upper bounds of the lengths, as for a dataset that crops at random."""
        keys, varying = self.values[self._probe.rows], [each for each in self._probe.fields.values() if each.varies]
        return keys.dtype != object and not (keys % 1).any() and all((keys >= each.lengths).all() for each in varying)

    def holds_above(self, limit: int) -> bool:
        """Whether each key above `limit` is known to be its row's length in the first of `paths`.

        A probe cannot tell, so unless a dataset's keys were taken from that field, those rows are read once more.
        """
        if not self.paths:
            return False
        path, fields = self.paths[0], self._probe.fields
        first = next(each for each, field in fields.items() if field.rank)
        named = path == (self._key,) or (self.is_default and path == first)
        if named and not (self._keys.ready_made and isinstance(self._probe.dataset, Rows)):
            return True
        asked = self._place, path, fields[path].axes, limit
        if asked not in self._keys.checked:
            rows = np.flatnonzero(self.values > limit)
            self._keys.checked[asked] = not len(rows) or np.array_equal(
                self._probe.lengths(path, rows), self.values[rows]
            )
        return self._keys.checked[asked]
