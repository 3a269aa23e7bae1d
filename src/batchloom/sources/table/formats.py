"""Loading the wanted columns of any table into DuckDB, as text, so that one parser serves every format."""

import glob
import gzip
import logging
import shutil
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import numpy as np

from batchloom._checks import OptionError
from batchloom.sources.files import Frame
from batchloom.sources.spelling import find_columns, loosely
from batchloom.sources.table.conll import Tagging, find_sentences
from batchloom.sources.table.delimited import Dialect, Wanted, find_places, refuse_other_separator
from batchloom.sources.table.sql import Database, connect, fetch, first_row
from batchloom.sources.table.written import MAX_CSV_ROW, MAX_JSON_RECORD, Recut, Text, Written, is_zipped, no_rows

log = logging.getLogger(__name__)

_SEPARATORS = {"csv": ",;\t|", "tsv": "\t,;|", "spaces": "\t"}

_SPACES = " \t\r\n\xa0\u200b\u3000\ufeff"
# DuckDB takes milliseconds to plan a query, and longer for each column in it. So cells lie in lists of this many, and
# one query parses a whole list. A query for a single column has to scan its list, which must therefore stay short.
_BLOCK = 64


@dataclass(frozen=True)
class Loaded:
    """A file in the table `cells` of `db`. Cells are trimmed text, never NULL; lists are written as JSON."""

    db: Database
    path: Path | Frame
    columns: dict[str, int]  # each name's place among the loaded columns, so that no name of a user's enters a query
    place: Callable[[int], str]  # where a row is, in the terms of the file
    separator: str | None = None
    width: int | None = None  # of a delimited file: how many columns have a name
    sentences: np.ndarray | None = None  # of a file with a token a line: the number of each row's sentence

    def same_column(self, name: str, others: Sequence[str]) -> str | None:
        """Return the first of `others` that names the same column as `name`, in another letter case or spacing."""
        return next((other for other in others if self.columns[other] == self.columns[name]), None)

    def cell(self, name: str) -> str:
        """Return SQL for a column's cell in a row of `cells`."""
        block, place = divmod(self.columns[name], _BLOCK)
        return f"b{block}[{place + 1}]"

    def blocks(self, names: Iterable[str]) -> Iterator[tuple[list[str], str]]:
        """Yield some of the names at a time, with SQL for a table whose `cell` runs through them, row after row."""
        blocks = defaultdict(list)
        for name in names:
            blocks[self.columns[name] // _BLOCK].append(name)
        for block, own in blocks.items():
            places = [self.columns[name] % _BLOCK + 1 for name in own]
            cells = f"b{block}" if places == list(range(1, _BLOCK + 1)) else f"list_select(b{block}, {places})"
            yield own, f"(SELECT unnest({cells}) AS cell FROM cells)"


@contextmanager
def load(path: Path | Frame, wanted: Wanted, written: Written, tagging: Tagging | None = None) -> Iterator[Loaded]:
    """With `tagging`, delimited text may have a token a line."""
    with TemporaryDirectory(prefix="batchloom-") as folder, connect(folder) as db:
        plain = Path(folder, "table")
        try:
            loaded = _load(db, path, plain, wanted, written, tagging)
        except duckdb.OutOfMemoryException:
            raise
        except (duckdb.Error, gzip.BadGzipFile, zlib.error, EOFError) as error:
            cause = str(error).replace(str(plain), path.name).splitlines()[0].strip(" .")
            fix = "Check that the file is complete and is what its name says, or set format."
            if isinstance(path, Frame):
                fix = "Give it only the columns that have a role, as numbers, strings, dates or lists."
            raise ValueError(f"Cannot read {path}: {cause}. {fix}") from None
        if db.execute("SELECT count(*) FROM cells").fetchall() == [(0,)]:
            raise no_rows(path)
        yield loaded


def _load(
    db: Database, path: Path | Frame, plain: Path, wanted: Wanted, written: Written, tagging: Tagging | None
) -> Loaded:
    """`plain` is the place for the one copy of a file that DuckDB cannot read as it is."""
    if isinstance(path, Frame):
        db.register("frame", path.table)
        return _load_typed(db, path, "frame", {}, wanted)
    format = written.format_of(path)
    if format == "parquet":
        rows = "read_parquet($file, hive_partitioning = false, binary_as_string = true)"
        file = _unzip(path, plain) if is_zipped(path) else path
        return _load_typed(db, path, rows, {"file": _literally(file)}, wanted)
    if format in ("jsonl", "json"):
        lines = format == "jsonl"
        text = Text(path, written.encoding, MAX_JSON_RECORD if lines else None)
        return _load_json(db, path, _write(text.lines(), plain), wanted, lines)
    if tagging and (found := find_sentences(path, written, wanted, tagging)):
        dialect, places, sentences = found
        return replace(_load_delimited(db, dialect, places, plain, wanted, written), sentences=sentences)
    text, separators = Text(path, written.encoding, MAX_CSV_ROW, aligned=format == "spaces"), _SEPARATORS[format]
    if (delimiter := written.delimiter) and format != "spaces":
        separators = delimiter
        if len(delimiter.encode()) > 1 or delimiter == " ":
            text = Recut(path, written.encoding, MAX_CSV_ROW, delimiter=delimiter, quoted=written.quoted is not False)
            separators = "\t"
    return _load_delimited(db, *find_places(text, separators, written, wanted), plain, wanted, written)


def _chosen(path: Path | Frame, header: Sequence[str], places: Sequence[int], wanted: Wanted) -> dict[str, int]:
    """Return the position in `header` of each column to load, given those of the wanted names."""
    chosen = {name: place for name, place in zip(wanted.names, places, strict=True) if name not in wanted.ignored}
    if wanted.rest:
        named = set(places)
        others = [name.strip() for place, name in enumerate(header) if place not in named]
        # pandas writes its index without a name, or under this one.
        others = [name for name in others if name and not name.startswith("__index_level_")]
        chosen |= zip(others, find_columns(path, others, header), strict=True)
    return chosen


def _unzip(path: Path, plain: Path) -> Path:
    with gzip.open(path) as source, plain.open("wb") as copy:
        shutil.copyfileobj(source, copy)
    return plain


def _write(lines: Iterable[str], plain: Path) -> Path:
    with plain.open("w", encoding="utf-8", newline="") as copy:
        copy.writelines(lines)
    return plain


def _store(db: Database, values: Mapping[str, str], rows: str, parameters: dict, wanted: Wanted) -> dict[str, int]:
    """Make the table `cells` from SQL for each wanted column's value and for the rows."""
    distinct = list(dict.fromkeys(values.values()))
    # Most cells are ASCII without a space at either end, and telling so is several times as fast as cleaning them.
    cleaned = """lambda x: CASE WHEN x >= '!' AND strlen(x) = length(x) AND x[-1] >= '!' THEN x
        ELSE coalesce(trim(nfc_normalize(x), $spaces), '') END"""
    blocks = [
        f"list_transform([{', '.join(distinct[start : start + _BLOCK])}], {cleaned}) AS b{start // _BLOCK}"
        for start in range(0, len(distinct), _BLOCK)
    ]
    rows += " LIMIT 1" if wanted.one_row else ""
    db.execute(f"CREATE TABLE cells AS SELECT {', '.join(blocks)} FROM {rows}", {**parameters, "spaces": _SPACES})
    places = {value: place for place, value in enumerate(distinct)}
    return {name: places[value] for name, value in values.items()}


def _literally(path: Path) -> str:
    return glob.escape(str(path.absolute()))


def _load_typed(db: Database, path: Path | Frame, rows: str, parameters: dict, wanted: Wanted) -> Loaded:
    header = db.execute(f"DESCRIBE SELECT * FROM {rows}", parameters).fetchall()
    names = [column[0] for column in header]
    chosen = _chosen(path, names, find_columns(path, wanted.names, names), wanted)
    values = {name: _as_text(f"#{place + 1}", header[place][1]) for name, place in chosen.items()}
    return Loaded(db, path, _store(db, values, rows, parameters, wanted), lambda row: f"row {row + 1}")


def _as_text(value: str, kind: str) -> str:
    if kind.count("[") > 1 or kind.startswith(("STRUCT", "MAP")):
        return f"to_json({value})::VARCHAR"
    return f"to_json({value}::VARCHAR[])::VARCHAR" if kind.endswith("]") else f"{value}::VARCHAR"


def _load_json(db: Database, path: Path, text: Path, wanted: Wanted, lines: bool) -> Loaded:
    def place(row: int) -> str:
        if not lines:
            return f"record {row + 1}"
        with text.open(encoding="utf-8") as file:
            return f"line {next(islice((n for n, line in enumerate(file, 1) if line.strip()), row, None))}"

    # With ignore_errors a broken line becomes NULL, and is refused below. DuckDB's own message is a line off.
    rows = f"""read_json_objects(
        $file, format = '{"newline_delimited" if lines else "auto"}', ignore_errors = {lines},
        maximum_object_size = {MAX_JSON_RECORD}, hive_partitioning = false
    )"""
    file: dict[str, Any] = {"file": _literally(text)}
    if (row := first_row(db, "json IS NULL OR NOT starts_with(json, '{')", rows, file)) is not None:
        raise ValueError(
            f"In {path}, {place(row)} is not a valid JSON object. Write one whole object a line, such as "
            '{"size": 1, "kind": "a"}. A file that holds one array of objects must be named .json, or have format=json.'
        )
    header = sorted(fetch(db, "DISTINCT unnest(json_keys(json))", rows, file))
    if not header:
        raise no_rows(path)
    first = fetch(db, "unnest(json_keys(json))", f"(SELECT json FROM {rows} LIMIT 1)", file).tolist()
    named = [header[position] for position in find_columns(path, wanted.names, header)]
    order = {key: position for position, key in enumerate(dict.fromkeys([*first, *header]))}
    header = list(order)
    chosen = {name: header[at] for name, at in _chosen(path, header, [order[key] for key in named], wanted).items()}
    found = list(chosen.values())
    numbers, alike = {key: number for number, key in enumerate(found, 1)}, {loosely(key): key for key in found}
    instead = "json_exists(json, $other) AND NOT json_exists(json, $key)"
    for other in header:
        if other not in numbers and (key := alike.get(loosely(other))):
            row = first_row(db, instead, rows, file | {"key": _pointer(key), "other": _pointer(other)})
            if row is not None:
                raise ValueError(f"In {path}, {place(row)} has {other!r} where others have {key!r}. Spell them alike.")
    picked, parameters = "json_extract_string(json, $keys)", {**file, "keys": list(map(_pointer, found))}
    if len(found) > _BLOCK and numbers.keys() <= set(first):
        # Each key is searched for from the record's start, which in a wide table takes quadratic time.
        at = {key: number for number, key in reversed(list(enumerate(first, 1)))}
        picked = f"""CASE WHEN json_keys(json) = $first
            THEN list_select(json_extract_string(json, '$.*'), {[at[key] for key in found]}) ELSE {picked} END"""
        parameters["first"] = first
    values = {name: f"picked[{numbers[key]}]" for name, key in chosen.items()}
    return Loaded(db, path, _store(db, values, f"(SELECT {picked} AS picked FROM {rows})", parameters, wanted), place)


def _pointer(key: str) -> str:
    return "/" + key.replace("~", "~0").replace("/", "~1")


def _load_delimited(
    db: Database, dialect: Dialect, places: list[int], plain: Path, wanted: Wanted, written: Written
) -> Loaded:
    path, every = dialect.text.path, [f"f{place}" for place in range(len(dialect.header))]
    if len(every) == 1 and (len(places) > 1 or wanted.rest):
        refuse_other_separator(dialect)
    chosen = _chosen(path, dialect.header, places, wanted)
    found = list(chosen.values())
    rows = f"""read_csv(
        $file, auto_detect = false, header = false, hive_partitioning = false, new_line = '\\n',
        delim = $separator, quote = $quote, escape = $quote, columns = $columns, allow_quoted_nulls = false,
        nullstr = $null, max_line_size = {MAX_CSV_ROW}
    )"""
    parameters = {
        "file": _literally(_write(dialect.body(), plain)),
        "separator": dialect.separator,
        "quote": '"' if dialect.quoted else "",
        "columns": dict.fromkeys(every, "VARCHAR"),
        # DuckDB overlooks surplus cells that are null, and with them a row that a stray separator has shifted.
        "null": "" if len(every) == 1 else "\n",
    }
    # Only in a file of one column does DuckDB take a blank line for a row.
    filled = f"{rows} WHERE f0 IS NOT NULL" if len(every) == 1 else rows
    try:
        columns = _store(db, {name: every[place] for name, place in chosen.items()}, filled, parameters, wanted)
    except duckdb.InvalidInputException:
        if fault := dialect.fault():
            if not dialect.skip:  # A header would have shown that the separator is right.
                refuse_other_separator(dialect, spaces=False)
            raise ValueError(f"Cannot read {path}. {fault}") from None
        raise

    plain_column = len(every) == 1 and not isinstance(dialect.text, Recut)
    if plain_column and (blank := (~np.trim_zeros(fetch(db, "f0 IS NOT NULL", rows, parameters), "b")).sum()):
        log.warning("Skipped %d blank line(s) of %s. Where one stands for a missing value, write NA.", blank, path.name)

    # Many TSV files are written without quoting. There, two stray quotes make one cell of all the rows between them.
    if dialect.separator == "\t" and written.quoted is None and any('"' in line for line in dialect.body()):
        swallowed = (
            f"len(list_filter([{', '.join(every)}], lambda x: contains(x, chr(10)) AND contains(x, chr(9)))) > 0"
        )
        if (row := first_row(db, swallowed, rows, parameters)) is not None:
            raise OptionError(
                f"A quote in {dialect.place(row)} of {path} opens a cell that holds tabs and line breaks. "
                "Set quoted=false if quotes are ordinary text in this file, or quoted=true if this is one cell.",
                "quoted",
            )
    if len(set(found)) > 1 and written.header is not False:
        blocks = ", ".join(f"b{block}" for block in range(max(columns.values()) // _BLOCK + 1))
        cells = f"list_transform(flatten([{blocks}]), lambda x: lower(x))"
        names = {"names": sorted(dialect.header[place].strip().lower() for place in set(found))}
        suspect = "lower(b0[1]) IN $names"  # Asked alone first, as that reads a single list.
        repeated = f"CASE WHEN {suspect} THEN list_sort({cells}) = $names END"
        row = None if first_row(db, suspect, "cells", names) is None else first_row(db, repeated, "cells", names)
        if row is not None:
            raise ValueError(f"The header of {path} is repeated in {dialect.place(row)}. Remove that line.")
    return Loaded(db, path, columns, dialect.place, dialect.separator, sum(map(bool, dialect.header)))
