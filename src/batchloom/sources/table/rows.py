"""Which rows of a table are kept, and how those of a group become one sequence."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from batchloom._spans import offsets_of
from batchloom.sources.raw import RawColumn, RawRows, group_numbers, kept_rows

log = logging.getLogger(__name__)


def arranged(rows: RawRows, keys: list[RawColumn], file: str, place: Callable[[int], str]) -> RawRows:
    """Return the usable rows or, if there are `keys`, one sequence for each of their groups."""
    kept, task = _usable_rows(file, rows, keys), rows.settled["task"]
    if task == "tagging":
        _check_tags(rows, kept, bool(keys), place)
    elif task == "regression" and rows.target is not None:
        _warn_of_totals(rows.target, kept, place)
    rows = _grouped(rows, keys, kept, place) if keys else rows.take(kept)
    if task == "tagging" and rows.target is not None and 1 < len(rows) == len(rows.target.values):
        log.warning(
            "Each of the %d sequences of %s has one token. If the file has a token a row, put a blank line after each "
            "sentence and nowhere else, or name the column that tells the sentences apart in group_by.",
            *(len(rows), file),
        )
    return rows


def group_values(name: str, values: np.ndarray, keys: list[RawColumn], place: Callable[[int], str]) -> np.ndarray:
    """Return the one value that each group to predict has in a column."""
    groups, firsts, named = _groups(keys)
    if len(odd := np.flatnonzero((values != values[firsts[groups]]) & named[groups])):
        raise ValueError(
            f"The column {name!r} changes within a group, in {place(int(odd[0]))}, so it has no one value to keep "
            "beside that group's prediction. Keep only columns that are constant in a group."
        )
    return values[firsts[named]]


def _groups(keys: list[RawColumn]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's group, each group's first row, and which groups have a value for every key."""
    groups = group_numbers(keys)
    firsts = np.unique(groups, return_index=True)[1]
    return groups, firsts, ~np.any([key.missing()[firsts] for key in keys], axis=0)


def _grouped(rows: RawRows, keys: list[RawColumn], kept: np.ndarray, place: Callable[[int], str]) -> RawRows:
    """Return one row per group, in order of first appearance, made of its `kept` rows in file order.

    Rows with a target lose the groups of which nothing is kept. Rows for prediction keep them, as empty sequences.
    """
    groups, firsts, named = _groups(keys)
    order = kept[groups[kept].argsort(kind="stable")]
    sizes = np.bincount(groups[order], minlength=groups.max() + 1)
    sizes = sizes[named if rows.target is None else sizes > 0]
    offsets = offsets_of(sizes)

    def joined(column: RawColumn) -> RawColumn:
        column = column.take(order)
        return replace(column, offsets=offsets if column.offsets is None else column.offsets[offsets])

    def constant(column: RawColumn, fix: str) -> RawColumn:
        leaders = order[offsets[:-1]]
        own_first = leaders.repeat(sizes)
        if len(odd := np.flatnonzero(column.values[order] != column.values[own_first])):
            row, first = int(order[odd[0]]), int(own_first[odd[0]])
            group = ", ".join(f"{key.name}={key.at(row)!r}" for key in keys)
            raise ValueError(
                f"The column {column.name!r} must be constant in a group, but in the group {group} it changes from "
                f"{column.at(first)!r} to {column.at(row)!r} in {place(row)}. {fix}"
            )
        return column.take(leaders)

    inputs = {name: [joined(column) for column in columns] for name, columns in rows.inputs.items()}
    if rows.target is None:
        names = {key.name: np.array(key.words, dtype=object)[key.values[firsts[named]]].tolist() for key in keys}
        return RawRows(inputs, None, rows.settled, names=names)
    if rows.settled["task"] == "tagging":
        target = joined(rows.target)
    else:
        target = constant(rows.target, "Add a column to group_by or, to label each row, set task=tagging.")
    split_by = [constant(column, "Choose another split_by, or add it to group_by.") for column in rows.split_by]
    return RawRows(inputs, target, rows.settled, split_by)


def _usable_rows(file: str, rows: RawRows, keys: Sequence[RawColumn]) -> np.ndarray:
    empty = np.all([column.missing() for columns in rows.inputs.values() for column in columns], axis=0)
    lacking = {}
    if rows.target is not None:
        reason = f"they have no target {rows.target.name!r} (it is empty, or spelled as in the option missing)"
        lacking[reason] = rows.target.missing()
    elif not keys and empty.any():
        log.warning("%d of %d rows of %s have no input, but get a prediction.", empty.sum(), len(empty), file)
    lacking |= {f"they have no {key.name!r} to group by": key.missing() for key in keys}
    # Tags must line up with the file's rows, so there an empty step stays.
    if keys and rows.settled["task"] != "tagging":
        lacking["they have no input to add to their sequence"] = empty
    return kept_rows(file, len(rows), lacking)


def _check_tags(rows: RawRows, kept: np.ndarray, in_groups: bool, place: Callable[[int], str]) -> None:
    """Refuse rows whose sequences and tags do not line up, item by item."""
    columns = [columns[0] for columns in rows.inputs.values() if in_groups or columns[0].offsets is not None]
    if not columns:
        raise ValueError("Tagging needs a sequence to tag. Name it in tokens or number_lists, or set group_by.")
    tags = rows.target
    if tags is not None:
        columns.append(tags)
        if tags.offsets is not None and tags.words and "" in tags.words:
            row = int(tags.offsets.searchsorted((tags.values == tags.words.index("")).argmax(), side="right")) - 1
            raise ValueError(f"The target {tags.name!r} lacks a tag in {place(row)}. Give each item a tag, such as O.")
    lengths = [np.ones(len(kept), int) if c.offsets is None else np.diff(c.offsets)[kept] for c in columns]
    for column, own in zip(columns, lengths, strict=True):
        if len(odd := np.flatnonzero(own != lengths[0])):
            raise ValueError(
                f"Tagging needs lists of one length, but in {place(int(kept[odd[0]]))} {columns[0].name!r} has "
                f"{lengths[0][odd[0]]} items and {column.name!r} has {own[odd[0]]}. Correct the row. Note that the "
                "role text splits off punctuation, while tokens does not."
            )


def _warn_of_totals(target: RawColumn, kept: np.ndarray, place: Callable[[int], str]) -> None:
    """A spreadsheet's row of totals, below or above the data, passes for a row with a huge target."""
    values = target.values[kept]
    for end in (-1, 0):
        if np.count_nonzero(values) > 3 and values[end] and np.isclose(2 * values[end], values.sum(), 1e-4, 0):
            log.warning(
                "The target %r in %s is the sum of all the others. If that is a row of totals, remove it.",
                target.name,
                place(int(kept[end])),
            )
