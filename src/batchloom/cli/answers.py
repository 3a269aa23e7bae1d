"""Turns what a model's `predict_step` returned into columns of plain values, and writes them as CSV or Parquet."""

import csv
import json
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

Table = Mapping[str, Sequence[Any]]

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_SQL_TYPES = {int: "BIGINT", float: "DOUBLE", bool: "BOOLEAN"}


def answer_columns(predictions: Any, schema: Schema | None, every_class: bool) -> dict[str, list[Any]]:
    """`predictions` has one entry a row. With `every_class`, its "probabilities" become one column for each label."""
    predictions = _as_tensor(predictions)
    if isinstance(predictions, Tensor):
        predictions = _read_tensor(predictions, schema)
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
    if labels and "prediction" in named:
        named["prediction"] = _with_labels(named["prediction"], labels)
    return {str(name): _plain(name, values) for name, values in named.items()}


def _as_tensor(values: Any) -> Any:
    return torch.from_numpy(values) if isinstance(values, np.ndarray) and values.dtype.kind in "iuf" else values


def _read_tensor(output: Tensor, schema: Schema | None) -> dict[str, Tensor]:
    """A bare tensor is in the terms of the target that the model was trained on."""
    if schema is None or not output.is_floating_point():
        return {"prediction": output}
    if schema.task == "regression" and output.shape[1:] in ((), (1,)):
        say("The model's output is taken for the target as the source gave it, and is written in the file's units.")
        return {"prediction": output.reshape(-1).double() * schema.target_scale + schema.target_mean}
    if schema.task == "classification" and output.shape[1:] == (len(schema.labels),):
        say("The model's output is taken for one score a class.")
        output = output.float()
        sums_to_one = output.min() >= 0 and torch.allclose(output.sum(1), torch.ones(1), atol=1e-2)
        probabilities = output if sums_to_one else output.softmax(1)
        probability, prediction = probabilities.max(1)
        return {"prediction": prediction, "probability": probability, "probabilities": probabilities}
    return {"prediction": output}


def _with_labels(rows: Any, labels: tuple[str, ...]) -> Any:
    """Name one class number a row, or a list of them. A tensor for each row may hold padding, and stays as it is."""

    def label(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(label, value))
        if type(value) is int and not 0 <= value < len(labels):
            raise ValueError(f"The model predicted the class {value}, but there are {len(labels)}, counted from 0.")
        return labels[value] if type(value) is int else value

    return label(rows.tolist() if isinstance(rows, Tensor) and rows.ndim == 1 else rows)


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
