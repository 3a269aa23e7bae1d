"""Writes predictions as CSV or Parquet."""

import csv
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb

from batchloom._files import replacing

Table = Mapping[str, Sequence[Any]]

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_SQL_TYPES = {int: "BIGINT", float: "DOUBLE", bool: "BOOLEAN"}


def choose_writer(path: Path) -> Callable[[Path, Table], None]:
    writers = {".csv": _write_csv, ".parquet": _write_parquet}
    if path.suffix.lower() not in writers:
        raise ValueError(f"Cannot tell what to write to {path}. End its name with .csv or .parquet.")
    return writers[path.suffix.lower()]


def _write_csv(path: Path, table: Table) -> None:
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, table))
        writer.writerows(map(_cell, row) for row in zip(*table.values(), strict=True))


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    # A spreadsheet would run these as formulas. The apostrophe makes them text, and plain numbers need none.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def _sql_type(values: Sequence[Any]) -> str:
    first = next((value for value in values if value is not None), None)
    if isinstance(first, list):
        return _sql_type([item for row in values for item in row or ()]) + "[]"
    return _SQL_TYPES.get(type(first), "VARCHAR")


def _write_parquet(path: Path, table: Table) -> None:
    types = {str(at): _sql_type(values) for at, values in enumerate(table.values())}
    names = ", ".join(f'"{at}" AS "{name.replace(chr(34), chr(34) * 2)}"' for at, name in enumerate(table))
    # DuckDB takes Python lists in bulk only through pandas or pyarrow, so they go by way of a file.
    with replacing(path) as draft, TemporaryDirectory() as scratch, duckdb.connect() as connection:
        lines = Path(scratch, "rows.jsonl")
        with lines.open("w", encoding="utf-8") as file:
            for row in zip(*table.values(), strict=True):
                print(json.dumps(dict(zip(types, row, strict=True))), file=file)
        rows = connection.read_json(str(lines), columns=types, format="newline_delimited")
        try:
            rows.project(names).write_parquet(str(draft.absolute()))
        except duckdb.IOException as error:
            raise OSError(f"Cannot write {path}: {error}") from None
