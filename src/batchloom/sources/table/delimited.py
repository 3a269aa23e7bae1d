"""The dialect of a CSV or TSV file: its separator, its header and its lines.

DuckDB parses the rows, but is told the dialect. Left to guess, it takes a longer data row for the header and rows that
start with # for comments, and says nothing of what it skipped.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from batchloom.sources.spelling import loosely
from batchloom.sources.table import warnings
from batchloom.sources.table.text import Text, no_rows

HEADER_SEARCH_ROWS = 100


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
        try:
            for first, last, cells in self.records(strict=True):  # noqa: B007
                if len(cells) != width and any(map(str.strip, cells)):
                    return (
                        f"Line {first} has {len(cells)} cell(s), but the table from line {self.skip or 1} on has "
                        f"{width}: {self.separator.join(cells)[:200]!r}. Complete or remove the line, and put quotes "
                        f"around any value that holds {self.separator!r}, such as a number with a decimal comma."
                    )
        except csv.Error as error:
            if "field limit" in str(error):
                return f"The row after line {last} has a very long cell. Check it and later rows for an open quote."
            return (
                f"The row after line {last} has a quote that is not closed at the end of a cell. Double each quote "
                "inside a quoted cell or, if quotes are ordinary text in this file, set quoted=false."
            )
        return None


def find_header(text: Text, wanted: Sequence[str], separators: str, quoted: bool) -> Dialect:
    """Take for the header the row that holds most of the wanted names; of several, the first of the widest."""
    names = {loosely(name) for name in wanted}
    best, best_score = None, (0, 0)
    for separator in separators:
        top = Dialect(text, separator, quoted).top()
        usual = sorted(len(cells) for _, _, cells in top)[len(top) // 2] if top else 0
        for number, (_, last, cells) in enumerate(top):
            filled = sum(map(bool, cells))
            # A spreadsheet pads a title to the table's width, while a header may leave its index column unnamed.
            width = len(cells) if 2 * filled >= len(cells) else filled
            score = (len(names.intersection(map(loosely, cells))), min(width, usual))
            if score > best_score:
                header = as_wide_as(cells, [row for _, _, row in top[number + 1 :] if any(row)])
                best, best_score = Dialect(text, separator, quoted, tuple(header), last), score
    if best is None:
        raise no_rows(text.path)
    return best


def find_separator(text: Text, separators: str, quoted: bool) -> Dialect:
    """For a file without a header, take the separator that cuts most rows alike."""
    alike = {}
    for separator in separators:
        rows = [cells for _, _, cells in Dialect(text, separator, quoted).top()]
        width = usual_width(rows)
        alike[separator] = sum(len(cells) == width for cells in rows) if width > 1 else 0
    most = max(alike.values())
    best = [separator for separator in separators if alike[separator] == most]
    if most and len(best) > 1:
        # Commas stand inside cells far more often than the others do, above all as decimal commas.
        best.sort(key=lambda separator: separator == ",")
        warnings.of_two_separators(text.path.name, *best[:2])
    dialect = Dialect(text, best[0], quoted)
    if not dialect.top():
        raise no_rows(text.path)
    return dialect


def usual_width(rows: Sequence[list[str]]) -> int:
    return Counter(map(len, rows)).most_common(1)[0][0] if rows else 0


def as_wide_as(header: list[str], rows: list[list[str]]) -> list[str]:
    """Allow for separators that end the header and not the rows, or the rows and not the header."""
    width = usual_width(rows or [header])
    if any(header[width:]) or any(any(row[len(header) :]) for row in rows if len(row) == width):
        return header
    return (header + [""] * width)[:width]
