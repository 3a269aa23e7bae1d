"""Describing stored columns to a model, from their dtypes, shapes and ranges. No value is copied."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from batchloom.columns.arrays import dtype_of
from batchloom.columns.ragged import Ragged, values_of
from batchloom.sources.base import Input, Schema

log = logging.getLogger(__name__)

_ID_DTYPES = (torch.int64, torch.int32, torch.int16)


def describe_target(splits: Mapping[str, Any], task: str | None) -> tuple[str, int]:
    """Return the task that the target fits, which must be `task` if that is given, and the number of classes."""
    labelled = {split: columns for split, columns in splits.items() if split != "predict"}
    column = _same_in_all("target", labelled)
    values, ragged = values_of(column), isinstance(column, Ragged)
    fits = None
    if dtype_of(values) in (*_ID_DTYPES, torch.int8, torch.uint8):
        fits = "tagging" if ragged else "classification"
    elif dtype_of(values).is_floating_point and not ragged:
        fits = "regression"
    if fits is None or values.ndim != 1 or task not in (None, fits):
        raise ValueError(
            f"The target is {_form(column)}, which does not fit {f'task={task}' if task else 'any task'}. Save one "
            "int64 class number a row, ragged int64 tags, or one float a row for regression."
        )
    return fits, 0 if fits == "regression" else _id_counts("target", labelled)[0]


def describe_input(name: str, splits: Mapping[str, Any]) -> Input:
    column = _same_in_all(name, splits)
    values, ragged = values_of(column), isinstance(column, Ragged)
    dtype, axes = dtype_of(values), tuple(values.shape[1:])
    if name == "edge_index" and ragged and dtype in _ID_DTYPES and axes == (2,):
        return Input(name, "edges", ragged)
    if dtype.is_floating_point and len(axes) == 1:
        if ragged and _looks_padded(name, splits):
            raise ValueError(
                f"The reference model tells the items of {name!r} from padding by a first feature of 1, but some "
                "start with 0 or less. Save the column with a first feature of ones, or use your own model."
            )
        return Input(name, "numbers", ragged, width=axes[0])
    if dtype in _ID_DTYPES and len(axes) <= 1:
        # Padding and the unseen id count even if the data has neither.
        vocabularies = tuple(max(count, 2) for count in _id_counts(name, splits))
        if ragged and _looks_padded(name, splits):
            log.warning("%r holds the id 0, which the reference model takes for padding. Count ids from 2.", name)
        return Input(name, "ids", ragged, vocabularies=vocabularies)
    raise ValueError(
        f"The column {name!r} is {_form(column)}, which the reference model cannot read. Save it as floats with one "
        "feature axis or as int64 ids, or use your own model."
    )


def check_fit(schema: Schema, columns: Any, split: str) -> None:
    """Refuse columns that a model trained on `schema` cannot read."""
    for trained in schema.inputs:
        found = describe_input(trained.name, {split: columns})
        if (
            replace(found, vocabularies=trained.vocabularies) != trained
            or len(found.vocabularies) != len(trained.vocabularies)
            or np.greater(found.vocabularies, trained.vocabularies).any()
        ):
            raise ValueError(f"The {split} store has {found}, but training had {trained}. Save the column alike.")
    # One class more than the labels stands for those that training never saw.
    if split == "test" and (classes := describe_target({split: columns}, schema.task)[1]) > len(schema.labels) + 1:
        raise ValueError(
            f"The test store has the class {classes - 1}, but training had {len(schema.labels)} classes. "
            f"Give unknown classes the number {len(schema.labels)}."
        )


def _filled(name: str, splits: Mapping[str, Any]) -> list[Any]:
    return [values for columns in splits.values() if len(values := values_of(columns[name]))]


def _form(column: Any) -> str:
    if isinstance(column, dict | list | tuple):
        return "nested"
    dtype = str(dtype_of(values_of(column))).removeprefix("torch.")
    return f"{'ragged ' * isinstance(column, Ragged)}{dtype} with feature axes {list(values_of(column).shape[1:])}"


def _same_in_all(name: str, splits: Mapping[str, Any]) -> Any:
    """Return the first split's column, after checking that every split has one of its form."""
    for split, columns in splits.items():
        if not isinstance(columns, dict) or name not in columns:
            found = list(columns) if isinstance(columns, dict) else "unnamed"
            raise ValueError(
                f"The {split} store has no column {name!r}; its columns are {found}. Save a dict with the same "
                "columns for each split, and set target to the name of one of them."
            )
    forms = {split: _form(columns[name]) for split, columns in splits.items()}
    if len(set(forms.values())) > 1 or "nested" in forms.values():
        raise ValueError(f"The column {name!r} is {forms}. Save it as one array or Ragged, alike in every split.")
    return next(iter(splits.values()))[name]


def _looks_padded(name: str, splits: Mapping[str, Any]) -> bool:
    return any((values if values.ndim == 1 else values[:, 0]).min() <= 0 for values in _filled(name, splits))


def _id_counts(name: str, splits: Mapping[str, Any]) -> list[int]:
    """Return, for each feature, one more than its largest id in any split."""
    arrays = _filled(name, splits)
    if (lowest := min((int(array.min()) for array in arrays), default=0)) < 0:
        raise ValueError(f"The column {name!r} holds {lowest}. Count ids and classes from 0; save numbers as floats.")
    largest = [np.atleast_1d(array.max(axis=0)).tolist() for array in arrays] or [[0]]
    return [max(feature) + 1 for feature in zip(*largest, strict=True)]
