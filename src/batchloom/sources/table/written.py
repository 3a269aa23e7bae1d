"""The options that say how a table file is written, and its lines, whatever their encoding and ends."""

import codecs
import gzip
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from batchloom._checks import OptionError, flag
from batchloom.sources.options import choice, names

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
_ALIGNED_CELL = re.compile(r'"(?:[^"]|"")*"(?!\S)|[^ \t\n]+')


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


def no_rows(path: object) -> ValueError:
    return ValueError(f"{path} has no data rows. Check that it was written completely.")


def is_zipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@dataclass(frozen=True)
class Text:
    path: Path
    encoding: str
    line_limit: int | None
    aligned: bool = False  # whether runs of spaces and tabs separate the cells; `lines` makes one tab of each

    def lines(self) -> Iterator[str]:
        """Yield lines with plain ends, and blank ones really empty, which is what DuckDB parses."""
        try:
            with (gzip.open if is_zipped(self.path) else open)(self.path, "rt", encoding=self.encoding) as file:
                for number, line in enumerate(iter(partial(file.readline, self.line_limit or -1), ""), 1):
                    if len(line) == self.line_limit:
                        raise ValueError(
                            f"Line {number} of {self.path} passes the limit of {len(line):,} bytes. Shorten it."
                        )
                    # Files that were joined end to end each bring a byte-order mark.
                    line = line.removeprefix("\ufeff")
                    if self.aligned:
                        line = "\t".join(_ALIGNED_CELL.findall(line)) + "\n"
                    yield line if line.strip(" \n") else "\n"
        except UnicodeError:
            raise OptionError(
                f"{self.path} is not {self.encoding} text. Save it as UTF-8, or set encoding, for example to cp1252 "
                "or utf-16.",
                "encoding",
            ) from None
