"""Everything that the table reader reads as it stands, but doubts."""

import logging
from collections.abc import Callable

import numpy as np

from batchloom.sources.raw import RawColumn

log = logging.getLogger(__name__)


def of_blank_lines(file: str, filled: np.ndarray) -> None:
    """In a file of one column, a blank line may be a row. `filled` says of each line whether it holds anything."""
    if blank := (~np.trim_zeros(filled, "b")).sum():
        log.warning("Skipped %d blank line(s) of %s. Where one stands for a missing value, write NA.", blank, file)


def of_a_header_of_numbers(file: str, line: int) -> None:
    log.warning(
        "Line %d of %s counts the columns, so it is taken for the header. If it is data, set header=false.", line, file
    )


def of_two_separators(file: str, chosen: str, other: str) -> None:
    log.warning("Both %r and %r cut all rows of %s alike. It is read with %r.", chosen, other, file, chosen)


def of_nested_cells(column: str) -> None:
    log.warning(
        "The column %r holds lists or objects, but each is read as plain text, brackets and all. Name a column "
        "of lists in tokens or number_lists, and give each field of an object a column of its own.",
        column,
    )


def of_a_decimal_point(cell: str, fix: str) -> None:
    log.warning("%s It is read as a decimal point. %s", cell, fix)


def of_rows_without_input(file: str, empty: np.ndarray) -> None:
    if empty.any():
        log.warning("%d of %d rows of %s have no input, but get a prediction.", empty.sum(), len(empty), file)


def of_totals(target: RawColumn, kept: np.ndarray, place: Callable[[int], str]) -> None:
    """A spreadsheet's row of totals, below or above the data, passes for a row with a huge target."""
    values = target.values[kept]
    for end in (-1, 0):
        if np.count_nonzero(values) > 3 and values[end] and np.isclose(2 * values[end], values.sum(), 1e-4, 0):
            log.warning(
                "The target %r in %s is the sum of all the others. If that is a row of totals, remove it.",
                target.name,
                place(int(kept[end])),
            )
