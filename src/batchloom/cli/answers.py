"""Turns what a model's `predict_step` returned into columns of plain values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchloom.cli.console import say
from batchloom.sources.schema import Schema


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
