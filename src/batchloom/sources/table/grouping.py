"""Making one sequence of the rows of each group."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from batchloom._spans import offsets_of
from batchloom.sources.raw import RawColumn, RawRows, group_numbers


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


def grouped(rows: RawRows, keys: list[RawColumn], kept: np.ndarray, place: Callable[[int], str]) -> RawRows:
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
