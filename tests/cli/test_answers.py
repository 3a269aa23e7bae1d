"""What batchloom-predict makes of a model's outputs."""

import csv
import json
import sys
from pathlib import Path

import pytest
import torch

from batchloom import Schema, load_run
from batchloom.cli import predict
from batchloom.cli.answers import answer_columns
from batchloom.cli.console import plain_output

INPUTS = [{"name": "x", "kind": "numbers", "width": 1}]
PRICE = Schema("regression", INPUTS, target_mean=100, target_scale=10)
TWO, THREE = Schema("classification", INPUTS, ["no", "yes"]), Schema("classification", INPUTS, "abc")
TAGS = Schema("tagging", INPUTS, "abc")
T = torch.tensor


@pytest.mark.parametrize(
    ("schema", "output", "written", "said"),
    [
        (PRICE, T([1.0, -2]), [110, 80], "file's units"),
        (PRICE, T([[1.0], [-2]]).numpy(), [110, 80], "file's units"),
        (PRICE, T([[1.0, 2, 3], [-2, 0, 0]]), [[110, 120, 130], [80, 100, 100]], "such as a quantile"),
        (PRICE, {"prediction": T([1.0, -2])}, [1, -2], "standardised target: a value times 10 plus 100"),
        (PRICE, [1.0, -2], [1, -2], "standardised"),
        (Schema("regression", INPUTS), {"prediction": T([1.0, -2])}, [1, -2], ""),
        (TWO, T([0.3, -2]), ["yes", "no"], "logit of 'yes'"),
        (TWO, T([[0.3], [-2]]).bfloat16(), ["yes", "no"], "logit of 'yes'"),
        (TWO, T([[0.3], [0.9]]), ["no", "yes"], "If it is a logit, return its sigmoid"),
        (TWO, T([[0.3], [0.9]]).sigmoid(), ["yes", "yes"], "probability of 'yes'"),
        (TWO, T([[1.0, 3], [0, -1]]), ["yes", "no"], "one score a class"),
        (TWO, T([[True], [False]]), ["yes", "no"], ""),
        (TWO, {"prediction": T([True, False]).numpy(), "logit": T([1.0, -1])}, ["yes", "no"], ""),
        (TWO, {"prediction": T([1.0, -1])}, [1, -1], "cannot be read as labels"),
        (THREE, T([[2], [0]]), ["c", "a"], ""),
        (THREE, T([2.0, 0]), [2, 0], "one score for each of the 3 classes, or one class number a row"),
        (THREE, T([[2.0, 1], [0, 1]]), [[2, 1], [0, 1]], "cannot be read as labels"),
        (TAGS, T([[2, 1], [1, 0]]), [[2, 1], [1, 0]], "a list of class numbers for each row"),
        (TAGS, [[2, 1], [1]], [["c", "b"], ["b"]], ""),
    ],
)
def test_outputs_are_in_the_files_terms_or_said_not_to_be(capsys, schema, output, written, said):
    with plain_output():
        assert answer_columns(output, schema, every_class=False, finished=False)["prediction"] == written
    printed = "".join(capsys.readouterr())
    assert said in printed if said else not printed


def test_one_logit_gives_the_probabilities_of_both_classes():
    columns = answer_columns(T([2.0, -1]), TWO, every_class=True, finished=False)
    assert columns["probability_yes"] == pytest.approx([0.8808, 0.2689], abs=1e-4)
    assert columns["probability_no"] == pytest.approx([0.1192, 0.7311], abs=1e-4)
    assert columns["probability"] == pytest.approx([0.8808, 0.7311], abs=1e-4)


@pytest.mark.parametrize(
    ("wrong", "advice", "right"),
    [
        (T([0, 1]), r"shape \[rows, 3\]", torch.eye(3)[:2]),
        (
            {"prediction": T([0, 1])},
            'under "probabilities"',
            {"prediction": T([0, 1]), "probabilities": torch.eye(3)[:2]},
        ),
        ({"prediction": T([1, 3]), "probabilities": torch.eye(3)[:2]}, "counted from 0", torch.eye(3)[:2]),
        ({"a": {"b": T([0, 1])}, "probabilities": torch.eye(3)[:2]}, "flat dict", torch.eye(3)[:2]),
    ],
)
def test_the_advice_for_outputs_works(wrong, advice, right):
    with pytest.raises((ValueError, TypeError), match=advice):
        answer_columns(wrong, THREE, every_class=True, finished=False)
    assert answer_columns(right, THREE, every_class=True, finished=False)["prediction"] == ["a", "b"]


QUANTILES = """
import lightning as L
import torch


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(1, 3)

    def forward(self, batch):
        return self.linear(batch["numeric"])

    def training_step(self, batch, batch_idx):
        miss, levels = batch["target"][:, None] - self(batch), torch.tensor([0.1, 0.5, 0.9])
        return torch.maximum(levels * miss, (levels - 1) * miss).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)
"""


def test_quantiles_are_predicted_in_the_files_units(train, table, monkeypatch):
    Path("quantiles.py").write_text(QUANTILES)
    monkeypatch.setattr(sys, "path", list(sys.path))
    data = [word for word in table if not word.startswith("model.")]
    train(*data, "data.source.target=price", "model=own", "model._target_=quantiles.Net", "trainer.max_epochs=1")
    predict.main(["run", "--model", "quantiles.Net"])
    model, data = load_run("run", "quantiles.Net")
    schema, rows = data.source.schema(), csv.DictReader(Path("predictions.csv").read_text().splitlines())
    expected = (
        model(data.source.for_file(None, "predict").splits()["predict"]) * schema.target_scale + schema.target_mean
    )
    torch.testing.assert_close(T([json.loads(row["prediction"]) for row in rows]), expected)
    assert schema.target_mean > 100
