"""Which column of a delimited file each role means: by the header or, in a file without one, by position."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from batchloom._checks import OptionError
from batchloom.sources.headers import find_columns
from batchloom.sources.spelling import loosely
from batchloom.sources.table import warnings
from batchloom.sources.table.delimited import Dialect, as_wide_as, find_header, find_separator, usual_width
from batchloom.sources.table.text import Text
from batchloom.sources.table.written import Written

_NUMBER = re.compile(r"-?[0-9]{1,9}")


@dataclass(frozen=True)
class Wanted:
    """The columns to load, and what it takes to find them in a file without a header."""

    names: Sequence[str]
    may_lack: str | None = None  # the target, in a file to predict
    trained_width: int | None = None


def find_places(text: Text, separators: str, written: Written, wanted: Wanted) -> tuple[Dialect, list[int]]:
    """Return the file's dialect, and the position of each wanted column."""
    quoted = written.quoted is not False
    if written.header is True:
        dialect = find_header(text, wanted.names, separators, quoted)
        if wanted.may_lack is None or _NUMBER.fullmatch(wanted.may_lack):
            _refuse_data_as_header(dialect, wanted.names)
        return dialect, _find(dialect, wanted.names, numbered=False)

    dialect = find_separator(text, separators, quoted)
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
        _refuse_aligned(dialect)
        if dialect.skip and any(loosely(name) in map(loosely, dialect.header) for name in names):
            raise  # It is a header, and a name is mistyped.
        if numbered:
            raise ValueError(f"{error} With header=false, columns go by their number, from 0.") from None
        raise OptionError(f"{error} If the file has no header, set header=false or list its names.", "header") from None


def _refuse_aligned(dialect: Dialect) -> None:
    rows = [cells for _, _, cells in Dialect(replace(dialect.text, aligned=True), "\t", dialect.quoted).top()]
    width = usual_width(rows)
    alike = sum(len(cells) == width for cells in rows)
    if width > usual_width([cells for _, _, cells in dialect.top()]) and alike >= 0.9 * len(rows):
        raise OptionError(
            f"The columns of {dialect.text.path} seem to be aligned with spaces. Set format=spaces to read them.",
            "format",
        ) from None


def _refuse_data_as_header(dialect: Dialect, names: Sequence[str]) -> None:
    """Roles that could all be positions match a row of data by chance. Only a header that counts the columns passes."""
    path, width = dialect.text.path, len(dialect.header)
    if not all(_NUMBER.fullmatch(name) and abs(int(name)) <= width for name in names):
        return
    numbers = [int(cell) for cell in map(str.strip, dialect.header) if _NUMBER.fullmatch(cell)]
    counts = bool(numbers) and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    above = [cells for _, last, cells in replace(dialect, skip=0).top() if last < dialect.skip]
    below_data = any(sum(map(bool, cells)) == width for cells in above)
    if below_data or not counts or not set(map(int, names)) <= set(numbers):
        _refuse_aligned(dialect)
        raise OptionError(
            f"The roles are numbers, but {path} has no header that numbers its columns. If it has no header at all, "
            "set header=false: columns then go by their number, from 0. Otherwise give the roles by name.",
            "header",
        )
    if len(numbers) == width:
        warnings.of_a_header_of_numbers(path.name, dialect.skip)


def _count_columns(dialect: Dialect, names: Sequence[str]) -> int:
    """Count the columns, but not the empty one after separators that end each row, unless a role names it."""
    rows = [cells for _, _, cells in dialect.top()]
    width = usual_width(rows)
    last_is_used = str(width - 1) in names or any(any(cells[width - 1 :]) for cells in rows)
    return width if last_is_used else width - 1


def _from_start(name: str, count: int) -> str:
    return str(count + int(name)) if _NUMBER.fullmatch(name) and -count <= int(name) < 0 else name


def _with_names(dialect: Dialect, every: list[str], may_lack: str | None) -> Dialect:
    rows = [cells for _, _, cells in dialect.top() if any(cells)]
    width = usual_width(rows)
    without_target = [name for name in every if may_lack is None or loosely(name) != loosely(may_lack)]
    for names in (every, without_target):
        if len(header := as_wide_as(names, rows)) == width:
            return replace(dialect, header=tuple(header))
    _refuse_aligned(dialect)
    raise ValueError(
        f"{dialect.text.path} has {width} column(s), but header or the training file has {len(every)}. Without a "
        "header, a file needs the same columns in the same order; for prediction the target may be left out."
    )
