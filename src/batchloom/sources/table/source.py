"""A table file or a data frame as a source."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from batchloom._checks import OptionError, flag, integer
from batchloom.sources.files import AnyPath, Frame
from batchloom.sources.fitted import FittedSource, infer_task
from batchloom.sources.options import Names, choice, names, one_name, optional_task, target_as_input
from batchloom.sources.raw import RawColumn, RawRows
from batchloom.sources.table.cells import Cells
from batchloom.sources.table.delimited import Wanted
from batchloom.sources.table.formats import load
from batchloom.sources.table.rows import check_tags, group_values, grouped, usable_rows, warn_of_totals
from batchloom.sources.table.written import Written

log = logging.getLogger(__name__)

MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")

_INPUT_ROLES = ("numeric", "categorical", "text", "tokens", "number_lists")
_PORTAL_FILE = Path(__file__).parents[1] / "portal" / "portal.csv.gz"
_PORTAL_ROLES = {
    "tabular": {
        "numeric": ["month", "year", "hindfoot_length", "weight"],
        "categorical": ["sex", "plot_id", "plot_type"],
        "target": ["species_id"],
    },
    "sequence": {"categorical": ["species_id"], "group_by": ["plot_id", "year", "month"], "target": ["plot_type"]},
}


@runtime_checkable
class Table(Protocol):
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
        path: A CSV, TSV, JSON or Parquet file, gzipped or not, or a pandas, polars or Arrow table. By default, the
            bundled Portal survey.
        numeric: Columns of numbers, which are standardised.
        categorical: Columns whose values become ids.
        text: Columns of running text, which is lowered and split into words.
        tokens: Columns of lists, or of words between spaces, which are taken as they are.
        number_lists: Columns of lists of numbers.
        group_by: Rows that agree in these columns become one sequence.
        target: The column to predict.
        task: "classification", "regression" or "tagging". By default it is inferred from the target.
        val_path, test_path: A file or table for that split, which is then not cut from `path`.
        split: How rows are cut off: "random", "stratified", "group", or "time" for the latest.
        split_by: The columns that the split follows.
        val_fraction, test_fraction: The share of rows to cut off; 0 for none.
        split_seed: The only seed that changes the split.
        portal: "tabular" or "sequence": which of Portal's tasks fills the unset roles, while `path` is unset.
        min_count: Words that are rarer in the training rows count as unseen.
        missing: The spellings of a missing value. By default NA, NaN, null and the like.
        decimal_comma: True for 1.234,5 and False for 1,234.5. By default, only what is unambiguous is read.
        quoted: False where quotes are ordinary text.
        encoding: That of a text file.
        header: For delimited text without a header: False numbers its columns from 0, and a list names them.
        format: "csv", "tsv", "spaces" (columns aligned with spaces), "jsonl", "json" or "parquet". By default the
            file's ending decides, and an unknown one means delimited text.

    >>> source = TableSource(portal="sequence")
    >>> {split: len(columns["target"]) for split, columns in source.splits().items()}
    {'train': 4796, 'val': 600, 'test': 600}
    """

    def __init__(
        self,
        path: AnyPath | Table | None = None,
        *,
        numeric: Names = None,
        categorical: Names = None,
        text: Names = None,
        tokens: Names = None,
        number_lists: Names = None,
        group_by: Names = None,
        target: Names = None,
        task: str | None = None,
        val_path: AnyPath | Table | None = None,
        test_path: AnyPath | Table | None = None,
        split: str = "random",
        split_by: Names = None,
        val_fraction: float = 0.1,
        test_fraction: float = 0.1,
        split_seed: int = 0,
        portal: str = "tabular",
        min_count: int = 2,
        missing: Names = None,
        decimal_comma: bool | None = None,
        quoted: bool | None = None,
        encoding: str = "utf-8",
        header: bool | Sequence[str] = True,
        format: str | None = None,
    ) -> None:
        defaults = _PORTAL_ROLES[choice("portal", portal, list(_PORTAL_ROLES))]
        given = dict(zip(_INPUT_ROLES, (numeric, categorical, text, tokens, number_lists), strict=True))
        super().__init__(
            {"train": _PORTAL_FILE if path is None else path, "val": val_path, "test": test_path},
            _roles({**given, "group_by": group_by}, target, defaults if path is None else {}),
            optional_task(task),
            split=split,
            split_by=split_by,
            fractions={"val": val_fraction, "test": test_fraction},
            split_seed=split_seed,
            min_count=integer("min_count", min_count),
        )
        self._missing = list(MISSING) if missing is None else names("missing", missing)
        self._decimal_comma = None if decimal_comma is None else flag("decimal_comma", decimal_comma)
        self._written = Written(format, header, encoding, quoted)

    def locate(self, option: str, value: Any) -> Path | Frame:
        if isinstance(value, Table):
            return Frame(value, f"the {type(value).__name__} given as {option}")
        return super().locate(option, value)

    def read(self, path: Path | Frame, split: str, settled: Mapping[str, Any] | None) -> RawRows:
        roles = self.roles
        target = [] if split == "predict" else [roles["target"]]
        split_by = self.splitter.by if split == "train" else []
        inputs = [name for role in _INPUT_ROLES for name in roles[role]]
        wanted = list(dict.fromkeys([*inputs, *roles["group_by"], *split_by, *target]))
        with load(path, self._wanted(wanted, split, settled), self._written) as table:
            if settled is None and self._written.header is not True and table.separator is None:
                raise ValueError(f"header is for delimited text, but {path} names its own columns. Leave header out.")
            if target and (same := table.same_column(target[0], inputs)):
                raise target_as_input(same)
            trained_on_commas = settled is not None and settled["decimal_commas"]
            cells = Cells(table, self._missing, self._decimal_comma, trained_on_commas)
            task = settled["task"] if settled else self.task or self._infer_task(cells)
            numbers = cells.numbers(roles["numeric"] + (target if task == "regression" else []))
            found = {"task": task, "decimal_commas": cells.found_decimal_commas}
            if self._written.header is False:
                found["columns"] = table.width
            rows = RawRows(
                self._inputs(cells, numbers),
                self._target(cells, numbers, task) if target else None,
                found,
                cells.categories(split_by, keep_spelling=True),
            )
            keys = cells.categories(roles["group_by"], keep_spelling=True)
            kept = usable_rows(path.name, rows, keys)
            if task == "tagging":
                check_tags(rows, kept, bool(keys), cells.place)
            elif task == "regression" and rows.target is not None:
                warn_of_totals(rows.target, kept, cells.place)
            return grouped(rows, keys, kept, cells.place) if keys else rows.take(kept)

    def read_values(self, path: Path | Frame | None, names: Sequence[str]) -> dict[str, list[Any]]:
        group_by = self.roles["group_by"]
        wanted = self._wanted(list(dict.fromkeys([*names, *group_by])), "predict", self.settled())
        with load(self.file_or_main(path), wanted, self._written) as table:
            cells = Cells(table, self._missing, self._decimal_comma, trained_on_commas=False)
            values = {name: cells.verbatim(name) for name in names}
            if keys := cells.categories(group_by, keep_spelling=True):
                values = {name: group_values(name, values[name], keys, cells.place) for name in names}
        return {name: column.tolist() for name, column in values.items()}

    def _wanted(self, names: Sequence[str], split: str, settled: Mapping[str, Any] | None) -> Wanted:
        may_lack = self.roles["target"] if split == "predict" else None
        return Wanted(names, may_lack, trained_width=(settled or {}).get("columns"))

    def _infer_task(self, cells: Cells) -> str:
        name = self.roles["target"]
        if cells.holds_lists(name):
            log.info("Inferred task=tagging for the target %r, as it holds lists.", name)
            return "tagging"
        return infer_task(name, cells.distinct_numbers(name))

    def _inputs(self, cells: Cells, numbers: dict[str, RawColumn]) -> dict[str, list[RawColumn]]:
        fields = {
            "numeric": [numbers[name] for name in self.roles["numeric"]],
            "categorical": cells.categories(self.roles["categorical"]),
            "target": [],
        }
        for role, read in (("text", cells.text), ("tokens", cells.tokens), ("number_lists", cells.number_lists)):
            for name in self.roles[role]:
                field = name
                while field in fields:
                    field = f"{role}_{field}"
                fields[field] = [read(name)]
        return {field: columns for field, columns in fields.items() if columns}

    def _target(self, cells: Cells, numbers: dict[str, RawColumn], task: str) -> RawColumn:
        name = self.roles["target"]
        if task == "regression":
            return numbers[name]
        if task == "tagging" and (not self.roles["group_by"] or cells.holds_lists(name)):
            return cells.tokens(name)
        return cells.categories([name])[0]


def _roles(given: Mapping[str, Names], target: Names, defaults: Mapping[str, list[str]]) -> dict[str, Any]:
    name = one_name("target", defaults.get("target") if target is None else target)
    if name is None:
        raise OptionError("A table needs a target. Set target to the name of the column to predict.", "target")
    roles = {
        role: [other for other in defaults.get(role, []) if other != name] if value is None else names(role, value)
        for role, value in given.items()
    }
    if not any(roles[role] for role in _INPUT_ROLES):
        raise ValueError(f"A table needs an input. Name its columns in at least one of {', '.join(_INPUT_ROLES)}.")
    if any(name in roles[role] for role in _INPUT_ROLES):
        raise target_as_input(name)
    return {**roles, "target": name}
