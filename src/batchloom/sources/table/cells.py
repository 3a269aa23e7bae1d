"""Parsing a loaded table's text by each column's role: as numbers, categories, running text or lists."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from batchloom._checks import OptionError
from batchloom._spans import offsets_of
from batchloom.sources.raw import MAX_NUMBER, RawColumn
from batchloom.sources.spelling import united
from batchloom.sources.table.formats import Loaded
from batchloom.sources.table.sql import fetch, first_row, literal, matches

log = logging.getLogger(__name__)

# Scripts that put no spaces between words are read a character at a time.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
_WORD = rf"[^\s\pZ\pP\pS\pC{_UNSPACED}]+|[^\s\pZ\pC]"
_CURLY, _STRAIGHT = "\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--"
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ITEM = rf"""{_QUOTED}|[^,\s'"\[\]](?:[^,\[\]]*[^,\s\[\]])?"""
_LIST = rf"(?s)\[\s*(?:(?:{_ITEM})[,\s]*)*\]"
_NESTED = r"""(?s)[\[{]\s*(['"{]|[-.\d]+[,\s]).*[\]}]"""
_THOUSANDS = r"[-+]?[1-9]\d{{0,2}}(?:[{group}'’\pZ]\d{{3}})+(?:[{mark}]\d*)?"  # noqa: RUF001
_DECIMAL_COMMA = r"[-+]?\d*,\d+([eE][-+]?\d+)?"
_AROUND_DIGITS = "[\\p{Sc}%'\u2019\\pZ]"
_MISSING = "getvariable('missing')"
_NO_NUMBER = "('', 'na', 'n/a', '#n/a', '<na>', 'nan', 'null', 'none')"


def _is_json_list(cell: str) -> str:
    return f"(starts_with({cell}, '[') AND json_valid({cell}))"


def _is_list(cell: str) -> str:
    return f"CASE WHEN {_is_json_list(cell)} THEN true ELSE {matches(cell, _LIST)} END"


class Cells:
    def __init__(
        self, table: Loaded, missing: Sequence[str], decimal_comma: bool | None, trained_on_commas: bool
    ) -> None:
        self._table, self._db = table, table.db
        self._db.execute("SET VARIABLE missing = $words", {"words": ["", *missing]})
        # A code such as -999 is written -999.0 in a column of floats.
        codes = [float(word) for word in missing if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", word)]
        self._db.execute("SET VARIABLE missing_codes = $codes::DOUBLE[]", {"codes": codes})
        self._numbers_mark_gaps = any(re.search(r"(?i)\d|inf", word) for word in missing)
        self._decimal_comma, self._trained_on_commas = decimal_comma, trained_on_commas
        self.found_decimal_commas = False
        self._parsed: dict[str, np.ndarray] = {}

    def place(self, row: int) -> str:
        return f"{self._table.place(row)} of {self._table.path}"

    def categories(self, names: Sequence[str], keep_spelling: bool = False) -> list[RawColumn]:
        """With `keep_spelling`, as for names of groups, only an empty cell is missing."""
        self._warn_if_nested(names)
        columns = self.words(names, "cell" if keep_spelling else self._unless_missing("cell"))
        return [united(column, self._table.path.name) for column in columns]

    def words(self, names: Sequence[str], value: str = "cell") -> list[RawColumn]:
        """Return the columns with each spelling as a word of its own."""
        found = {}
        for own, rows in self._table.blocks(names):
            numbers, words = self._numbered(value, rows)
            for name, column in zip(own, numbers.reshape(-1, len(own)).T, strict=True):
                used = np.bincount(column) > 0
                renumbered = (used.cumsum(dtype=np.int32) - 1)[column]
                found[name] = RawColumn(name, renumbered, words[np.flatnonzero(used)].tolist())
        return [found[name] for name in names]

    def verbatim(self, name: str) -> np.ndarray:
        return self._fetch(self._table.cell(name))

    def text(self, name: str) -> RawColumn:
        cell = self._unless_missing(self._table.cell(name))
        self._warn_if_nested([name])
        plain = f"translate(lower({cell}), {literal(_CURLY)}, {literal(_STRAIGHT)})"
        return self._word_lists(name, f"regexp_extract_all({plain}, {literal(_WORD)})")

    def tokens(self, name: str) -> RawColumn:
        cell = self._table.cell(name)
        if self._table.sentences is not None:
            (column,) = self.words([name])
            return replace(column, offsets=np.arange(len(column) + 1))
        if self.holds_lists(name):
            return self._word_lists(name, self._items(name, bare=_ITEM))
        joined = matches(cell, r"[^\s,;|]+([,;|] ?[^\s,;|]+)+")
        if (row := self._first(joined)) is not None and self._mostly(joined, cell):
            raise self._stray(name, row, 'Separate tokens by spaces, or write lists as ["a", "b"].')
        return self._word_lists(name, rf"regexp_extract_all({cell}, '[^\s\pZ]+')")

    def number_lists(self, name: str) -> RawColumn:
        cell = self._table.cell(name)
        if self.holds_lists(name):
            lists = self._items(name, bare=r"[^,\s\[\]]+")
        else:
            # Where spaces or semicolons separate the items, a comma inside one is a decimal comma, and is refused.
            spaced = rf"regexp_split_to_array({cell}, '[,;]?\s+|;')"
            lists = rf"""CASE WHEN {cell} IN {_MISSING} THEN [] WHEN regexp_matches({cell}, '[\s;]') THEN {spaced}
                ELSE string_split({cell}, ',') END"""
        offsets = self._unnest(lists)
        values = self._fetch(self._number("item"), "items")
        if len(bad := np.flatnonzero(np.abs(values) > MAX_NUMBER)):
            row = int(offsets.searchsorted(bad[0], side="right")) - 1
            fix = "Write a flat list of finite numbers with decimal points, such as [1.5, 2]."
            raise self._stray(name, row, fix, self._value("item", "items", int(bad[0])))
        return RawColumn(name, values, offsets=offsets)

    def numbers(self, names: Sequence[str]) -> dict[str, RawColumn]:
        """Read the columns together, because a file has one decimal mark."""
        separator, marked = self._table.separator, self._decimal_comma is not None
        if separator and marked:
            group, mark = ".," if self._decimal_comma else ",."
            grouped = matches("cell", _THOUSANDS.format(group=group, mark=mark))
            plain = f"""replace(CASE WHEN {grouped} THEN regexp_replace(cell, '[^-0-9{mark}]', '', 'g')
                WHEN NOT contains(cell, '{group}') THEN cell END, ',', '.')"""
            values = self._each(self._number("cell", plain), names)
        elif separator and self._shows_decimal_commas(names):
            self.found_decimal_commas = True
            values = self._each(self._number("cell", "replace(cell, ',', '.')"), names)
        else:
            if separator and (separator != "," or self._trained_on_commas):
                self._check_thousands_points(names)
            values = self._plain_numbers(names)
        self._parsed = {}
        for name in names:
            self._refuse_other_than_numbers(name, values[name])
        return {name: RawColumn(name, values[name]) for name in names}

    def without_words(self, names: Sequence[str]) -> list[str]:
        """Return those of the columns that hold only gaps and numbers, with whichever decimal mark."""
        number = f"NOT isinf({self._number('cell')}) OR {matches('cell', '(?i)[-+]?inf(inity)?')}"
        if self._table.separator:
            spellings = (_DECIMAL_COMMA, _THOUSANDS.format(group=",", mark="."), _THOUSANDS.format(group=".", mark=","))
            number += f" OR {matches('cell', '|'.join(spellings))}"
        doubted = self._each(number, self._not_plain(names))
        return [name for name in names if name not in doubted or doubted[name].all()]

    def distinct_numbers(self, name: str) -> np.ndarray:
        """Return a number for each distinct value of a column, or NaN where that is a word.

        An amount such as $1,200.50 or 12% counts as a number, so that it is not quietly taken for a class.
        """
        cell = self._table.cell(name)
        bare = f"regexp_replace(cell, {literal(_AROUND_DIGITS)}, '', 'g')"
        plain = f"""CASE WHEN {matches(bare, _THOUSANDS.format(group=",", mark="."))} THEN replace({bare}, ',', '')
            WHEN regexp_matches({bare}, '[.].*[.,]') AND {matches(bare, _THOUSANDS.format(group=".", mark=","))}
            THEN replace({bare}, '.', '') ELSE {bare} END"""
        number = f"coalesce(try_cast(replace({plain}, ',', '.') AS DOUBLE), 'nan')"
        return self._fetch(number, f"(SELECT DISTINCT {cell} AS cell FROM cells WHERE {cell} NOT IN {_MISSING})")

    def holds_lists(self, name: str) -> bool:
        """Decide for the whole column, since a sentence may stand in brackets, and a list may be cut short."""
        cell = self._table.cell(name)
        return self._mostly(_is_list(cell), cell)

    def _warn_if_nested(self, names: Sequence[str]) -> None:
        nested = (
            f"CASE WHEN cell IN {_MISSING} THEN 0 WHEN cell >= '[' AND {matches('cell', _NESTED)} THEN 1 ELSE -1 END"
        )
        for name, votes in self._each(f"({nested})::TINYINT", names).items():
            if votes.sum() > 0:
                log.warning(
                    "The column %r holds lists or objects, but each is read as plain text, brackets and all. Name a "
                    "column of lists in tokens or number_lists, and give each field of an object a column of its own.",
                    name,
                )

    def _plain_numbers(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Parse numbers that have no separator but a decimal point, once for each column."""
        self._parsed |= self._each(self._number("cell"), [name for name in names if name not in self._parsed])
        return self._parsed

    def _not_plain(self, names: Sequence[str]) -> list[str]:
        values = self._plain_numbers(names)
        return [name for name in names if np.isinf(values[name]).any()]

    def _refuse_other_than_numbers(self, name: str, values: np.ndarray) -> None:
        if not len(bad := np.flatnonzero(np.abs(values) > MAX_NUMBER)):
            return
        value, option = self._value(self._table.cell(name), "cells", int(bad[0])), None
        if self._table.separator and re.fullmatch(r"[-+]?\d+([.,'’\s]\d+)+", value):  # noqa: RUF001
            option = "decimal_comma"
            fix = (
                "Set decimal_comma=true if the file has decimal commas (1.234,5) or decimal_comma=false if it has "
                "decimal points (1,234.5), and write all its numbers that way."
            )
        else:
            fix = (
                "Write a number such as -1.5 (no decimal comma, at most 1e30), leave the cell empty, add the value "
                "to the option missing, or read the column as categorical (a target: task=classification)."
            )
        raise OptionError(f"{self._holds(name, int(bad[0]))} Cells that are not numbers: {len(bad)}. {fix}", option)

    def _number(self, cell: str, plain: str | None = None) -> str:
        """Return SQL for a number: NaN if it is missing, and infinity if it cannot be used."""
        # DuckDB would read 2020_01 as 202001.
        number = f"CASE WHEN NOT contains({cell}, '_') THEN try_cast({plain or cell} AS DOUBLE) END"
        # These spellings are rare, so they are tried only where that has failed.
        other = f"""CASE WHEN {cell} IN {_MISSING} OR lower({cell}) IN {_NO_NUMBER} THEN 'nan'::DOUBLE
            WHEN lower({cell}) = 'true' THEN 1 WHEN lower({cell}) = 'false' THEN 0
            WHEN NOT contains({cell}, '_') THEN try_cast(replace({plain or cell}, '\u2212', '-') AS DOUBLE) END"""
        value = f"coalesce({number}, {other}, 'inf'::DOUBLE)"
        if not self._numbers_mark_gaps:
            return value
        code = f"lower({cell}) NOT IN ('true', 'false') AND {value} IN getvariable('missing_codes')"
        return f"CASE WHEN {cell} IN {_MISSING} OR {code} THEN 'nan'::DOUBLE ELSE {value} END"

    def _shows_decimal_commas(self, names: Sequence[str]) -> bool:
        """Say yes only if no number has a point, and some comma cannot be one between thousands."""
        sure = f"{matches('cell', _DECIMAL_COMMA)} AND NOT {matches('cell', _THOUSANDS.format(group=',', mark='.'))}"
        point = f"contains({self._unless_missing('cell')}, '.')"
        if not self._any(sure, self._not_plain(names)) or self._any(point, names):
            return False
        log.info("Reading the numbers of %s with decimal commas.", self._table.path.name)
        return True

    def _check_thousands_points(self, names: Sequence[str]) -> None:
        """A file that commas do not separate may come from a place where 950 and 1.200 may well be whole numbers."""
        pattern, small = r"[-+]?[1-9]\d{0,2}\.\d{3}", r"[-+]?\d+" if self._trained_on_commas else r"[-+]?\d{1,3}"
        grouped = self._each(f"contains(cell, '.') AND {matches('cell', pattern)}", names)
        doubted = [name for name in names if grouped[name].any()]
        whole, gaps = self._each(matches("cell", small), doubted), self._each(f"cell IN {_MISSING}", doubted)
        doubted = [name for name in doubted if (grouped[name] | whole[name] | gaps[name]).all()]
        fix = "Set decimal_comma=true if the point separates thousands, or decimal_comma=false if it is decimal."
        for name in doubted:
            if self._trained_on_commas or whole[name].any():
                raise OptionError(f"{self._holds(name, int(grouped[name].argmax()))} {fix}", "decimal_comma")
        if doubted and self._table.separator == ";":
            cell = self._holds(doubted[0], int(grouped[doubted[0]].argmax()))
            log.warning("%s It is read as a decimal point. %s", cell, fix)

    def _items(self, name: str, bare: str) -> str:
        """Return SQL for lists as JSON, Python, numpy or DuckDB write them. `bare` matches an item outside JSON."""
        cell = self._table.cell(name)
        if (row := self._first(f"NOT ({_is_list(cell)} OR {cell} IN {_MISSING})")) is not None:
            raise self._stray(name, row, 'Most of its cells are lists. Write this one so too, as ["a", "b"] or [1, 2].')
        nested = f"list_has_any(json_type({cell}, '$[*]'), ['ARRAY', 'OBJECT'])"
        if (row := self._first(f"CASE WHEN {_is_json_list(cell)} THEN {nested} END")) is not None:
            raise self._stray(name, row, 'Lists cannot be nested. Write a flat one, such as ["a", "b"] or [1, 2].')
        outside_quotes = f"regexp_replace({cell}, {literal(_QUOTED)}, 'x', 'g')"
        cut = rf"CASE WHEN contains({cell}, '...') THEN regexp_matches({outside_quotes}, '[^,]\s[.]{{3}}\s') END"
        if (row := self._first(cut)) is not None:
            raise self._stray(name, row, "It was cut short with '...', as numpy prints long arrays. Save whole lists.")
        unquoted = (
            r"""CASE WHEN x[1] IN ('"', '''') THEN regexp_replace(x[2:-2], '\\([\\"''])', '\1', 'g') ELSE x END"""
        )
        spaced_numbers = matches(cell, r"\[[-\d\s]*\]")
        return rf"""CASE WHEN {cell} IN {_MISSING} THEN []
            WHEN {_is_json_list(cell)} THEN json_extract_string({cell}, '$[*]')
            WHEN {spaced_numbers} THEN regexp_extract_all({cell}, '[-\d]+')
            ELSE list_transform(regexp_extract_all({cell}, {literal(bare)}), lambda x: {unquoted}) END"""

    def _unnest(self, lists: str) -> np.ndarray:
        """Fill the view `items` with the items of all lists, and return the rows' offsets in it."""
        self._db.execute(f"CREATE OR REPLACE TABLE lists AS SELECT {lists} AS list FROM cells")
        self._db.execute(
            "CREATE OR REPLACE VIEW items AS "
            "SELECT coalesce(trim(nfc_normalize(item)), '') AS item FROM (SELECT unnest(list) AS item FROM lists)"
        )
        return offsets_of(self._fetch("len(list)", "lists"))

    def _word_lists(self, name: str, lists: str) -> RawColumn:
        offsets = self._unnest(lists)
        numbers, words = self._numbered("item", "items")
        return RawColumn(name, numbers, words.tolist(), offsets)

    def _numbered(self, value: str, rows: str) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's position in the distinct values, and those in order."""
        # A cast to an enum numbers the words and, unlike a join, keeps the order of the rows.
        self._db.execute(f"CREATE OR REPLACE TYPE word AS ENUM (SELECT DISTINCT {value} FROM {rows} ORDER BY 1)")
        words = self._fetch("unnest(enum_range(NULL::word))::VARCHAR", "(SELECT 1)")
        return self._fetch(f"enum_code(({value})::word)::INTEGER", rows), words

    def _each(self, value: str, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Return `value`, which is SQL about `cell`, for each row of each column."""
        found: dict[str, np.ndarray] = {}
        for own, rows in self._table.blocks(names):
            found.update(zip(own, self._fetch(value, rows).reshape(-1, len(own)).T.copy(), strict=True))
        return found

    def _any(self, condition: str, names: Sequence[str]) -> bool:
        return any(self._fetch(condition, rows).any() for _, rows in self._table.blocks(names))

    def _unless_missing(self, cell: str) -> str:
        return f"CASE WHEN {cell} IN {_MISSING} THEN '' ELSE {cell} END"

    def _mostly(self, condition: str, cell: str) -> bool:
        met = self._fetch(condition, f"cells WHERE {cell} NOT IN {_MISSING}")
        return bool(2 * met.sum() > len(met))

    def _fetch(self, value: str, rows: str = "cells") -> np.ndarray:
        return fetch(self._db, value, rows)

    def _first(self, condition: str) -> int | None:
        return first_row(self._db, condition, "cells")

    def _value(self, value: str, rows: str, position: int) -> str:
        return str(self._fetch(value, f"{rows} LIMIT 1 OFFSET {position}")[0])

    def _holds(self, name: str, row: int, value: str | None = None) -> str:
        value = value or self._value(self._table.cell(name), "cells", row)
        return f"The column {name!r} holds {value[:80]!r} in {self.place(row)}."

    def _stray(self, name: str, row: int, fix: str, value: str | None = None) -> ValueError:
        return ValueError(f"{self._holds(name, row, value)} {fix}")
