"""Turns what a model's `predict_step` returned into columns of plain values, and writes them as CSV or Parquet."""

import csv
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import numpy as np
import torch
from torch import Tensor

from batchloom._files import replacing
from batchloom.cli.console import say
from batchloom.sources.schema import Schema

log = logging.getLogger(__name__)

Table = Mapping[str, Sequence[Any]]

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_SQL_TYPES = {int: "BIGINT", float: "DOUBLE", bool: "BOOLEAN"}


def answer_columns(predictions: Any, schema: Schema | None, every_class: bool, finished: bool) -> dict[str, list[Any]]:
    """`predictions` has one entry a row. With `every_class`, its "probabilities" become one column for each label.

    `finished` says that they are known to be in the file's terms, as those of the reference model are.
    """
    predictions = _as_tensor(predictions)
    if isinstance(predictions, Tensor) and schema and (read := _read_tensor(predictions, schema)):
        predictions, finished = read, True
    elif isinstance(predictions, tuple):
        predictions = {f"prediction_{number}": part for number, part in enumerate(predictions)}
    named = dict(predictions) if isinstance(predictions, Mapping) else {"prediction": predictions}
    named = {name: _as_tensor(values) for name, values in named.items()}
    labels = schema.labels if schema else ()
    probabilities = named.pop("probabilities", None) if labels else None
    if every_class:
        if not isinstance(probabilities, Tensor) or probabilities.shape[1:] != (len(labels),):
            raise ValueError(
                f"For --probabilities, predict_step must return a tensor of shape [rows, {len(labels)}], or a dict "
                'with one under "probabilities".'
            )
        named |= {f"probability_{label}": column for label, column in zip(labels, probabilities.T, strict=True)}
    elif probabilities is not None and not named:
        named["probabilities"] = probabilities
    if schema and labels and "prediction" in named:
        named["prediction"] = _with_labels(named["prediction"], schema)
    columns = {str(name): _plain(name, values) for name, values in named.items()}
    if schema and not finished:
        _say_what_is_raw(columns, schema)
    return columns


def _as_tensor(values: Any) -> Any:
    return torch.from_numpy(values) if isinstance(values, np.ndarray) and values.dtype.kind in "biuf" else values


def _read_tensor(output: Tensor, schema: Schema) -> dict[str, Tensor] | None:
    """A bare tensor of floats is in the terms of the target that the model was trained on, where its shape allows."""
    if not output.is_floating_point():
        return None
    single = output.shape[1:] in ((), (1,))
    if schema.task == "regression":
        if single:
            say("The model's output is taken for the target as the source gave it, and is written in the file's units.")
        elif _is_standardised(schema):
            log.warning(
                "Each of the model's %d outputs is taken for a value of the target, such as a quantile, and is written "
                "in the file's units. If some are not, as a variance is not, return a dict from predict_step.",
                output[0].numel(),
            )
        values = output.reshape(-1) if single else output
        return {"prediction": values.double() * schema.target_scale + schema.target_mean}
    if schema.task != "classification":
        return None
    output = output.float()
    if output.shape[1:] == (len(schema.labels),):
        say("The model's output is taken for one score a class.")
        sums_to_one = output.min() >= 0 and torch.allclose(output.sum(1), torch.ones(1), atol=1e-2)
        probabilities = output if sums_to_one else output.softmax(1)
    elif single and len(schema.labels) == 2:
        second = _second_class(output.reshape(-1), schema.labels[1])
        probabilities = torch.stack([1 - second, second], dim=1)
    else:
        return None
    probability, prediction = probabilities.max(1)
    return {"prediction": prediction, "probability": probability, "probabilities": probabilities}


def _second_class(output: Tensor, label: str) -> Tensor:
    """Return the probability of the second of two classes, from one number a row."""
    if output.min() < 0 or output.max() > 1:
        say(f"The model's output is taken for the logit of {label!r}.")
        return output.sigmoid()
    log.warning(
        "The model's output lies between 0 and 1 in all %d row(s), so it is taken for the probability of %r. If it is "
        "a logit, return its sigmoid from predict_step.",
        *(len(output), label),
    )
    return output


def _with_labels(rows: Any, schema: Schema) -> Any:
    """Name one class number a row, or a list of them. A tensor for each row may hold padding, and stays as it is."""
    labels = schema.labels

    def label(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(label, value))
        if type(value) is int and not 0 <= value < len(labels):
            raise ValueError(f"The model predicted the class {value}, but there are {len(labels)}, counted from 0.")
        return labels[value] if type(value) is int or (type(value) is bool and len(labels) == 2) else value

    if not isinstance(rows, Tensor) or rows.is_floating_point():
        return label(rows)
    if schema.task == "classification" and rows.shape[1:] == (1,):
        rows = rows[:, 0]
    return label(rows.tolist()) if rows.ndim == 1 else rows


def _is_standardised(schema: Schema) -> bool:
    return (schema.target_mean, schema.target_scale) != (0, 1)


def _say_what_is_raw(columns: Table, schema: Schema) -> None:
    """Nothing tells whether such columns are in the model's terms or in the file's."""
    if schema.task == "regression" and _is_standardised(schema):
        log.warning(
            "The columns %s are written as the model returned them. It trained on a standardised target: a value "
            "times %.9g plus %.9g is in the file's units. Return one tensor of floats to have that done.",
            *(list(columns), schema.target_scale, schema.target_mean),
        )
    elif schema.labels and not any(_sql_type(values).startswith("VARCHAR") for values in columns.values()):
        wanted = f"one score for each of the {len(schema.labels)} classes, or one class number a row"
        log.warning(
            "The columns %s cannot be read as labels, and are written as the model returned them. For labels, "
            "return %s.",
            *(list(columns), "a list of class numbers for each row" if schema.task == "tagging" else wanted),
        )


def _plain(name: Any, values: Any) -> list[Any]:
    if isinstance(values, Mapping | tuple):
        raise TypeError(f"predict_step returned a container under {name!r}. Return a flat dict of tensors or lists.")
    if isinstance(values, Tensor):
        return values.tolist()
    return [value.tolist() if hasattr(value, "tolist") else value for value in values]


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
