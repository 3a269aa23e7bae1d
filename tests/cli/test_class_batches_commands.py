import json
from pathlib import Path

import pytest

from batchloom.cli import evaluate, inspect, predict

CHOICE = "data/sampler=class_batches"


@pytest.mark.parametrize("experiment", ["tabular", "sequence", "graph"])
def test_each_bundled_experiment_is_inspected_and_trains(train, capsys, experiment):
    inspect.main([f"experiment={experiment}", CHOICE])
    said = capsys.readouterr().out
    _, steps, _, _, padding, *_ = next(line for line in said.splitlines() if line.startswith("class_batches ")).split()
    limits = ["trainer.max_epochs=1", "+trainer.limit_train_batches=3", "model.width=8"]
    assert "test/accuracy" in train(f"experiment={experiment}", CHOICE, *limits)
    plan = json.loads(Path("run/run.json").read_text())["plan"]
    assert (int(steps), padding, plan["padding"]) == (plan["steps"], "-", None)


def test_a_run_takes_batch_size_and_weights_and_then_predicts(train, table):
    sizes = ["data.sampler.rows=4", "data.batch_size=12", "data.sampler.drop_last=true"]
    metrics = train(*table, CHOICE, *sizes, "data.weights=balanced", "data.replacement=false")
    plan = json.loads(Path("run/run.json").read_text())["plan"]
    assert plan["smallest_batch"] == plan["largest_batch"] == 12 and metrics["test/accuracy"] > 0.9
    evaluate.main(["run"])
    predict.main(["run", "fruit.csv"])
    assert len(Path("predictions.csv").read_text().splitlines()) == 302
