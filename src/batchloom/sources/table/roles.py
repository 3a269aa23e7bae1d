"""The role of each column: as the user gave it or, for the rest, by what it holds."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from batchloom._checks import OptionError
from batchloom.sources.options import Names, names, one_name, target_as_input
from batchloom.sources.raw import RawColumn
from batchloom.sources.spelling import listed
from batchloom.sources.splitting import names_splits
from batchloom.sources.table.cells import Cells

log = logging.getLogger(__name__)

INPUT_ROLES = ("numeric", "categorical", "text", "tokens", "number_lists")
PORTAL_ROLES = {
    "tabular": {
        "numeric": ["month", "year", "hindfoot_length", "weight"],
        "categorical": ["sex", "plot_id", "plot_type"],
        "target": ["species_id"],
    },
    "sequence": {"categorical": ["species_id"], "group_by": ["plot_id", "year", "month"], "target": ["plot_type"]},
}

_AMOUNT = re.compile(r"[-+\u2212$€£¥ ]*(\d+|\d{1,3}([, ]\d{3})+)?([.,]\d+)?(?<=\d)([eE][-+]?\d+)? ?[%$€£¥]?")
_FEW_VALUES = 20


def checked_roles(
    given: Mapping[str, Names],
    target: Names,
    rest: bool,
    ignore: Names,
    defaults: Mapping[str, list[str]],
    columns: Callable[[], str],
) -> dict[str, Any]:
    """Return the roles as they are stored. `columns` gives a sentence that lists those of the file."""
    name = one_name("target", defaults.get("target") if target is None else target)
    if name is None:
        raise OptionError(
            f"A table needs a target. {columns()}Set target to the name of the column to predict.", "target"
        )
    ignored = names("ignore", ignore)
    roles = {
        role: [each for each in defaults.get(role, []) if each not in (name, *ignored)]
        if value is None
        else names(role, value)
        for role, value in given.items()
    }
    inputs = {each for role in INPUT_ROLES for each in roles[role]}
    if ignored and not rest:
        raise OptionError(
            "ignore has no effect, as only named columns are read. Set rest=true, or leave it out.", "rest"
        )
    if not (inputs or rest):
        raise OptionError(
            f"A table needs an input. {columns()}Name some in at least one of {', '.join(INPUT_ROLES)}, or set "
            "rest=true to take all that have no role.",
            "rest",
        )
    if name in inputs:
        raise target_as_input(name)
    if both := inputs.intersection(ignored):
        raise ValueError(f"The column {min(both)!r} is an input, and in ignore too. Remove it from one of them.")
    # Without rest, the roles are just as earlier releases stored them.
    return {**roles, "target": name} | ({"rest": True, "ignore": ignored} if rest else {})


def choose_rest(cells: Cells, columns: Sequence[str]) -> dict[str, list[str]]:
    """Take columns that hold only numbers and gaps as numeric, and all others as categorical."""
    numeric = set(cells.without_words(columns))
    return {
        "numeric": [name for name in columns if name in numeric],
        "categorical": [name for name in columns if name not in numeric],
    }


def report_rest(rest: Mapping[str, list[str]], categories: Sequence[RawColumn]) -> None:
    """Say what `rest` took, and which of its categories look like something else."""
    taken = [f"as {role}: {listed(own)}" for role, own in rest.items() if own]
    log.info("rest took %s.", ", and ".join(taken) or "no column")
    chosen = set(rest["categorical"])
    for column in categories:
        if column.name in chosen and (doubt := _doubt(column)):
            log.warning("rest took %r as categorical, but %s", column.name, doubt)


def _doubt(column: RawColumn) -> str | None:
    assert column.words is not None
    counts = dict(zip(column.words, np.bincount(column.values, minlength=len(column.words)).tolist(), strict=True))
    counts = {word: count for word, count in counts.items() if word and count}
    filled, words = sum(counts.values()), [word for word in counts if not _AMOUNT.fullmatch(word)]
    if 2 * sum(counts[word] for word in words) < filled:
        if not words:
            return f"it holds amounts such as {max(counts, key=len)!r}. Save them as plain numbers."
        return (
            f"it holds numbers, apart from values such as {max(words, key=counts.__getitem__)!r}. If those are gaps, "
            "add them to the option missing. Otherwise correct them, or name the column in categorical."
        )
    if names_splits(column):
        return "it names each row's split. To follow it, set split=column and name it in split_by."
    if len(counts) > max(_FEW_VALUES, 0.9 * filled):
        return (
            f"it has {len(counts)} values in {len(column)} rows. Name it in ignore or, if it is running text, in text."
        )
    return None
