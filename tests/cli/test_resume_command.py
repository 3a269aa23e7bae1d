import json
import signal
import time
from pathlib import Path

import pytest
import torch

from batchloom import ReferenceTask
from batchloom.cli.train import main

LAST = "checkpoints/last.ckpt"


def assert_same_run(one, other):
    for name in ("metrics.json", "history.csv"):
        assert Path(one, name).read_text() == Path(other, name).read_text()
    for name in (LAST, "checkpoints/best.ckpt"):
        weights = (torch.load(Path(folder, name), weights_only=True)["state_dict"] for folder in (one, other))
        torch.testing.assert_close(*weights, rtol=0, atol=0)


def in_mid_epoch(path):
    return path.exists() and torch.load(path, weights_only=True)["callbacks"]["Recorder"]["mid_epoch"]


def test_a_killed_run_resumes_to_the_unbroken_result(train, text, started):
    settings = [*text, "data.batch_size=2", "checkpoint_every=7", "trainer.max_epochs=3"]
    last = Path("killed", LAST)
    with started("batchloom-train", *settings, "hydra.run.dir=killed") as process:
        for _ in range(6000):
            # Stopped, the run cannot move on between the look at its checkpoint and the kill.
            process.send_signal(signal.SIGSTOP)
            if process.poll() is not None or (Path("killed/history.csv").exists() and in_mid_epoch(last)):
                break
            process.send_signal(signal.SIGCONT)
            time.sleep(0.05)
        process.kill()
        assert process.wait() == -signal.SIGKILL, process.stdout.read()
    assert not Path("killed/metrics.json").exists()

    train("repeat=killed", f"ckpt_path={last}", folder="killed")
    train(*settings, folder="unbroken")
    assert_same_run("killed", "unbroken")


@pytest.mark.parametrize(
    ("stop", "more"),
    [
        ("trainer.max_epochs=2", []),
        ("trainer.max_steps=21", []),
        ("trainer.max_steps=7", ["trainer.accumulate_grad_batches=3", "data=dataset"]),
        ("trainer.max_steps=9", ["data/sampler=packing", "data.sampler.pack_length=16", "data.weights=balanced"]),
    ],
)
def test_a_short_run_goes_on_in_a_new_folder(train, text, stop, more):
    settings = [*text, "data.batch_size=16", *more]
    train(*settings, stop, folder="short")
    train(*settings, f"ckpt_path=short/{LAST}", folder="resumed")
    train(*settings, folder="unbroken")
    assert_same_run("resumed", "unbroken")


def test_resuming_a_finished_run_changes_nothing(train, text):
    train(*text, folder="finished")
    train(*text, f"ckpt_path=finished/{LAST}", folder="resumed")
    assert Path("resumed/metrics.json").read_text() == Path("finished/metrics.json").read_text()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("model.lr=0.1", "model.lr was 0.005 and is 0.1"),
        ("data.source.split_seed=1", "split_seed was 0 and is 1"),
        ("data.sampler.num_buckets=2", "num_buckets was None and is 2"),
        ("model.loss_across=step", "loss_across was epoch and is step"),
        ("data.source.path=other.csv", "The data has changed"),
    ],
)
def test_a_refused_resume_leaves_the_run_as_it_was(train, text, refusal, change, cause):
    train(*text, "data.batch_size=16", "trainer.max_steps=5")
    Path("other.csv").write_text(Path("fruit.csv").read_text().replace("fine", "old"))
    before = {file: file.read_bytes() for file in Path("run").rglob("*.*")}
    resume = ["repeat=run", f"ckpt_path=run/{LAST}", "hydra.run.dir=run", "trainer.max_steps=-1"]
    assert cause in refusal(main, *resume, change)
    assert {file: file.read_bytes() for file in Path("run").rglob("*.*")} == before


def test_a_run_resumed_in_place_keeps_no_stale_result(train, text):
    short = train(*text, "trainer.max_epochs=1")
    assert train("repeat=run", f"ckpt_path=run/{LAST}", "trainer.max_epochs=4") != short
    assert json.loads(Path("run/run.json").read_text())["train_cpu_seconds"] > 0
    assert train("repeat=run", folder="again") == train(*text, folder="unbroken")
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize(
    ("sampler", "change"),
    [
        ("length_buckets", "data.batch_size=5"),
        ("standard", "data.sampler.batch_size=100"),
        ("token_budget data.sampler.max_tokens=200", "data.sampler.max_tokens=40"),
        ("packing data.sampler.pack_length=32", "data.sampler.pack_length=16"),
        ("global_batches", "trainer.accumulate_grad_batches=4"),
    ],
)
def test_a_run_goes_on_in_mid_epoch_with_other_sizes(train, text, capsys, monkeypatch, sampler, change):
    step, rows = ReferenceTask.training_step, []

    def counting(model, batch, batch_idx):
        rows.append(len(batch["target"]))
        return step(model, batch, batch_idx)

    monkeypatch.setattr(ReferenceTask, "training_step", counting)
    train(*text, *f"data/sampler={sampler}".split(), "trainer.max_steps=2", "trainer.max_epochs=2")
    assert in_mid_epoch(Path("run", LAST))
    train("repeat=run", "ckpt_path=last", "trainer.max_steps=-1", change)
    assert "planned anew" in capsys.readouterr().err and sum(rows) == 2 * 241
    assert len(Path("run/history.csv").read_text().splitlines()) == 3 and not in_mid_epoch(Path("run", LAST))
    (resumed_with,) = json.loads(Path("run/run.json").read_text())["resumed_with"]
    assert resumed_with.startswith(f"after step 2, {change.partition('=')[0]} was")


def test_global_batches_give_one_result_on_any_ranks(train, text, shell):
    settings = [*text, "data/sampler=global_batches", "model.dropout=0", "trainer.max_epochs=2"]
    train(*settings, "trainer.accumulate_grad_batches=3", "trainer.max_steps=2", folder="moved")
    two = [
        "trainer.devices=2",
        "trainer.strategy=ddp_fork",
        "trainer.accumulate_grad_batches=2",
        "trainer.max_steps=-1",
    ]
    assert "planned anew" in shell("batchloom-train", "repeat=moved", "hydra.run.dir=moved", "ckpt_path=last", *two)
    moved = json.loads(Path("moved/metrics.json").read_text())
    assert moved == pytest.approx(train(*settings), rel=1e-4)
