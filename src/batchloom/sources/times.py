"""Putting rows in the order of time."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from math import isfinite

import numpy as np

from batchloom.sources.raw import RawColumn

_YEAR_FIRST = re.compile(r"^(\d{4})[-/](\d\d?)(?:[-/](\d\d?))?(?=$|[ T])")


def time_ranks(columns: list[RawColumn]) -> np.ndarray:
    """Number the distinct times from the earliest, and return each row's number. The first column counts most."""
    ranks = np.zeros(len(columns[0]), dtype=np.int64)
    for column in columns:
        own = _ranks(column)
        ranks = np.unique(ranks * (own.max() + 1) + own, return_inverse=True)[1]
    return ranks


def _ranks(column: RawColumn) -> np.ndarray:
    assert column.words is not None
    used, places = np.unique(column.values, return_inverse=True)
    words = [column.words[number] for number in used]
    read = _number if _number(words[0]) is not None else _moment
    times = [read(word) for word in words]
    if None in times:
        raise ValueError(
            f"split=time cannot place the value {words[times.index(None)]!r} of {column.name!r}. Give every row a "
            "number, or every row a date with the year first, such as 2024-03-31 or 2024-03-31 17:05."
        )
    return np.unique(np.array(times), return_inverse=True)[1][places]


def _number(word: str) -> float | None:
    with suppress(ValueError):
        # float would read 2020_1 as 20201.
        if "_" not in word and isfinite(number := float(word)):
            return number
    return None


def _moment(word: str) -> float | None:
    """Return the seconds since 1970. A time without a zone counts as UTC."""
    padded = _YEAR_FIRST.sub(lambda date: f"{date[1]}-{date[2]:0>2}-{date[3] or 1:0>2}", word)
    with suppress(ValueError):
        moment = datetime.fromisoformat(padded)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None
