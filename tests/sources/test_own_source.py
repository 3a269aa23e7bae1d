import pytest
import torch

from batchloom import Ragged, ReferenceTask, Schema, Source


class Given(Source):
    def __init__(self, **splits):
        self.given = splits

    def splits(self):
        return self.given


COLUMNS = {"x": torch.ones(3, 2), "words": Ragged.from_sequences([[2], [], [5]]), "target": torch.tensor([0, 2, 1])}


def test_splits_alone_give_the_schema_that_one_would_write():
    inputs = [
        {"name": "x", "kind": "numbers", "width": 2},
        {"name": "words", "kind": "ids", "ragged": True, "vocabularies": [6]},
    ]
    schema = Given(train=COLUMNS).schema()
    assert schema == Schema("classification", inputs, labels=["0", "1", "2"])
    assert ReferenceTask(ReferenceTask(schema).hparams["schema"]).schema == schema


def test_the_default_hash_follows_the_values_and_their_split():
    others = [Given(test=COLUMNS), Given(train=COLUMNS | {"x": torch.zeros(3, 2)}), Given(train=COLUMNS)]
    assert [other.data_hash() == Given(train=COLUMNS).data_hash() for other in others] == [False, False, True]


@pytest.mark.parametrize(("task", "kind"), [("ranking", "ids"), ("tagging", "words")])
def test_a_schema_refuses_what_no_model_would_understand(task, kind):
    with pytest.raises(ValueError, match="must be one of"):
        Schema(task, [{"name": "x", "kind": kind}])


def test_a_missing_split_and_another_file_are_told_apart():
    source = Given(train=COLUMNS, test=COLUMNS)
    assert source.for_file(None, "test") is source
    with pytest.raises(ValueError, match="has no predict split"):
        source.for_file(None, "predict")
    with pytest.raises(ValueError, match="cannot read another file"):
        source.for_file("new.csv", "test")
