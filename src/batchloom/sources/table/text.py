"""The lines of a text file, whatever its encoding and line ends."""

import gzip
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from batchloom._checks import OptionError

_ALIGNED_CELL = re.compile(r'"(?:[^"]|"")*"(?!\S)|[^ \t\n]+')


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
