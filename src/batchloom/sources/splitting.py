"""Cutting one file's rows into training, validation and test rows."""

import numpy as np

from batchloom._checks import integer
from batchloom._spans import positions
from batchloom.sources.options import Names, choice, fraction, names
from batchloom.sources.raw import RawRows, group_numbers
from batchloom.sources.times import time_ranks


class Splitter:
    """Holds the split options. `fractions` has an entry for each of "test" and "val" that is to be cut."""

    def __init__(self, method: str, by: Names, fractions: dict[str, float], seed: int) -> None:
        self.method = choice("split", method, ("random", "stratified", "group", "time"))
        self.by = names("split_by", by)
        self.seed = integer("split_seed", seed, minimum=0)
        checked = {split: fraction(f"{split}_fraction", value) for split, value in fractions.items()}
        self.fractions = {split: checked[split] for split in ("test", "val") if checked.get(split)}
        if sum(self.fractions.values()) >= 1:
            raise ValueError("val_fraction and test_fraction leave no row to train on. Keep their sum below 1.")
        if method == "group" and not self.by:
            raise ValueError("split=group needs split_by: the column whose values must not be shared between splits.")
        if method == "time" and not self.by:
            raise ValueError(
                "split=time needs split_by: the column of dates or numbers that says which rows are latest."
            )
        if method == "random" and self.by:
            raise ValueError("split_by has no effect with split=random. Set split to group, stratified or time.")
        if method != "random" and not self.fractions:
            raise ValueError(f"split={method} has no effect, as no split is cut from the training file. Leave it out.")

    def split(self, rows: RawRows) -> dict[str, RawRows]:
        if self.method == "random":
            parts = self.cut(np.arange(len(rows)))
        elif self.method == "group":
            parts = self.cut(group_numbers(rows.split_by))
        elif self.method == "time":
            parts = self.cut(time_ranks(rows.split_by))
        else:
            parts = self.cut(np.arange(len(rows)), _strata(rows))
        return {split: rows.take(chosen) for split, chosen in parts.items()}

    def cut(self, units: np.ndarray, strata: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Return each split's row numbers, in order. Rows that share a unit number stay together."""
        sizes = np.bincount(units)
        if len(sizes) <= len(self.fractions):
            what = f"values of {self.by}" if self.method in ("group", "time") else "rows"
            raise ValueError(
                f"There are too few {what} ({len(sizes)}) to make {len(self.fractions) + 1} splits. "
                "Give more data, or set val_fraction=0 or test_fraction=0."
            )
        rng = np.random.default_rng(self.seed)
        # The test rows come from the start of the order, and the training rows from its end.
        order = np.arange(len(sizes))[::-1] if self.method == "time" else rng.permutation(len(sizes))
        if strata is not None:
            order = _interleave(order, strata, rng)
        part, start = np.zeros(len(sizes), dtype=np.int8), 0
        for number, share in enumerate(self.fractions.values(), 1):
            left_for_later = len(self.fractions) - number + 1
            totals = sizes[order[start:-left_for_later]].cumsum()
            stop = start + 1 + int(np.abs(totals - share * len(units)).argmin())
            part[order[start:stop]], start = number, stop
        found = {split: np.flatnonzero(part[units] == n) for n, split in enumerate(["train", *self.fractions])}
        return {split: found[split] for split in ("train", "val", "test") if split in found}


def _strata(rows: RawRows) -> np.ndarray:
    if rows.split_by:
        return group_numbers(rows.split_by)
    if rows.target is None or rows.target.offsets is not None:
        raise ValueError("split=stratified needs one target per row, but tagging has many. Give split_by as well.")
    if rows.target.words is None:
        return rows.target.values.argsort(kind="stable").argsort() * 10 // len(rows)
    return group_numbers([rows.target])


def _interleave(order: np.ndarray, strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Reorder shuffled rows so that every stretch holds each stratum in proportion."""
    order = order[strata[order].argsort(kind="stable")]
    counts = np.bincount(strata)
    place = (positions(0, counts) + rng.random(len(counts)).repeat(counts)) / counts.repeat(counts)
    # Training takes the end of the order, and must see every stratum.
    place[counts.cumsum() - 1] += 1
    return order[place.argsort(kind="stable")]
