"""A table file or a data frame as a source."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from batchloom._checks import flag, integer
from batchloom.sources.files import AnyPath, Frame
from batchloom.sources.fitted import FittedSource, infer_task, own_files
from batchloom.sources.options import Names, choice, names, optional_task, target_as_input
from batchloom.sources.raw import RawColumn, RawRows
from batchloom.sources.spelling import listed
from batchloom.sources.splitting import Splitter
from batchloom.sources.table.cells import Cells
from batchloom.sources.table.conll import Tagging, warn_if_named_as_tagged
from batchloom.sources.table.delimited import Wanted
from batchloom.sources.table.formats import Loaded, load
from batchloom.sources.table.roles import INPUT_ROLES, PORTAL_ROLES, checked_roles, choose_rest, report_rest
from batchloom.sources.table.rows import arranged, group_values
from batchloom.sources.table.written import Written

log = logging.getLogger(__name__)

MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")

_PORTAL_FILE = Path(__file__).parents[1] / "portal" / "portal.csv.gz"

# Not `_Table`: where an annotation names a class, LightningCLI takes a path for that of a config file, and loads it.
PathOrTable = AnyPath | Any


@runtime_checkable
class _Table(Protocol):
    """A pandas or polars DataFrame, or an Arrow table."""

    @property
    def columns(self) -> Any: ...

    @property
    def shape(self) -> tuple[int, int]: ...


class TableSource(FittedSource):
    """Reads a table by the roles of its columns, splits it, and fits preprocessing on the training rows.

    The fields are "numeric", "categorical", one for each `text`, `tokens` and `number_lists` column, and "target".
    Each role takes one name or a list. docs/own-data.md has the details.

    Args:
        path: A CSV, TSV, CoNLL, JSON or Parquet file, gzipped or not, or a pandas, polars or Arrow table. By default,
            the bundled Portal survey.
        numeric: Columns of numbers, which are standardised.
        categorical: Columns whose values become ids.
        text: Columns of running text, which is lowered and split into words.
        tokens: Columns of lists, or of words between spaces, which are taken as they are.
        number_lists: Columns of lists of numbers.
        group_by: Rows that agree in these columns become one sequence.
        target: The column to predict.
        rest: Whether to take every column without a role too: as numeric if it holds only numbers, else as categorical.
        ignore: Columns that `rest` leaves out.
        task: "classification", "regression" or "tagging". By default it is inferred from the target.
        val_path, test_path: A file or table for that split, which is then not cut from `path`.
        split: How rows are cut off: "random", "stratified", "group", "time" for the latest, or "column" for
            the split that each row names.
        split_by: The columns that the split follows.
        val_fraction, test_fraction: The share of rows to cut off; 0 for none.
        split_seed: The only seed that changes the split.
        folds, fold: Deals the rows outside the test split into so many folds, and validates on this one, from 0.
        date_format: How `split="time"` reads its dates, as for `strptime`. Needed where their order is unclear.
        portal: "tabular" or "sequence": which of Portal's tasks fills the unset roles, while `path` is unset.
        min_count: Words that are rarer in the training rows count as unseen.
        missing: The spellings of a missing value. By default NA, NaN, null and the like.
        decimal_comma: True for 1.234,5 and False for 1,234.5. By default, only what is unambiguous is read.
        quoted: False where quotes are ordinary text.
        encoding: That of a text file.
        header: For delimited text without a header: False numbers its columns from 0, and a list names them.
        format: "csv", "tsv", "spaces" (columns aligned with spaces), "jsonl", "json" or "parquet". By default the
            file's ending decides, and an unknown one means delimited text.
        delimiter: What separates the cells, of any length. By default a comma, semicolon, tab or bar is found.

    >>> source = TableSource(portal="sequence")
    >>> {split: len(columns["target"]) for split, columns in source.splits().items()}
    {'train': 4796, 'val': 600, 'test': 600}
    """

    fixed_rest: dict[str, list[str]] | None = None  # what `rest` chose in a run that is repeated

    def __init__(
        self,
        path: PathOrTable | None = None,
        *,
        numeric: Names = None,
        categorical: Names = None,
        text: Names = None,
        tokens: Names = None,
        number_lists: Names = None,
        group_by: Names = None,
        target: Names = None,
        rest: bool = False,
        ignore: Names = (),
        task: str | None = None,
        val_path: PathOrTable | None = None,
        test_path: PathOrTable | None = None,
        split: str = "random",
        split_by: Names = None,
        val_fraction: float = 0.1,
        test_fraction: float = 0.1,
        split_seed: int = 0,
        folds: int | None = None,
        fold: int = 0,
        date_format: str | None = None,
        portal: str = "tabular",
        min_count: int = 2,
        missing: Names = None,
        decimal_comma: bool | None = None,
        quoted: bool | None = None,
        encoding: str = "utf-8",
        header: bool | Iterable[str] = True,
        format: str | None = None,
        delimiter: str | None = None,
    ) -> None:
        self._missing = list(MISSING) if missing is None else names("missing", missing)
        self._decimal_comma = None if decimal_comma is None else flag("decimal_comma", decimal_comma)
        self._written = Written(format, header, encoding, quoted, delimiter)
        defaults = PORTAL_ROLES[choice("portal", portal, list(PORTAL_ROLES))]
        if path is not None:
            defaults = {}
        main, others = _PORTAL_FILE if path is None else path, own_files(val_path, test_path)
        given = dict(zip(INPUT_ROLES, (numeric, categorical, text, tokens, number_lists), strict=True))
        given["group_by"] = group_by
        super().__init__(
            {"train": main, **others},
            checked_roles(
                given, target, flag("rest", rest), ignore, defaults, lambda: self._list_columns(main, target)
            ),
            optional_task(task),
            Splitter(
                split,
                split_by,
                {"val": val_fraction, "test": test_fraction},
                split_seed,
                given=others,
                folds=folds,
                fold=fold,
                date_format=date_format,
            ),
            integer("min_count", min_count),
        )

    def _list_columns(self, path: Any, target: Names) -> str:
        """Return a sentence for a message about the roles. A file that cannot be read has its turn later."""
        with suppress(ValueError, TypeError, OSError):
            known = names("target", target)
            with load(self.locate("path", path), Wanted(known, rest=True, one_row=True), self._written) as table:
                return f"Its {'other ' if known else ''}columns are {listed(list(table.columns)[len(known) :])}. "
        return ""

    def locate(self, option: str, value: Any) -> Path | Frame:
        if isinstance(value, _Table):
            return Frame(value, f"the {type(value).__name__} given as {option}")
        return super().locate(option, value)

    def read(self, path: Path | Frame, split: str, settled: Mapping[str, Any] | None) -> RawRows:
        target = [] if split == "predict" else [self.roles["target"]]
        split_by = self.splitter.by if split == "train" else []
        rest = settled.get("rest") if settled else self.fixed_rest
        named = list(dict.fromkeys([*_inputs(self._with(rest)), *self.roles["group_by"], *split_by, *target]))
        wanted = self._wanted(named, split, settled)
        if self.roles.get("rest") and rest is None:
            ignored = [name for name in self.roles["ignore"] if name not in named]
            wanted = replace(wanted, names=named + ignored, rest=True, ignored=ignored)
        tagging = self._tagging(split, settled)
        if isinstance(path, Path) and not (tagging or settled or self.task or self.roles["group_by"]):
            warn_if_named_as_tagged(path)
        with load(path, wanted, self._written, tagging) as table:
            cells = Cells(table, self._missing, self._decimal_comma, bool(settled and settled["decimal_commas"]))
            if settled is None:
                self._check_written(table)
            if wanted.rest:
                rest = choose_rest(cells, list(table.columns)[len(named) :])
            roles = self._with(rest)
            if not _inputs(roles):
                raise ValueError(f"rest finds no column without a role in {path}. Add one, or take one out of ignore.")
            if target and (same := table.same_column(target[0], _inputs(roles))):
                raise target_as_input(same)
            task = settled["task"] if settled else self.task or self._infer_task(table, cells)
            numbers = cells.numbers(roles["numeric"] + (target if task == "regression" else []))
            found = {"task": task, "decimal_commas": cells.found_decimal_commas} | ({"rest": rest} if rest else {})
            if self._written.header is False:
                found["columns"] = table.width
            if table.sentences is not None:
                found["sentences"] = True
            rows = RawRows(
                _fields(cells, numbers, roles),
                self._target(cells, numbers, task) if target else None,
                found,
                [self.splitter.spelled(column, path.name) for column in cells.words(split_by)],
            )
            if rest and settled is None:
                report_rest(rest, rows.inputs.get("categorical", []))
            return arranged(rows, self._keys(table, cells), path.name, cells.place)

    def read_values(self, path: Path | Frame | None, names: Sequence[str]) -> dict[str, list[Any]]:
        settled = self.settled()
        tagging = self._tagging("predict", settled)
        needed = [*names, *self.roles["group_by"], *([tagging.token] if tagging else [])]
        wanted = self._wanted(list(dict.fromkeys(needed)), "predict", settled)
        with load(self.file_or_main(path), wanted, self._written, tagging) as table:
            cells = Cells(table, self._missing, self._decimal_comma, trained_on_commas=False)
            values = {name: cells.verbatim(name) for name in names}
            if table.sentences is not None:
                starts = np.flatnonzero(np.diff(table.sentences)) + 1
                return {name: [own.tolist() for own in np.split(values[name], starts)] for name in names}
            if keys := self._keys(table, cells):
                values = {name: group_values(name, values[name], keys, cells.place) for name in names}
        return {name: column.tolist() for name, column in values.items()}

    def _with(self, rest: Mapping[str, list[str]] | None) -> dict[str, Any]:
        return self.roles | {role: self.roles[role] + own for role, own in (rest or {}).items()}

    def _wanted(self, names: Sequence[str], split: str, settled: Mapping[str, Any] | None) -> Wanted:
        may_lack = self.roles["target"] if split == "predict" else None
        return Wanted(names, may_lack, trained_width=(settled or {}).get("columns"))

    def _tagging(self, split: str, settled: Mapping[str, Any] | None) -> Tagging | None:
        """Say what would show that a file has a token a line, or return None if it cannot have."""
        roles, task = self._with(settled and settled.get("rest")), settled["task"] if settled else self.task
        expected = bool(settled and settled.get("sentences"))
        if roles["group_by"] or not (task == "tagging" or (task is None and roles["tokens"])):
            return None
        if split == "predict":
            token = [*roles["tokens"], *_inputs(roles)][0]
            return Tagging(token, None, expected) if expected or roles["tokens"] else None
        return Tagging(
            [*roles["tokens"], *_inputs(roles), roles["target"]][0], roles["target"], expected, asked=task is not None
        )

    def _keys(self, table: Loaded, cells: Cells) -> list[RawColumn]:
        """Return the columns whose values make one sequence of several rows."""
        if table.sentences is None:
            return cells.categories(self.roles["group_by"], keep_spelling=True)
        return [RawColumn("sentence", table.sentences, [str(number + 1) for number in range(table.sentences[-1] + 1)])]

    def _check_written(self, table: Loaded) -> None:
        """Later files may be of any format, but options that mean nothing for the training file are a mistake."""
        written = self._written
        if written.header is not True and table.separator is None:
            raise ValueError(f"header is for delimited text, but {table.path} names its own columns. Leave header out.")
        if written.delimiter and (table.separator is None or written.format == "spaces"):
            raise ValueError(f"delimiter has no effect on the format of {table.path}. Leave delimiter out.")

    def _infer_task(self, table: Loaded, cells: Cells) -> str:
        name = self.roles["target"]
        if table.sentences is None and not cells.holds_lists(name):
            return infer_task(name, cells.distinct_numbers(name))
        reason = "it holds lists" if table.sentences is None else "blank lines part rows of one token into sentences"
        log.info("Inferred task=tagging for the target %r, as %s.", name, reason)
        return "tagging"

    def _target(self, cells: Cells, numbers: dict[str, RawColumn], task: str) -> RawColumn:
        name = self.roles["target"]
        if task == "regression":
            return numbers[name]
        if task == "tagging" and (not self.roles["group_by"] or cells.holds_lists(name)):
            return cells.tokens(name)
        return cells.categories([name])[0]


def _inputs(roles: Mapping[str, Any]) -> list[str]:
    return [name for role in INPUT_ROLES for name in roles[role]]


def _fields(cells: Cells, numbers: dict[str, RawColumn], roles: Mapping[str, Any]) -> dict[str, list[RawColumn]]:
    fields = {
        "numeric": [numbers[name] for name in roles["numeric"]],
        "categorical": cells.categories(roles["categorical"]),
        "target": [],
    }
    for role, read in (("text", cells.text), ("tokens", cells.tokens), ("number_lists", cells.number_lists)):
        for name in roles[role]:
            field = name
            while field in fields:
                field = f"{role}_{field}"
            fields[field] = [read(name)]
    return {field: columns for field, columns in fields.items() if columns}
