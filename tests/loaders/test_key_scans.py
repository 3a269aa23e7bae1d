"""Where a dataset's keys come from: Arrow's offsets, the workers, or this process. They are the same each way."""

import os
import random

import numpy as np
import pytest
import torch
from loaders.toy_datasets import NeedsSetUp, OpensOnFirstRead, set_up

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
    assert loader.keys().tolist() == LENGTHS and not dataset.reads
    assert sum(batch["ids"].sum() for batch in loader) == sum(LENGTHS)
    loader = bl.DatasetLoader(dataset, bl.KeyBuckets(50, key=lambda sample: os.getpid()), num_workers=2)
    assert len(set(loader.keys().tolist()) - {os.getpid()}) == 2


def test_a_lambda_that_no_spawned_worker_can_get_is_applied_to_what_a_worker_reads():
    dataset, strategy = NeedsSetUp(), bl.LengthBuckets(50, key=lambda sample: len(sample["ids"]))
    loader = bl.DatasetLoader(dataset, strategy, num_workers=1, multiprocessing_context="spawn", worker_init_fn=set_up)
    assert loader.keys().tolist() == [1 + row % 7 for row in range(200)]


@pytest.mark.filterwarnings("ignore:.*rows are cut")
@pytest.mark.parametrize(
    "options",
    [
        {"sampler": bl.LengthBuckets(8), "collate": bl.Pad(max_length=4)},
        {"sampler": bl.StandardBatches(8), "collate": bl.Group(labels=bl.Pad(-100))},
        {"sampler": bl.StandardBatches(8), "collate": bl.Flat()},
        {"sampler": bl.GlobalBatches(16)},
        {"sampler": bl.TokenBudget(16), "keys": {"train": np.arange(200) % 7 + 1}, "collate": bl.Pad(max_length=4)},
        {"sampler": bl.Packing(4, overflow="split")},
        {"sampler": bl.KeyBuckets(8, key="row")},
    ],
    ids=lambda options: f"{type(options['sampler']).__name__}, {type(options.get('collate')).__name__}",
)
def test_with_workers_every_row_is_read_in_one_after_its_set_up(options):
    data = bl.DatasetDataModule(NeedsSetUp(), num_workers=2, worker_init_fn=set_up, **options)
    loader = data.train_dataloader()
    assert {row for batch in loader for row in batch["row"].tolist()} == set(range(200))
    assert data.loss_weight(0, "tokens") > 0 and data.loss_weight(0, "labels") > 0
    assert len(loader.keys()) == 200 and data.state_dict()["train"]["epoch"] == 1


def test_workers_that_open_a_file_at_their_first_read_get_the_right_rows(tmp_path):
    np.arange(400).repeat(64).tofile(tmp_path / "rows")
    loader = bl.DatasetLoader(OpensOnFirstRead(tmp_path / "rows"), bl.LengthBuckets(8), shuffle=True, num_workers=2)
    assert [batch["ids"][:, 0].tolist() for batch in loader] == list(loader.sampler.plan(0))
    assert loader.dataset.file is None


def test_a_sample_that_cannot_leave_a_worker_is_an_error_and_no_hang():
    with pytest.raises(Exception, match="pickle"):
        list(bl.DatasetLoader(range(4), bl.StandardBatches(2), collate=lambda rows: lambda: rows, num_workers=1))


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
