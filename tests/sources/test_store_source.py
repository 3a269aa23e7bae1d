import pickle
import shutil

import numpy as np
import pytest
import torch

from batchloom import Ragged, StandardBatches, StoreSource, TensorLoader, save_columns

X = torch.arange(6.0).reshape(3, 2)
WORDS = Ragged.from_sequences([[2, 3], [], [4]])
TARGET = torch.tensor([0, 2, 1])
COLUMNS = {"x": X, "words": WORDS, "target": TARGET}


def stored(options=None, /, **splits):
    for split, columns in splits.items():
        save_columns(f"store/{split}", columns)
    return StoreSource("store", **(options or {}))


def test_the_splits_that_exist_come_back_unchanged(plain):
    source = stored(train=COLUMNS, test=COLUMNS, predict={"x": X, "words": WORDS})
    inputs = {"x": X.tolist(), "words": [[2, 3], [], [4]]}
    labelled = {**inputs, "target": [0, 2, 1]}
    assert plain(source) == {"train": labelled, "test": labelled, "predict": inputs}
    (batch,) = TensorLoader(source.splits()["train"], StandardBatches(3))
    assert batch["words"].tolist() == [[2, 3], [0, 0], [4, 0]]


def test_values_are_mapped_and_never_copied():
    source = stored(train={"x": torch.zeros(50_000, 2), "target": torch.zeros(50_000, dtype=torch.int64)})
    whole = source.for_file(None, "test")
    columns = [source.splits()["train"]["x"], whole.splits()["test"]["x"]]
    assert len(pickle.dumps((source, whole, columns))) < 10_000
    np.load("store/train/0.npy", mmap_mode="r+")[7] = 5
    assert [column[7].tolist() for column in columns] == [[5, 5], [5, 5]]


def test_the_schema_covers_every_split():
    schema = stored(train=COLUMNS, val={**COLUMNS, "words": Ragged.from_sequences([[9], [], []])}).schema()
    found = [(i.name, i.kind, i.ragged, i.width, i.vocabularies) for i in schema.inputs]
    assert found == [("x", "numbers", False, 2, ()), ("words", "ids", True, 0, (10,))]
    assert (schema.task, schema.labels) == ("classification", ("0", "1", "2"))


@pytest.mark.parametrize(("target", "task"), [(TARGET.float(), "regression"), (WORDS, "tagging")])
def test_the_task_follows_the_type_of_the_renamed_target(target, task):
    source = stored({"target": "y"}, train={"words": WORDS, "y": target})
    assert (list(source.splits()["train"]), source.schema().task) == (["words", "target"], task)


def test_columns_for_your_own_model_need_no_schema():
    source = stored(train={"image": torch.zeros(3, 4, 4), "target": TARGET})
    source.load_state_dict(source.state_dict())
    assert source.classes().tolist() == [0, 2, 1]
    with pytest.raises(ValueError, match=r"'image' is float32 with feature axes \[4, 4\].*your own model"):
        source.schema()


def test_a_stored_schema_checks_a_new_store(plain):
    trained = stored(train=COLUMNS)
    schema = trained.schema()
    torch.save(trained.state_dict(), "state.pt")
    source = StoreSource("gone")
    source.load_state_dict(torch.load("state.pt", weights_only=True))
    assert source.schema() == schema
    assert list(plain(source.for_file("store/train", "predict"))["predict"]) == ["x", "words"]
    for name, change, cause in [
        ("wider", {"x": torch.zeros(3, 5)}, "width=5.* but training had .*width=2"),
        ("more_words", {"words": Ragged.from_sequences([[9], [], []])}, "but training had"),
        ("more_classes", {"target": TARGET + 5}, "has the class 7, but training had 3"),
    ]:
        save_columns(name, COLUMNS | change)
        with pytest.raises(ValueError, match=cause):
            source.for_file(name, "test").splits()


@pytest.mark.parametrize(
    ("options", "splits", "cause"),
    [
        ({"target": "y"}, {"train": COLUMNS}, r"no column 'y'.*\['x', 'words', 'target'\]"),
        ({"target": "x"}, {"train": COLUMNS}, "'target' beside the target 'x'"),
        ({"task": "regression"}, {"train": COLUMNS}, "does not fit task=regression"),
        ({}, {"train": (X, TARGET)}, "no column 'target'"),
        ({}, {"train": {"target": TARGET}}, "only a target"),
        ({}, {"train": {"x": X, "target": -TARGET}}, "holds -2"),
        ({}, {"train": COLUMNS, "val": {"x": X, "target": TARGET}}, "val split has no column 'words'"),
        ({}, {"train": COLUMNS, "val": {**COLUMNS, "x": X.double()}}, "alike in every split"),
        ({}, {"train": {"x": Ragged(X, [0, 1, 2, 3]), "target": TARGET}}, "first feature of ones"),
    ],
)
def test_stores_that_no_reference_model_can_read_are_refused(options, splits, cause):
    with pytest.raises(ValueError, match=cause):
        stored(options, **splits).schema()


def test_a_folder_without_train_is_refused():
    with pytest.raises(FileNotFoundError, match=r"no folder .*train.*save_columns"):
        stored(val=COLUMNS).splits()


def test_the_hash_follows_the_values_and_not_the_path():
    source = stored(train=COLUMNS)
    shutil.copytree("store", "moved")
    assert StoreSource("moved").data_hash() == source.data_hash()
    np.load("moved/train/0.npy", mmap_mode="r+")[0] = 9
    assert StoreSource("moved").data_hash() != source.data_hash()
