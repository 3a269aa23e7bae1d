"""Which spellings of a name or a value are the same, and which only look it."""

import difflib
import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from batchloom.sources.raw import RawColumn

log = logging.getLogger(__name__)

WHOLE_NUMBER = re.compile(r"(-?[0-9]{1,18})(\.0+)?")
_ROUNDED_ID = re.compile(r"[1-9][.,]\d{1,5}E\+[12]\d")
_DATE_SPELLINGS = re.compile(
    r"(\d{4}-\d\d-\d\d)|(\d{4}-\d\d-\d\d[ T]00:00\S*)|(\d{4}/\d\d?/\d\d?)"
    r"|(\d\d?/\d\d?/\d{4})|(\d\d?/\d\d?/\d\d)|(\d\d?\.\d\d?\.\d{4})|(\d\d?-\d\d?-\d{4})"
    r"|(\d\d?[ -][A-Za-z]{3,9}[ -]\d{2,4})|([A-Za-z]{3,9} \d\d?, \d{4})"
)
_MOST_LISTED = 100


def canonical(word: str) -> str:
    """Unite the spellings that programs give to one value: 3 and 3.0, true and TRUE."""
    if whole := WHOLE_NUMBER.fullmatch(word):
        return whole[1]
    return word.lower() if word in ("True", "TRUE", "False", "FALSE") else word


def loosely(name: str) -> str:
    """Return a name without the differences of letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def united(column: RawColumn, file: str) -> RawColumn:
    """Give each value of a column of categories one spelling, and warn of values that look mistyped or rounded."""
    assert column.words is not None
    if pair := _lookalikes(column.words):
        log.warning(
            "The column %r of %s holds both %r and %r, which count as different values. If they are one, give them the "
            "same letter case, punctuation and way of writing a date.",
            *(column.name, file, *pair),
        )
    if rounded := next(filter(_ROUNDED_ID.fullmatch, column.words), None):
        log.warning(
            "The column %r of %s holds %r, which is how a spreadsheet rounds a long number, so different values may "
            "have become one. Save the column as text.",
            *(column.name, file, rounded),
        )
    first: dict[str, int] = {}
    numbers = [first.setdefault(canonical(word), number) for number, word in enumerate(column.words)]
    return replace(column, values=np.array(numbers, dtype=np.int32)[column.values])


def _lookalikes(words: Iterable[str]) -> tuple[str, str] | None:
    seen: dict[str, str] = {}
    dates: dict[int | None, str] = {}
    for word in words:
        other = seen.setdefault(loosely(word).strip("\"'").rstrip(".") or word, word)
        if other != word and canonical(other) != canonical(word):
            return other, word
        if date := _DATE_SPELLINGS.fullmatch(word):
            dates.setdefault(date.lastindex, word)
            if len(dates) > 1:
                return next(iter(dates.values())), word
    return None


def listed(names: Iterable[str]) -> str:
    real = [name for name in names if name]
    return f"{real[:_MOST_LISTED]}" + (f" and {len(real) - _MOST_LISTED} more" if len(real) > _MOST_LISTED else "")


def find_columns(path: object, wanted: Sequence[str], header: Sequence[str]) -> list[int]:
    """Return the position of each wanted column. An exact match beats one in another letter case or spacing."""
    exact, loose = [name.strip() for name in header], [loosely(name) for name in header]
    alike = defaultdict(list)
    for place, name in enumerate(loose):
        alike[name].append(place)
    found = []
    for name in wanted:
        matches = alike[loosely(name)]
        matches = [place for place in matches if exact[place] == name] or matches
        if not matches:
            close = difflib.get_close_matches(loosely(name), loose, n=1)
            fix = (
                f"Did you mean {exact[loose.index(close[0])]!r}?"
                if close
                else "Name one of these, or add it to the file."
            )
            raise ValueError(f"{path} has no column {name!r}. Its columns are {listed(exact)}. {fix}")
        if len(matches) > 1:
            places = " and ".join(str(place + 1) for place in matches)
            raise ValueError(f"Columns {places} of {path} are each named {name!r}. Rename all but one of them.")
        found.append(matches[0])
    return found
