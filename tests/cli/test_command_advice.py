"""A command is refused, and then run as its message says."""

import shlex
import signal
from pathlib import Path

import pytest

from batchloom import ReferenceTask
from batchloom.cli import evaluate, predict
from batchloom.cli.train import main

ONE_STEP = ["trainer.max_steps=1", "+trainer.num_sanity_val_steps=0", "model.width=4"]
TEXT = "data.source.text=[note]"
BUDGET = f"{TEXT} data/sampler=token_budget data.sampler.max_tokens=3"


@pytest.mark.parametrize(
    ("mistake", "advice", "mended"),
    [
        ("data.sampler=standard", "write data/sampler=standard", "data/sampler=standard"),
        ("trainer.max_time=00:01:00:00", "write +trainer.max_time=00:01:00:00", "+trainer.max_time=00:01:00:00"),
        ("+trainer.default_root_dir=run", "Set it with hydra.run.dir", ""),
        (
            "data.source.delimiter=; data.source.path=my.csv",
            "inner quotes",
            "data.source.delimiter=';' data.source.path=my.csv",
        ),
        ("monitor_mode=min", "as in monitor=val/loss", "monitor_mode=min monitor=val/loss"),
        ("monitor=val/accuracy", "Add monitor_mode=max", "monitor=val/accuracy monitor_mode=max"),
        ("data.source.fold=1", "data.source.folds=5", "data.source.fold=1 data.source.folds=5"),
        ("data.source.ignore=[note]", "data.source.rest=true", "data.source.ignore=[note] data.source.rest=true"),
        ("data.source.target=price data.weights=balanced", "Leave weights out", "data.source.target=price"),
        (BUDGET, "data/collate=pad data.collate.max_length=", f"{BUDGET} data/collate=pad data.collate.max_length=3"),
        (
            f"{TEXT} data/collate=pad data.collate.val=3",
            "Use 0 or less",
            f"{TEXT} data/collate=pad data.collate.val=-1",
        ),
        (f"{TEXT} data/collate=as_list", "flat or jagged", f"{TEXT} data/collate=flat"),
        (
            f"{TEXT} data/sampler=packing data/collate=pack data.collate.segment_ids=null",
            "with its segment_ids",
            f"{TEXT} data/sampler=packing data/collate=pack",
        ),
    ],
)
def test_the_advice_for_settings_works(train, fruit, refusal, mistake, advice, mended):
    Path("my.csv").write_text(Path("fruit.csv").read_text().replace(",", ";"))
    line = [*fruit, "data.source.numeric=[size]", *ONE_STEP]
    assert advice in refusal(main, *line, *mistake.split())
    assert "test/loss" in train(*line, *mended.split())


@pytest.mark.parametrize(
    ("mistake", "advice", "mended"),
    [
        ("data/sampler=packing ~data/collate", "Add data/collate=graphs", "data/sampler=packing data/collate=graphs"),
        ("data/collate=pad data.collate.max_length=5", "Leave max_length out", "data/collate=pad"),
    ],
)
def test_the_advice_for_graphs_works(train, refusal, mistake, advice, mended):
    line = ["experiment=graph", "data.source.num_graphs=20", *ONE_STEP]
    assert advice in refusal(main, *line, *mistake.split())
    assert "test/loss" in train(*line, *mended.split())


def test_the_advice_for_an_earlier_run_works(train, table, refusal):
    line = [*table, *ONE_STEP, "data.source.target=price", "data.source.test_fraction=0", "data.source.val_fraction=0"]
    train(*line, "seed=3")
    assert "Give a file to evaluate on" in refusal(evaluate.main, "run")
    Path("scores").mkdir()
    assert "Give the name of a file" in refusal(evaluate.main, "run", "fruit.csv", "-o", "scores")
    evaluate.main(["run", "fruit.csv", "-o", "scores/all.json"])
    assert "Leave it out" in refusal(predict.main, "run", "--probabilities")
    assert "Resume from a last.ckpt" in refusal(main, "repeat=run", "ckpt_path=run/checkpoints/best.ckpt")
    assert "Change single settings" in refusal(main, "repeat=run", "trainer=default")
    resume = ["ckpt_path=last", "hydra.run.dir=run", "trainer.max_steps=2"]
    for other in ("seed=4", "model.lr=0.1"):
        assert "repeat=RUN_FOLDER in place of these" in refusal(main, *line, other, *resume)
    train("repeat=run", *resume)
    Path("run").rename("a,b")
    assert "\"repeat='a,b'\"" in refusal(main, "repeat=a,b")
    assert train("repeat='a,b'")


@pytest.mark.parametrize("sweep", [[], ["--multirun", "seed=0,1"]])
def test_a_stopped_command_resumes_as_it_says(table, refusal, monkeypatch, tmp_path, capsys, sweep):
    (folder := tmp_path / "año 1, b").mkdir()
    Path("fruit.csv").rename(folder / "fruit.csv")
    monkeypatch.chdir(folder)
    line = [*sweep, *table, *ONE_STEP, "trainer.max_steps=3"]
    with monkeypatch.context() as stopped:
        stopped.setattr(ReferenceTask, "on_train_batch_start", lambda *_: signal.raise_signal(signal.SIGTERM))
        advice = refusal(main, *line).partition(", add ")[2].removesuffix(" to the same command.\n")
    main([*line, *shlex.split(advice)])
    (run,) = Path("runs").iterdir()
    assert "Resuming from" in capsys.readouterr().out
    assert {file.parent for file in run.rglob("metrics.json")} == ({run / "0", run / "1"} if sweep else {run})
