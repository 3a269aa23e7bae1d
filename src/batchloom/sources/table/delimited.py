"""The dialect of delimited text, and which column each role means: by the header or, without one, by position.

DuckDB parses the rows, but is told the dialect. Left to guess, it takes a longer data row for the header and rows that
start with # for comments, and says nothing of what it skipped.
"""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from batchloom._checks import OptionError
from batchloom.sources.spelling import find_columns, loosely
from batchloom.sources.table.written import Recut, Text, Written, no_rows

log = logging.getLogger(__name__)

HEADER_SEARCH_ROWS = 100
_MARK = re.compile(r"[^\w\s\"'.,+\-/()\[\]{}]+")
_NUMBER = re.compile(r"-?[0-9]{1,9}")


@dataclass(frozen=True)
class Dialect:
    """`skip` counts the lines of `text` up to and including the header."""

    text: Text
    separator: str
    quoted: bool
    header: tuple[str, ...] = ()
    skip: int = 0

    def records(self, strict: bool = False) -> Iterator[tuple[int, int, list[str]]]:
        """Yield the first line number, the last one and the cells of each row below the header."""
        reader = csv.reader(
            islice(self.text.lines(), self.skip, None),
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=strict,
        )
        done = self.skip
        for cells in reader:
            first, done = done + 1, self.skip + reader.line_num
            if cells:
                yield first, done, cells

    def top(self) -> list[tuple[int, int, list[str]]]:
        """Return the first records. A wrong separator can leave a quote open; the rows up to there still count."""
        top = []
        with suppress(csv.Error):
            for record in islice(self.records(), HEADER_SEARCH_ROWS):
                top.append(record)
        return top

    def body(self) -> Iterator[str]:
        """Yield the lines below the header, with each row of bare separators brought to the header's width.

        DuckDB's own `skip` miscounts where a title or a name holds a line break.
        """
        padding, empty_row = self.separator + " \t\n", self.separator * (len(self.header) - 1) + "\n"
        opening_quote, in_quotes = re.compile(f'(^|{re.escape(self.separator)}) ?"'), False
        for line in islice(self.text.lines(), self.skip, None):
            yield line if line.strip(padding) or line == "\n" or in_quotes else empty_row
            if self.quoted and line.count('"') % 2:
                in_quotes = not in_quotes and opening_quote.search(line) is not None

    def place(self, row: int) -> str:
        with suppress(csv.Error, StopIteration):
            return f"line {next(islice(self.records(), row, None))[0]}"
        return f"data row {row + 1}"

    def fault(self) -> str | None:
        """Describe the first row that does not fit the header."""
        width, last = len(self.header), self.skip
        separator = (self.text.delimiter or " ") if isinstance(self.text, Recut) else self.separator
        try:
            for first, last, cells in self.records(strict=True):  # noqa: B007
                if len(cells) != width and any(map(str.strip, cells)):
                    advice = f", and put quotes around any value that holds {separator!r}"
                    advice += ", such as a number with a decimal comma" if separator == "," else ""
                    advice = "" if isinstance(self.text, Recut) and not self.text.quoted else advice
                    return (
                        f"Line {first} has {len(cells)} cell(s), but the table from line {self.skip or 1} on has "
                        f"{width}: {separator.join(cells)[:200]!r}. Complete or remove the line{advice}."
                    )
        except csv.Error as error:
            if "field limit" in str(error):
                return f"The row after line {last} has a very long cell. Check it and later rows for an open quote."
            return (
                f"The row after line {last} has a quote that is not closed at the end of a cell. Double each quote "
                "inside a quoted cell or, if quotes are ordinary text in this file, set quoted=false."
            )
        return None


def _find_header(text: Text, wanted: Sequence[str], separators: str, quoted: bool) -> Dialect:
    """Take for the header the row that holds most of the wanted names; of several, the first of the widest."""
    names = {loosely(name) for name in wanted}
    best, best_score = None, (0, 0)
    for separator in separators:
        top = Dialect(text, separator, quoted).top()
        usual = sorted(len(cells) for _, _, cells in top)[len(top) // 2] if top else 0
        for number, (_, last, cells) in enumerate(top):
            if best_score >= (len(names), usual):
                break
            filled = sum(map(bool, cells))
            # A spreadsheet pads a title to the table's width, while a header may leave its index column unnamed.
            width = len(cells) if 2 * filled >= len(cells) else filled
            score = (len(names.intersection(map(loosely, cells))), min(width, usual))
            if score > best_score:
                header = _as_wide_as(cells, [row for _, _, row in top[number + 1 :] if any(row)])
                best, best_score = Dialect(text, separator, quoted, tuple(header), last), score
    if best is None:
        raise no_rows(text.path)
    return best


def _find_separator(text: Text, separators: str, quoted: bool) -> Dialect:
    """For a file without a header, take the separator that cuts most rows alike."""
    alike = {}
    for separator in separators:
        rows = [cells for _, _, cells in Dialect(text, separator, quoted).top()]
        width = _usual_width(rows)
        alike[separator] = sum(len(cells) == width for cells in rows) if width > 1 else 0
    most = max(alike.values())
    best = [separator for separator in separators if alike[separator] == most]
    if most and len(best) > 1:
        # Commas stand inside cells far more often than the others do, above all as decimal commas.
        best.sort(key=lambda separator: separator == ",")
        log.warning(
            "Both %r and %r cut all rows of %s alike. It is read with %r. Set delimiter to choose yourself.",
            *(*best[:2], text.path.name, best[0]),
        )
    dialect = Dialect(text, best[0], quoted)
    if not dialect.top():
        raise no_rows(text.path)
    return dialect


def _usual_width(rows: Sequence[list[str]]) -> int:
    return Counter(map(len, rows)).most_common(1)[0][0] if rows else 0


def _as_wide_as(header: list[str], rows: list[list[str]]) -> list[str]:
    """Allow for separators that end the header and not the rows, or the rows and not the header."""
    width = _usual_width(rows or [header])
    if any(header[width:]) or any(any(row[len(header) :]) for row in rows if len(row) == width):
        return header
    return (header + [""] * width)[:width]


@dataclass(frozen=True)
class Wanted:
    """The columns to load, and what it takes to find them in a file without a header."""

    names: Sequence[str]
    may_lack: str | None = None  # the target, in a file to predict
    trained_width: int | None = None
    rest: bool = False  # whether to load all other columns that have a name
    ignored: Sequence[str] = ()  # those of `names` that must exist, but are not loaded
    one_row: bool = False  # enough to learn the columns' names


def find_places(text: Text, separators: str, written: Written, wanted: Wanted) -> tuple[Dialect, list[int]]:
    """Return the file's dialect, and the position of each wanted column."""
    quoted = written.quoted is not False or isinstance(text, Recut)
    if written.header is True:
        dialect = _find_header(text, wanted.names, separators, quoted)
        if wanted.may_lack is None or _NUMBER.fullmatch(wanted.may_lack):
            _refuse_data_as_header(dialect, wanted.names)
        return dialect, _find(dialect, wanted.names, numbered=False)

    dialect = _find_separator(text, separators, quoted)
    if isinstance(written.header, list):
        dialect = _with_names(dialect, written.header, wanted.may_lack)
        return dialect, find_columns(text.path, wanted.names, dialect.header)

    count = wanted.trained_width or _count_columns(dialect, wanted.names)
    may_lack = wanted.may_lack and _from_start(wanted.may_lack, count)
    dialect = _with_names(dialect, [str(place) for place in range(count)], may_lack)
    names = [_from_start(name, count) for name in wanted.names]
    return dialect, _find(dialect, names, numbered=True)


def _find(dialect: Dialect, names: Sequence[str], numbered: bool) -> list[int]:
    try:
        return find_columns(dialect.text.path, names, dialect.header)
    except ValueError as error:
        if dialect.skip and not set(map(loosely, names)).isdisjoint(map(loosely, dialect.header)):
            raise  # It is a header, and a name is mistyped.
        refuse_other_separator(dialect)
        if numbered:
            raise ValueError(f"{error} With header=false, columns go by their number, from 0.") from None
        raise OptionError(f"{error} If the file has no header, set header=false or list its names.", "header") from None


def refuse_other_separator(dialect: Dialect, spaces: bool = True) -> None:
    """Name the cause if nearly all rows fall into more columns, alike, at spaces or at a mark that we never guess."""
    text, width = dialect.text, _usual_width([cells for _, _, cells in dialect.top()])
    if isinstance(text, Recut):
        return

    def fits(other: Text) -> bool:
        rows = [cells for _, _, cells in Dialect(other, "\t", dialect.quoted).top()]
        own = _usual_width(rows)
        return own > width and sum(len(cells) == own for cells in rows) >= 0.9 * len(rows)

    lines = [line for line in islice(text.lines(), HEADER_SEARCH_ROWS) if line != "\n"]
    seen = Counter(mark for line in lines for mark in set(_MARK.findall(line)))
    for mark, _ in seen.most_common(3):
        # Cells hold single marks too, so one of those counts only where no separator was found.
        if (width == 1 or len(mark) > 1) and fits(Recut(text.path, text.encoding, None, delimiter=mark, quoted=True)):
            raise OptionError(
                f"The columns of {text.path} seem to be separated by {mark!r}. Set delimiter to that.", "delimiter"
            ) from None
    if spaces and fits(replace(text, aligned=True)):
        raise OptionError(
            f"The columns of {text.path} seem to be aligned with spaces. Set format=spaces to read them.", "format"
        ) from None


def _refuse_data_as_header(dialect: Dialect, names: Sequence[str]) -> None:
    """Roles that could all be positions match a row of data by chance. Only a header that counts the columns passes."""
    path, width = dialect.text.path, len(dialect.header)
    if not names or not all(_NUMBER.fullmatch(name) and abs(int(name)) <= width for name in names):
        return
    numbers = [int(cell) for cell in map(str.strip, dialect.header) if _NUMBER.fullmatch(cell)]
    counts = bool(numbers) and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    above = [cells for _, last, cells in replace(dialect, skip=0).top() if last < dialect.skip]
    below_data = any(sum(map(bool, cells)) == width for cells in above)
    if below_data or not counts or not set(map(int, names)) <= set(numbers):
        refuse_other_separator(dialect)
        raise OptionError(
            f"The roles are numbers, but {path} has no header that numbers its columns. If it has no header at all, "
            "set header=false: columns then go by their number, from 0. Otherwise give the roles by name.",
            "header",
        )
    if len(numbers) == width:
        log.warning(
            "Line %d of %s counts the columns, so it is taken for the header. If it is data, set header=false.",
            *(dialect.skip, path.name),
        )


def _count_columns(dialect: Dialect, names: Sequence[str]) -> int:
    """Count the columns, but not the empty one after separators that end each row, unless a role names it."""
    rows = [cells for _, _, cells in dialect.top()]
    width = _usual_width(rows)
    last_is_used = str(width - 1) in names or any(any(cells[width - 1 :]) for cells in rows)
    return width if last_is_used else width - 1


def _from_start(name: str, count: int) -> str:
    return str(count + int(name)) if _NUMBER.fullmatch(name) and -count <= int(name) < 0 else name


def _with_names(dialect: Dialect, every: list[str], may_lack: str | None) -> Dialect:
    rows = [cells for _, _, cells in dialect.top() if any(cells)]
    width = _usual_width(rows)
    without_target = [name for name in every if may_lack is None or loosely(name) != loosely(may_lack)]
    for names in (every, without_target):
        if len(header := _as_wide_as(names, rows)) == width:
            return replace(dialect, header=tuple(header))
    refuse_other_separator(dialect)
    raise ValueError(
        f"{dialect.text.path} has {width} column(s), but header or the training file has {len(every)}. Without a "
        "header, a file needs the same columns in the same order; for prediction the target may be left out."
    )
