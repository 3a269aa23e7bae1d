"""Hugging Face datasets, and a tiny model with random weights."""

import pytest
import torch
from columns.plain import assert_same, sequences

from batchloom import DatasetLoader, Group, LengthBuckets, Pack, Packing, Pad, Ragged, TensorLoader, TokenBudget

ROWS = sequences([5, 9, 2, 7, 3, 12, 4, 2, 6])
PADDED = Group(input_ids=Pad(mask="attention_mask"), labels=Pad(-100))


@pytest.fixture(scope="module")
def dataset():
    lists = [row.tolist() for row in ROWS]
    return pytest.importorskip("datasets").Dataset.from_dict({"input_ids": lists, "labels": lists})


@pytest.fixture(scope="module")
def model():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 100, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, initializer_range=0.5, bos_token_id=0, eos_token_id=0, use_cache=False)
    return transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)


def columns():
    return dict.fromkeys(["input_ids", "labels"], Ragged.from_sequences(ROWS))


def total_loss(model, batches):
    return sum(model(**batch).loss.item() * (batch["labels"][:, 1:] != -100).sum().item() for batch in batches)


def row_by_row(model):
    return total_loss(model, [{"input_ids": row[None], "labels": row[None]} for row in ROWS])


@pytest.mark.parametrize("form", [None, "torch", "numpy"])
def test_a_dataset_in_any_format_gives_the_batches_of_columns(dataset, form):
    options = {"sampler": LengthBuckets(2), "shuffle": True, "collate": PADDED}
    assert_same(list(DatasetLoader(dataset.with_format(form), **options)), list(TensorLoader(columns(), **options)))


def test_a_column_of_the_dataset_serves_as_keys_and_as_weights(dataset):
    lengths = dataset.add_column("length", list(map(len, ROWS)))["length"]
    loader = DatasetLoader(dataset, LengthBuckets(2), keys=lengths, weights=lengths)
    assert loader.keys().tolist() == list(map(len, ROWS))


def test_a_streaming_dataset_is_refused(dataset):
    with pytest.raises(TypeError, match="iterable-style"):
        DatasetLoader(dataset.to_iterable_dataset(), LengthBuckets(2))


def test_a_padded_batch_feeds_a_model_and_padding_adds_no_loss(dataset, model):
    loader = DatasetLoader(dataset, TokenBudget(36), collate=PADDED, shuffle=True)
    assert total_loss(model, loader) == pytest.approx(row_by_row(model), rel=1e-5)


def test_a_causal_model_has_the_same_loss_on_packed_and_on_padded_batches(model):
    collate = Group(input_ids=Pack(), labels=Pack(val=-100, blank_first=True))
    packed = list(TensorLoader(columns(), Packing(16, batch_size=2), collate=collate, shuffle=True))
    causal = torch.ones(16, 16, dtype=torch.bool).tril()
    for batch in packed:
        segments = batch.pop("segment_ids")
        visible = (segments[:, :, None] == segments[:, None, :]) & causal
        batch["attention_mask"] = torch.where(visible, 0.0, -torch.inf)[:, None]
    padded = total_loss(model, TensorLoader(columns(), LengthBuckets(4), collate=PADDED))
    assert sum(len(batch["input_ids"]) for batch in packed) == 4
    assert total_loss(model, packed) == pytest.approx(padded, rel=1e-5)
