"""Matching the names that a user gave with those in a file."""

import difflib
from collections import defaultdict
from collections.abc import Sequence

from batchloom.sources.spelling import loosely

MAX_LISTED = 100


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
            fix = f"Did you mean {exact[loose.index(close[0])]!r}?" if close else "Name one of these."
            real = [other for other in exact if other]
            more = f" and {len(real) - MAX_LISTED} more" if len(real) > MAX_LISTED else ""
            raise ValueError(f"{path} has no column {name!r}. Its columns are {real[:MAX_LISTED]}{more}. {fix}")
        if len(matches) > 1:
            places = " and ".join(str(place + 1) for place in matches)
            raise ValueError(f"Columns {places} of {path} are each named {name!r}. Rename all but one of them.")
        found.append(matches[0])
    return found
