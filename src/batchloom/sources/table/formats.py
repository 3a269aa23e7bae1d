"""Loading the wanted columns of any table into DuckDB, as text, so that one parser serves every format."""

import glob
import gzip
import logging
import shutil
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import numpy as np

from batchloom._checks import OptionError
from batchloom.sources.files import Frame
from batchloom.sources.spelling import find_columns, loosely
from batchloom.sources.table.delimited import Wanted, find_places
from batchloom.sources.table.sql import Database, connect, fetch, first_row
from batchloom.sources.table.written import Text, Written, is_zipped, no_rows

log = logging.getLogger(__name__)

_SEPARATORS = {"csv": ",;\t|", "tsv": "\t,;|", "spaces": "\t"}

MAX_CSV_ROW, MAX_JSON_RECORD = 2_000_000, 16_000_000  # bytes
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
            yield own, f"(SELECT unnest(list_select(b{block}, {places})) AS cell FROM cells)"


@contextmanager
def load(path: Path | Frame, wanted: Wanted, written: Written) -> Iterator[Loaded]:
    with TemporaryDirectory(prefix="batchloom-") as folder, connect(folder) as db:
        plain = Path(folder, "table")
        try:
            loaded = _load(db, path, plain, wanted, written)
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


def _load(db: Database, path: Path | Frame, plain: Path, wanted: Wanted, written: Written) -> Loaded:
    """`plain` is the place for the one copy of a file that DuckDB cannot read as it is."""
    if isinstance(path, Frame):
        db.register("frame", path.table)
        return _load_typed(db, path, "frame", {}, wanted.names)
    format = written.format_of(path)
    if format == "parquet":
        rows = "read_parquet($file, hive_partitioning = false, binary_as_string = true)"
        file = _unzip(path, plain) if is_zipped(path) else path
        return _load_typed(db, path, rows, {"file": _literally(file)}, wanted.names)
    if format in ("jsonl", "json"):
        lines = format == "jsonl"
        text = Text(path, written.encoding, MAX_JSON_RECORD if lines else None)
        return _load_json(db, path, _write(text.lines(), plain), wanted.names, lines)
    text = Text(path, written.encoding, MAX_CSV_ROW, aligned=format == "spaces")
    return _load_delimited(db, text, plain, _SEPARATORS[format], wanted, written)


def _unzip(path: Path, plain: Path) -> Path:
    with gzip.open(path) as source, plain.open("wb") as copy:
        shutil.copyfileobj(source, copy)
    return plain


def _write(lines: Iterable[str], plain: Path) -> Path:
    with plain.open("w", encoding="utf-8", newline="") as copy:
        copy.writelines(lines)
    return plain


def _store(db: Database, wanted: Sequence[str], values: Sequence[str], rows: str, parameters: dict) -> dict[str, int]:
    """Make the table `cells` from SQL for each wanted column's value and for the rows."""
    distinct = list(dict.fromkeys(values))
    # Most cells are ASCII without a space at either end, and telling so is several times as fast as cleaning them.
    cleaned = """lambda x: CASE WHEN x >= '!' AND strlen(x) = length(x) AND x[-1] >= '!' THEN x
        ELSE coalesce(trim(nfc_normalize(x), $spaces), '') END"""
    blocks = [
        f"list_transform([{', '.join(distinct[start : start + _BLOCK])}], {cleaned}) AS b{start // _BLOCK}"
        for start in range(0, len(distinct), _BLOCK)
    ]
    db.execute(f"CREATE TABLE cells AS SELECT {', '.join(blocks)} FROM {rows}", {**parameters, "spaces": _SPACES})
    places = {value: place for place, value in enumerate(distinct)}
    return {name: places[value] for name, value in zip(wanted, values, strict=True)}


def _literally(path: Path) -> str:
    return glob.escape(str(path.absolute()))


def _load_typed(db: Database, path: Path | Frame, rows: str, parameters: dict, wanted: Sequence[str]) -> Loaded:
    header = db.execute(f"DESCRIBE SELECT * FROM {rows}", parameters).fetchall()
    found = find_columns(path, wanted, [column[0] for column in header])
    values = [_as_text(f"#{place + 1}", header[place][1]) for place in found]
    return Loaded(db, path, _store(db, wanted, values, rows, parameters), lambda row: f"row {row + 1}")


def _as_text(value: str, kind: str) -> str:
    if kind.count("[") > 1 or kind.startswith(("STRUCT", "MAP")):
        return f"to_json({value})::VARCHAR"
    return f"to_json({value}::VARCHAR[])::VARCHAR" if kind.endswith("]") else f"{value}::VARCHAR"


def _load_json(db: Database, path: Path, text: Path, wanted: Sequence[str], lines: bool) -> Loaded:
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
    found = [header[position] for position in find_columns(path, wanted, header)]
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
    values = [f"picked[{numbers[key]}]" for key in found]
    return Loaded(db, path, _store(db, wanted, values, f"(SELECT {picked} AS picked FROM {rows})", parameters), place)


def _pointer(key: str) -> str:
    return "/" + key.replace("~", "~0").replace("/", "~1")


def _load_delimited(db: Database, text: Text, plain: Path, separators: str, wanted: Wanted, written: Written) -> Loaded:
    path = text.path
    dialect, found = find_places(text, separators, written, wanted)
    every = [f"f{place}" for place in range(len(dialect.header))]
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
        columns = _store(db, wanted.names, [every[place] for place in found], filled, parameters)
    except duckdb.InvalidInputException:
        if fault := dialect.fault():
            raise ValueError(f"Cannot read {path}. {fault}") from None
        raise

    if len(every) == 1 and (blank := (~np.trim_zeros(fetch(db, "f0 IS NOT NULL", rows, parameters), "b")).sum()):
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
        repeated = f"CASE WHEN lower(b0[1]) IN $names THEN list_sort({cells}) = $names END"
        names = sorted(dialect.header[place].strip().lower() for place in set(found))
        if (row := first_row(db, repeated, "cells", {"names": names})) is not None:
            raise ValueError(f"The header of {path} is repeated in {dialect.place(row)}. Remove that line.")
    return Loaded(db, path, columns, dialect.place, dialect.separator, sum(map(bool, dialect.header)))
