"""Where a dataset's keys come from: Arrow's offsets, the workers, or this process. They are the same each way."""

import os
import random

import numpy as np
import pytest
import torch

import batchloom as bl

LENGTHS = [1 + row * 7 % 11 for row in range(150)]


class Logged:
    """Counts the rows that this process reads."""

    def __init__(self, extra=lambda: 0):
        self.extra, self.reads = extra, 0

    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, row):
        self.reads += 1
        return {"ids": [1] * (LENGTHS[row] + self.extra())}


def test_the_workers_read_the_keys_and_then_the_batches():
    dataset = Logged()
    loader = bl.DatasetLoader(dataset, bl.LengthBuckets(50), num_workers=2, persistent_workers=True)
    assert loader.keys().tolist() == LENGTHS and dataset.reads < len(LENGTHS)
    assert sum(batch["ids"].sum() for batch in loader) == sum(LENGTHS)
    loader = bl.DatasetLoader(dataset, bl.KeyBuckets(50, key=lambda sample: os.getpid()), num_workers=2)
    assert len(set(loader.keys().tolist()) - {os.getpid()}) == 2


def test_a_lambda_that_no_spawned_worker_can_get_is_applied_here():
    strategy = bl.LengthBuckets(50, key=lambda sample: len(sample["ids"]))
    loader = bl.DatasetLoader(Logged(), strategy, num_workers=1, multiprocessing_context="spawn")
    assert loader.keys().tolist() == LENGTHS


DRAWS = {
    "torch": lambda: lambda: int(torch.rand(()) < 0.02),
    "numpy": lambda: lambda: int(np.random.random() < 0.02),
    "python": lambda: lambda: int(random.random() < 0.02),
    "own": lambda: lambda rng=np.random.default_rng(0): int(rng.integers(3)),  # noqa: B008
}


@pytest.mark.parametrize("draw", DRAWS)
def test_random_lengths_give_the_same_keys_with_any_number_of_workers(draw):
    alone, helped = (
        bl.DatasetLoader(Logged(DRAWS[draw]()), bl.LengthBuckets(50), num_workers=workers).keys().tolist()
        for workers in (0, 2)
    )
    assert alone == helped != LENGTHS


def test_an_error_in_a_worker_names_its_row():
    strategy = bl.LengthBuckets(50, key=lambda sample: 1 // (len(sample["ids"]) - LENGTHS[3]))
    with pytest.raises(ZeroDivisionError, match="key of row 3"):
        bl.DatasetLoader(Logged(), strategy, num_workers=1)


@pytest.mark.parametrize("form", [None, "torch"])
@pytest.mark.parametrize(
    "strategy",
    [
        bl.LengthBuckets(4),
        bl.LengthBuckets(4, key="target"),
        bl.TokenBudget(64, key=("source", "target")),
        bl.KeyBuckets(4, key="language"),
        bl.KeyBuckets(4, key="label"),
    ],
    ids=repr,
)
def test_keys_of_a_hugging_face_dataset_come_from_arrow(strategy, form, monkeypatch):
    datasets = pytest.importorskip("datasets")
    columns = {"label": LENGTHS, "language": ["de", "fr", "en"] * 50, "source": [[1] * length for length in LENGTHS]}
    dataset = datasets.Dataset.from_dict({**columns, "target": columns["source"][::-1]})
    dataset = dataset.shuffle(seed=0).select(range(140)).with_format(form)
    expected = bl.DatasetLoader(list(dataset), strategy).keys().tolist()
    monkeypatch.delattr(datasets.Dataset, "__getitems__")
    reads, read = [], datasets.Dataset.__getitem__
    monkeypatch.setattr(datasets.Dataset, "__getitem__", lambda self, row: reads.append(row) or read(self, row))
    assert bl.DatasetLoader(dataset, strategy).keys().tolist() == expected
    assert len(set(reads)) < 70


def test_keys_are_those_after_a_datasets_transform():
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"ids": [[1], [2, 3]]})
    doubled = dataset.with_transform(lambda rows: {"ids": [row * 2 for row in rows["ids"]]})
    assert bl.DatasetLoader(doubled, bl.LengthBuckets(2)).keys().tolist() == [2, 4]
