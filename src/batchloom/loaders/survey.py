"""Finding the `Shapes` of data: off its columns, off Arrow's offsets, or by reading samples."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from batchloom.collate.base import Collate
from batchloom.collate.fields import Field
from batchloom.columns import tree
from batchloom.columns.column import Column, as_column
from batchloom.columns.gather import Selection, gather_dense
from batchloom.columns.rows import Rows, columns_of
from batchloom.columns.tables import is_a, stored_keys
from batchloom.loaders.shapes import Shape, Shapes, compared_rows, default_field
from batchloom.loaders.workers import Workers, in_memory
from batchloom.sampling.keys import Key, OneKey, as_keys, field_of, has_axis, key_function, keys_of_samples


class Survey(NamedTuple):
    """How a dataset is looked at: as a collate sees it, for a strategy's key, and in its workers if it has any."""

    dataset: Any
    collate: Collate
    key: Key | None
    as_lengths: bool  # whether tuples of numbers are several lengths
    workers: Workers

    @property
    def is_free(self) -> bool:
        """Whether all rows can be seen without reading any."""
        return isinstance(self.dataset, Rows) or in_memory(self.dataset)

    def with_keys(self) -> Shapes:
        """See each row's key. There is none if the key is None and the data has no default."""
        if isinstance(self.dataset, Rows):
            return self._of_columns(self.dataset)
        if is_a(self.dataset, "datasets.Dataset") and (stored := self._of_arrow()) is not None:
            return stored
        fields, keys = self._read(None, self.key)
        if self.key is None and (found := self._by_default(fields)).keys is not None:
            return found
        return Shapes(fields, None if keys is None else as_keys(keys, as_lengths=self.as_lengths), self.key)

    def beside(self, keys: np.ndarray | None) -> Shapes:
        """See the fields, for keys that are known or not needed. A dataset is read only where keys are compared."""
        if isinstance(self.dataset, Rows):
            return Shapes(self._column_fields(self.dataset), keys, self.key)
        rows = None if in_memory(self.dataset) else compared_rows(len(self.dataset), keys)
        limits = [part.sizing.max_length for part in self.collate.parts() if part.sizing.max_length]
        if rows is not None and limits and keys is not None and keys.dtype != object and self.key is None:
            rows = np.union1d(rows, np.nonzero(keys > min(limits))[0])
        return Shapes(self._read(rows, None)[0], keys, self.key)

    def shows_lengths(self) -> bool:
        """Whether the default key varies in the rows where keys are compared."""
        fields, nodes = self._read(compared_rows(len(self.dataset)), None)
        path = default_field(fields, self._names_axes)
        return len(set(nodes or ())) > 1 if path is None else fields[path].length_varies

    def still_has(self, shapes: Shapes) -> bool:
        """Whether a dataset's keys are still those of `shapes`, in the rows where keys are compared."""
        rows = compared_rows(len(self.dataset))
        fields, keys = self._read(rows, self.key)
        found = fields[shapes.default].lengths if shapes.default in fields else keys
        if shapes.keys is None or found is None:
            return False
        return np.array_equal(as_keys(found, as_lengths=self.as_lengths), shapes.keys[rows])

    @property
    def _names_axes(self) -> bool:
        return any(part.sizing.axes for part in self.collate.parts())

    def _by_default(self, fields: dict[tree.Path, Shape]) -> Shapes:
        if (path := default_field(fields, self._names_axes)) is None:
            return Shapes(fields)
        if (lengths := fields[path].lengths).min() < 0:
            raise ValueError(
                f"Row {lengths.argmin()} has no sequence in {tree.name(path)}, so it has no key. Give every row that "
                "field, or give key= a function of a sample."
            )
        return Shapes(fields, lengths.astype(np.int64), default=path)

    def _column_fields(self, rows: Rows) -> dict[tree.Path, Shape]:
        columns = columns_of(rows.data)
        if not self._names_axes:
            return {path: _of_column(column, (0,)) for path, column in columns.items()}
        read = self.collate.split([tree.fold(rows.data, lambda leaf, path: as_column(leaf).row(0))])
        return {path: _of_column(column, read[path].axes) for path, column in columns.items() if path in read}

    def _of_columns(self, rows: Rows) -> Shapes:
        fields = self._column_fields(rows)
        if self.key is None:
            return self._by_default(fields)

        def values_of(key: OneKey) -> np.ndarray:
            if callable(key):
                blocks = self.workers.scan(rows, partial(keys_of_samples, key))
                return as_keys([each for block in blocks for each in block])
            return fields[key,].lengths if (key,) in fields and fields[key,].axes else _column_keys(rows, key)

        keys = np.column_stack(list(map(values_of, self.key))) if isinstance(self.key, tuple) else values_of(self.key)
        return Shapes(fields, as_keys(keys, as_lengths=self.as_lengths), self.key)

    def _of_arrow(self) -> Shapes | None:
        """Take lengths from a Hugging Face dataset's offsets. Return None if the key needs a scan after all."""
        names = self.key if isinstance(self.key, tuple) else (self.key,)
        named: list[Any] = [stored_keys(self.dataset, name) if isinstance(name, str) else None for name in names]
        if self.key is not None and any(each is None for each in named):
            return None
        fields = self._read(compared_rows(len(self.dataset)), None)[0]
        for path, shape in fields.items():
            plain = len(path) == 1 and shape.sizes and shape.axes in ((), (0,))
            if plain and (lengths := stored_keys(self.dataset, path[0])) is not None:
                fields[path] = shape._replace(
                    sizes=(_size(lengths), *shape.sizes[1:]), lengths=lengths, extents=None, rows=None
                )
        paths = [default_field(fields, self._names_axes)] if self.key is None else [(name,) for name in names]
        if any(
            path is None or (path in fields and fields[path].sizes and fields[path].rows is not None) for path in paths
        ):
            return None
        if self.key is None:
            return self._by_default(fields)
        keys = np.column_stack(named) if len(named) > 1 else named[0]
        return Shapes(fields, as_keys(keys, as_lengths=self.as_lengths), self.key)

    def _read(self, rows: np.ndarray | None, key: Key | None) -> tuple[dict[tree.Path, Shape], list[Any] | None]:
        """Read these rows, or all. Without a `key`, the keys are graphs' node counts, if the samples are graphs."""
        blocks = self.workers.scan(self.dataset, partial(_see, self.collate, key), rows)
        paths = dict.fromkeys(path for block in blocks for path in block.fields)
        fields = {path: _joined(blocks, path)._replace(rows=rows) for path in paths}
        has_keys = all(block.keys is not None for block in blocks)
        return fields, [each for block in blocks for each in block.keys] if has_keys else None


def _size(sizes: np.ndarray) -> int | None:
    return int(sizes[0]) if sizes.min() == sizes.max() else None


def _narrow(lengths: np.ndarray) -> np.ndarray:
    """Lengths are kept for every field, so they get the smallest type that also holds -1."""
    return lengths.astype(np.min_scalar_type(-max(int(lengths.max()), 1) - 1))


def _of_column(column: Column, axes: tuple[int, ...]) -> Shape:
    if not column.ragged and not column.features:
        return Shape("text" if column.kind == "text" else "value", (), (), np.broadcast_to(-1, len(column)))
    rows = column.row_lengths() if column.ragged else None
    sizes = column.features if rows is None else (_size(rows), *column.features)
    fixed = int(np.prod([size for axis in axes if (size := sizes[axis]) is not None]))
    lengths = np.broadcast_to(fixed, len(column))
    if rows is not None and sizes[0] is None and 0 in axes:
        lengths = _narrow(rows if fixed == 1 else rows * fixed)
    return Shape("dense" if rows is None else "list" if column.listed else "ragged", sizes, axes, lengths)


def _column_keys(rows: Rows, key: str | int) -> np.ndarray:
    leaf = field_of(rows.data, key)
    if tree.fields(leaf) is not None:
        raise TypeError(f"key={key!r} names a {type(leaf).__name__}, not one column. Give a function of a sample.")
    column = as_column(leaf, f"key={key!r}")
    if column.ragged or column.features:
        return _of_column(column, (0,)).lengths
    return as_keys(next(gather_dense(column, Selection(np.arange(len(rows)), np.array([0, len(rows)])))))


class _Block(NamedTuple):
    rows: int
    fields: dict[tree.Path, Shape]
    keys: Any


def _see(collate: Collate, key: Key | None, samples: Sequence[Any], rows: list[int]) -> _Block:
    try:
        fields = {path: _of_field(field) for path, field in collate.split(samples).items()}
    except (ValueError, TypeError):  # samples may differ in their fields, if the user's collate takes that
        fields = {path: _where_given(samples, field) for path, field in collate.split(samples[:1]).items()}

    def values_of(key: OneKey) -> list[Any]:
        named = fields.get((key,)) if isinstance(key, str | int) else None
        if named is not None and named.axes and named.lengths.min() >= 0:
            return named.lengths.tolist()
        return keys_of_samples(key_function(key), samples, rows)

    if key is None:
        return _Block(len(rows), fields, values_of("num_nodes") if hasattr(samples[0], "num_nodes") else None)
    keys = list(zip(*map(values_of, key), strict=True)) if isinstance(key, tuple) else values_of(key)
    return _Block(len(rows), fields, keys)


def _where_given(samples: Sequence[Any], first: Field) -> Shape:
    """Return the shape of a field of the first sample, in those samples that have one like it."""
    items = {0: first.items[0]}
    for row, sample in enumerate(samples if first.rank else ()):
        with suppress(KeyError):
            if has_axis(item := reduce(lambda node, name: (tree.fields(node) or {})[name], first.path, sample)):
                items[row] = item
    shape, lengths = _of_field(Field(list(items.values()), first.path, first.named_axes)), np.full(len(samples), -1)
    lengths[list(items)] = shape.lengths
    return shape._replace(lengths=_narrow(lengths))


def _of_field(field: Field) -> Shape:
    if not field.rank:
        return Shape("text" if field.is_text else "value", (), (), np.full(len(field.items), -1, np.int8))
    lengths = _narrow(np.array(field.lengths))
    if field.is_text or (field.rank == 1 and field.axes):
        return Shape("text" if field.is_text else "list", (_size(lengths),), field.axes, lengths)
    first = field.shapes[:, 0]
    filled = field.shapes[first > 0] if first.any() else field.shapes  # an empty row says nothing of its later axes
    return Shape("list", (_size(first), *map(_size, filled.T[1:])), field.axes, lengths, _narrow(field.shapes))


def _joined(blocks: list[_Block], path: tree.Path) -> Shape:
    shapes = [block.fields[path] for block in blocks if path in block.fields]
    each = [
        block.fields[path].lengths if path in block.fields else np.full(block.rows, -1, np.int8) for block in blocks
    ]
    # A block of empty lists or of None shows neither the kind nor all axes.
    model = max(shapes, key=lambda shape: (len(shape.sizes), shape.kind == "text"))
    forms = {shape.sizes for shape in shapes if shape.sizes}
    found = [
        {form[axis] for form in forms if axis < len(form) and (not axis or form[0] != 0)}
        for axis in range(len(model.sizes))
    ]
    sizes = tuple(seen.pop() if len(seen) == 1 else None for seen in found)
    lengths, extents = np.concatenate(each), [shape.extents for shape in shapes if shape.extents is not None]
    is_whole = sum(len(part) for part in extents if part.shape[1] == len(sizes)) == len(lengths)
    return Shape(
        model.kind, sizes, model.axes, lengths, np.concatenate(extents) if is_whole and None in sizes[1:] else None
    )
