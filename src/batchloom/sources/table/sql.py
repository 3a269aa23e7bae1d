"""A DuckDB connection that keeps rows in file order, and the few pieces that our queries are built from."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import duckdb
import numpy as np

Database = duckdb.DuckDBPyConnection


@contextmanager
def connect(scratch: str) -> Iterator[Database]:
    """Open a database in memory that spills into the folder `scratch` and never fetches an extension."""
    db = duckdb.connect(config={"temp_directory": scratch, "autoinstall_known_extensions": False, "threads": 1})
    # Columns are fetched one by one, so they line up only while every query keeps the order of the rows. A SELECT from
    # one table does and a join does not, but this optimizer makes a join of a long IN list. On a single thread no
    # other rewrite can deal out blocks of rows either.
    db.execute("SET disabled_optimizers = 'in_clause'")
    db.execute("SET enable_progress_bar = false")
    db.execute("SET TimeZone = 'UTC'")
    with db:
        try:
            yield db
        except duckdb.OutOfMemoryException as error:
            raise MemoryError(str(error).splitlines()[0]) from None


def fetch(db: Database, value: str, rows: str, parameters: dict[str, Any] | None = None) -> np.ndarray:
    """Return `value`, which must never be NULL, for each row."""
    return np.asarray(db.execute(f"SELECT {value} AS value FROM {rows}", parameters).fetchnumpy()["value"])


def first_row(db: Database, condition: str, rows: str, parameters: dict[str, Any] | None = None) -> int | None:
    """Return the number of the first row that meets a condition."""
    met = fetch(db, f"coalesce({condition}, false)", rows, parameters)
    return int(met.argmax()) if met.any() else None


def literal(pattern: str) -> str:
    """Quote one of our own patterns. A user's text is always bound as a parameter instead."""
    return "'" + pattern.replace("'", "''") + "'"


def matches(value: str, pattern: str) -> str:
    return f"regexp_full_match({value}, {literal(pattern)})"
