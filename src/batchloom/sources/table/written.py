"""The options that say how a table file is written."""

import codecs
from collections.abc import Sequence
from pathlib import Path

from batchloom._checks import flag
from batchloom.sources.options import choice, names
from batchloom.sources.table.text import is_zipped

FORMATS = ("csv", "tsv", "spaces", "jsonl", "json", "parquet")

_BY_ENDING = {
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".pq": "parquet",
}
_NO_TABLES = (".xlsx", ".xls", ".ods", ".zip", ".bz2", ".xz", ".zst", ".arrow", ".feather", ".pkl")
_ARRAYS = (".npz", ".npy", ".pt", ".pth")


class Written:
    """`header` is True, False, or the names of the columns of a file that has no header."""

    def __init__(self, format: str | None, header: bool | Sequence[str], encoding: str, quoted: bool | None) -> None:
        self.format = None if format is None else choice("format", format, FORMATS)
        if not (isinstance(header, bool) or (isinstance(header, Sequence) and not isinstance(header, str) and header)):
            raise TypeError(f"header must be True, False or a list of the columns' names, but got {header!r}.")
        self.header = header if isinstance(header, bool) else names("header", header)
        self.quoted = None if quoted is None else flag("quoted", quoted)
        try:
            "".encode(str(encoding))
            self.encoding = codecs.lookup(str(encoding)).name
        except LookupError:
            raise ValueError(f"encoding={encoding!r} is unknown. Give a name such as utf-8 or cp1252.") from None

    def format_of(self, path: Path) -> str:
        if self.format:
            return self.format
        ending = (path.with_suffix("") if is_zipped(path) else path).suffix.lower()
        if ending in _ARRAYS:
            raise ValueError(f"{path} holds arrays, not a table. Use the array source (data/source=arrays).")
        if ending in _NO_TABLES:
            raise ValueError(
                f"The name of {path} does not end in .csv, .tsv, .jsonl or .parquet, and {ending} files are not read. "
                "Unpack the table, or save it in one of these formats, with or without .gz."
            )
        return _BY_ENDING.get(ending, "csv")
