"""The options that say how a table file is written, and its lines, whatever their encoding and ends."""

import codecs
import gzip
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO

from batchloom._checks import OptionError, flag
from batchloom.sources.options import choice, names

FORMATS = ("csv", "tsv", "spaces", "jsonl", "json", "parquet")

MAX_CSV_ROW, MAX_JSON_RECORD = 2_000_000, 16_000_000  # bytes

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
_FEATURE = r"\d+:[-+]?[\d.][-+\d.eE]*"
_LIBSVM = re.compile(rf"({_FEATURE}|[-+]?[\d.][-+\d.,eE]*)(\s+qid:\d+)?(\s+{_FEATURE})*(\s+#.*)?")
_TIME_OF_DAY = re.compile(r"[0-2]?\d:[0-5]\d")
_ALIGNED_CELL = re.compile(r'"(?:[^"]|"")*"(?!\S)|[^ \t\n]+')


class Written:
    """`header` is True, False, or the names of the columns of a file that has no header."""

    delimiter: str | None = None  # for those that an earlier release pickled

    def __init__(
        self,
        format: str | None,
        header: bool | Iterable[str],
        encoding: str,
        quoted: bool | None,
        delimiter: str | None,
    ) -> None:
        self.format = None if format is None else choice("format", format, FORMATS)
        given = names("header", header) if isinstance(header, Iterable) and not isinstance(header, str) else []
        if not (isinstance(header, bool) or given):
            raise TypeError(f"header must be True, False or a list of the columns' names, but got {header!r}.")
        self.header = header if isinstance(header, bool) else given
        self.delimiter = None if delimiter is None else _checked_delimiter(delimiter)
        self.quoted = None if quoted is None else flag("quoted", quoted)
        try:
            "".encode(str(encoding))
            self.encoding = codecs.lookup(str(encoding)).name
        except LookupError:
            raise ValueError(f"encoding={encoding!r} is unknown. Give a name such as utf-8 or cp1252.") from None

    def format_of(self, path: Path) -> str:
        _refuse_other_kinds(path, self.encoding)
        if self.format:
            return self.format
        ending = ending_of(path)
        if ending in _ARRAYS:
            raise ValueError(f"{path} holds arrays, not a table. Use the array source (data/source=arrays).")
        if ending in _NO_TABLES:
            raise ValueError(
                f"The name of {path} does not end in .csv, .tsv, .jsonl or .parquet, and {ending} files are not read. "
                "Unpack the table, or save it in one of these formats, with or without .gz."
            )
        return _BY_ENDING.get(ending, "csv")


def _checked_delimiter(value: object) -> str:
    if not isinstance(value, str) or not value or re.search(r'["\r\n]', value):
        raise ValueError(f"delimiter must be text without a quote or a line break, such as '::', but got {value!r}.")
    if re.fullmatch(r"(\\s| )[+*]|\\s", value):
        raise OptionError(f"delimiter={value!r} would be read letter by letter. Set format=spaces instead.", "format")
    return value.replace("\\t", "\t")  # A shell hands on the backslash.


def _refuse_other_kinds(path: Path, encoding: str) -> None:
    """These have any ending, and could pass for a table of words."""
    top: list[str] = []
    with suppress(UnicodeError), _open(path, encoding, errors="replace") as file:
        lines = (line.strip("\ufeff \t\n") for line in iter(partial(file.readline, MAX_CSV_ROW), ""))
        top = list(islice((line for line in lines if line and line[0] not in "%#"), 20))
    if top and re.match(r"(?i)@relation\s", top[0]):
        raise ValueError(
            f"{path} is an ARFF file, which is not read. Save the lines below @data as a file of their own, list the "
            "attributes' names in header, and set missing=['?']."
        )
    # A label and a time of day look just like a label and a feature.
    features = (feature for line in top for feature in re.findall(rf"\s({_FEATURE})", line))
    if all(map(_LIBSVM.fullmatch, top)) and not all(map(_TIME_OF_DAY.fullmatch, features)):
        raise ValueError(
            f"{path} is a libsvm (svmlight) file, which is not read. Load it with scikit-learn's load_svmlight_file, "
            'save it with np.savez("my.npz", x=x.toarray(), y=y), and use the array source (data/source=arrays).'
        )


def _open(path: Path, encoding: str, errors: str = "strict") -> IO[str]:
    return (gzip.open if is_zipped(path) else open)(path, "rt", encoding=encoding, errors=errors)


def ending_of(path: Path) -> str:
    return (path.with_suffix("") if is_zipped(path) else path).suffix.lower()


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
            with _open(self.path, self.encoding) as file:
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
                f"{self.path} is not {self.encoding} text. Save it as UTF-8, or set encoding, for example to cp1252, "
                "latin-1 or utf-16.",
                "encoding",
            ) from None


@dataclass(frozen=True, kw_only=True)
class Recut(Text):
    """Text with a row a line, which we cut ourselves and hand on with tabs. DuckDB and csv take no long delimiter."""

    delimiter: str
    quoted: bool

    def cut(self, line: str) -> list[str]:
        """Quotes count only where they enclose a whole cell, so a title may begin with one."""
        if not (self.quoted and '"' in line):
            return line.split(self.delimiter)
        mark = re.escape(self.delimiter)
        cells = re.findall(rf'{mark}(?: *"((?:[^"]|"")*)"(?= *{mark}|$)|(.*?)(?={mark}|$))', self.delimiter + line)
        return [bare or enclosed.replace('""', '"') for enclosed, bare in cells]

    def rows(self) -> Iterator[list[str] | None]:
        """Yield the cells of each line: none for a blank line, and None for one to pass over."""
        for line in super().lines():
            yield [] if line == "\n" else self.cut(line.removesuffix("\n"))

    def lines(self) -> Iterator[str]:
        for cells in self.rows():
            line = "\t".join(cells or ())
            if cells and ('"' in line or line.count("\t") >= len(cells)):
                line = "\t".join('"' + cell.replace('"', '""') + '"' for cell in cells)
            yield line + "\n"
