import json
from pathlib import Path

import pytest

from batchloom.cli import evaluate

DDP = ["trainer=ddp", "trainer.accelerator=cpu", "trainer.max_epochs=2"]


def read(path):
    return json.loads(Path(path).read_text())


def test_a_sweep_under_ddp_has_one_folder_a_job_and_exact_metrics(shell, tagging):
    said = shell("batchloom-train", *tagging, *DDP, "data/sampler=token_budget,packing", "--multirun")
    (sweep,) = Path("runs").iterdir()
    jobs = sorted(folder for folder in sweep.iterdir() if folder.is_dir())
    assert [job.name for job in jobs] == ["0", "1"]
    assert said.count("test/accuracy") == 2 and "Warning" not in said
    for job in jobs:
        evaluate.main([str(job), "--output", "alone.json"])
        metrics = read(job / "metrics.json")
        assert read("alone.json") == pytest.approx({name: metrics[name] for name in ("test/loss", "test/accuracy")})


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_two_ranks_train_as_one_with_twice_the_batch(shell, train, table, strategy):
    shell("batchloom-train", *table, *DDP, f"trainer.strategy={strategy}", "data.batch_size=25")
    (folder,) = Path("runs").iterdir()
    alone = train(*table, "trainer.max_epochs=2", "data.batch_size=50")
    assert read(folder / "metrics.json") == pytest.approx(alone, rel=1e-4)
