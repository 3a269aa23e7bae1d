"""Scaling and vocabularies: fitted on training rows, kept as plain values, and applied to any rows."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from batchloom.columns.ragged import Ragged
from batchloom.sources.raw import RawColumn, RawRows
from batchloom.sources.schema import FIRST_ID, UNSEEN, Input, Schema
from batchloom.sources.spelling import WHOLE_NUMBER, canonical, loosely

log = logging.getLogger(__name__)


def fit(rows: RawRows, min_count: int) -> dict[str, Any]:
    """Return what `encode` needs. `min_count` applies to running text and tokens, not to categories."""
    inputs: dict[str, Any] = {}
    for name, columns in rows.inputs.items():
        if columns[0].words is None:
            fitted = _fit_numbers(columns)
        else:
            fitted = {"words": [_fit_input(column, 1 if name == "categorical" else min_count) for column in columns]}
        inputs[name] = {"ragged": columns[0].offsets is not None, **fitted}
    assert rows.target is not None
    target = _fit_numbers([rows.target]) if rows.target.words is None else {"words": _fit_labels(rows.target)}
    return {"inputs": inputs, "target": target}


def encode(rows: RawRows, state: Mapping[str, Any], split: str) -> dict[str, Any]:
    """Return the columns that `describe` promises."""
    encoded = {}
    for name, columns in rows.inputs.items():
        fitted = state["inputs"][name]
        if "words" in fitted:
            ids = [
                _ids(column, words, FIRST_ID, UNSEEN, split)
                for column, words in zip(columns, fitted["words"], strict=True)
            ]
            values = ids[0] if fitted["ragged"] and len(ids) == 1 else np.stack(ids, axis=1)
        else:
            values = _features(columns, fitted)
        encoded[name] = _tensor(values, columns[0].offsets)
    if rows.target is not None:
        fitted = state["target"]
        if "words" in fitted:
            values = _ids(rows.target, fitted["words"], 0, len(fitted["words"]), split)
        else:
            values = ((rows.target.values - fitted["mean"][0]) / fitted["scale"][0]).astype(np.float32)
        encoded["target"] = _tensor(values, rows.target.offsets)
    return encoded


def describe(state: Mapping[str, Any]) -> Schema:
    inputs = tuple(
        Input(name, "ids", fitted["ragged"], vocabularies=tuple(FIRST_ID + len(words) for words in fitted["words"]))
        if "words" in fitted
        else Input(name, "numbers", fitted["ragged"], width=_width(fitted))
        for name, fitted in state["inputs"].items()
    )
    target = state["target"]
    if "words" in target:
        return Schema(state["task"], inputs, labels=tuple(target["words"]))
    return Schema(state["task"], inputs, target_mean=target["mean"][0], target_scale=target["scale"][0])


def _width(fitted: Mapping[str, Any]) -> int:
    leading_one = 1 if fitted["ragged"] else 0
    return leading_one + len(fitted["mean"]) + len(fitted["gaps"])


def _tensor(values: np.ndarray, offsets: np.ndarray | None) -> Any:
    return torch.from_numpy(values) if offsets is None else Ragged(torch.from_numpy(values), torch.from_numpy(offsets))


def _matrix(columns: list[RawColumn]) -> np.ndarray:
    return np.column_stack([column.values for column in columns]).astype(np.float64, copy=False)


def _fit_numbers(columns: list[RawColumn]) -> dict[str, Any]:
    for column in columns:
        if np.isnan(column.values).all():
            log.warning("The column %r holds no number in any training row, so it tells a model nothing.", column.name)
    values = _matrix(columns)
    present = ~np.isnan(values)
    counts = np.maximum(present.sum(axis=0), 1)
    mean = np.nansum(values, axis=0) / counts
    scale = np.sqrt(np.nansum((values - mean) ** 2, axis=0) / counts)
    # Rounding gives a constant column a tiny spread, which would blow up any other value.
    scale[values.max(axis=0, where=present, initial=-np.inf) <= values.min(axis=0, where=present, initial=np.inf)] = 1
    return {"mean": mean.tolist(), "scale": scale.tolist(), "gaps": np.flatnonzero(~present.all(axis=0)).tolist()}


def _features(columns: list[RawColumn], fitted: Mapping[str, Any]) -> np.ndarray:
    values = _matrix(columns)
    absent = np.isnan(values)
    values -= fitted["mean"]
    values /= fitted["scale"]
    values[absent] = 0
    real = np.ones((len(values), int(fitted["ragged"])))
    return np.concatenate([real, values, absent[:, fitted["gaps"]]], axis=1, dtype=np.float32)


def _fit_words(column: RawColumn, min_count: int) -> list[str]:
    """Return the words in order of first appearance, so that their ids do not depend on how they are spelled."""
    assert column.words is not None
    counts = np.bincount(column.values, minlength=len(column.words))
    first = np.full(len(counts), len(column.values))
    np.minimum.at(first, column.values, np.arange(len(column.values)))
    totals: Counter[str] = Counter()
    spellings: dict[str, str] = {}
    for number in first.argsort()[: np.count_nonzero(counts)].tolist():
        key = canonical(column.words[number])
        totals[key] += int(counts[number])
        spellings.setdefault(key, column.words[number])
    return [word for key, word in spellings.items() if totals[key] >= min_count]


def _fit_input(column: RawColumn, min_count: int) -> list[str]:
    words = _fit_words(column, min_count)
    if not any(words):
        log.warning(
            "No value of %r occurs %d time(s) or more in the training rows, so the column tells a model nothing.",
            *(column.name, min_count),
        )
    return words


def _fit_labels(target: RawColumn) -> list[str]:
    # Whole numbers go by value, so that the classes 0 to 11 keep their numbers.
    labels = sorted(
        _fit_words(target, 1),
        key=lambda word: (0, int(canonical(word)), word) if WHOLE_NUMBER.fullmatch(word) else (1, 0, word.casefold()),
    )
    if len(labels) == 1 or len(labels) > max(len(target.values) / 2, 20):
        log.warning(
            "The target %r has %d distinct labels in %d training rows. Check that target and task are what you mean.",
            *(target.name, len(labels), len(target)),
        )
    return labels


def _ids(column: RawColumn, words: list[str], first: int, unseen: int, split: str) -> np.ndarray:
    """A word that training never saw takes the id of the only one that differs from it in letter case, if any."""
    assert column.words is not None
    known = {canonical(word): number for number, word in enumerate(words, first)}
    alike: dict[str, int] = {}
    for key, number in known.items():
        loose = loosely(key)
        alike[loose] = unseen if loose in alike else number
    numbers = [known[key] if key in known else alike.get(loosely(key), unseen) for key in map(canonical, column.words)]
    ids = np.array(numbers, dtype=np.int64)[column.values]
    if count := int((ids == unseen).sum()):
        usual_level = logging.INFO if column.offsets is None else logging.DEBUG  # Running text always has rare words.
        log.log(
            logging.WARNING if 2 * count > len(ids) else usual_level,
            "%d of %d %s values of %r, such as %r, are not among those of the training rows, such as %s.",
            *(count, len(ids), split, column.name, column.at(int((ids == unseen).argmax()))[:80], words[:3]),
        )
    return ids
