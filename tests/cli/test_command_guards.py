"""Places where a command could go wrong without a word."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch

from batchloom.cli import evaluate, predict
from batchloom.cli import train as train_command

ROLES = ["data.source.path=my.csv", "data.source.numeric=[size]", "data.source.target=kind", "trainer.max_epochs=1"]


def predictions(*arguments):
    predict.main(["run", "new.csv", *arguments])
    return [row["probability"] for row in csv.DictReader(Path("predictions.csv").read_text().splitlines())]


def test_going_on_in_the_same_folder_keeps_the_record_true(train, table, refusal, capsys):
    train(*table, "trainer.max_epochs=1", "seed=7")
    recorded, resume = Path("run/config.yaml").read_text(), ["ckpt_path=run/checkpoints/last.ckpt"]
    assert "seed was 7 and is 0" in refusal(train_command.main, *table, *resume, "hydra.run.dir=run")
    assert Path("run/config.yaml").read_text() == recorded
    train(*table, *resume, "trainer.max_epochs=2", folder="other")
    assert "seed was 7 and is 0" in capsys.readouterr().out
    train("repeat=run", *resume, "trainer.max_epochs=2")
    assert "identical" not in capsys.readouterr().out


def test_a_sweep_writes_under_the_run_folder(table):
    train_command.main(["--multirun", *table, "trainer.max_epochs=1", "seed=0,1", "hydra.run.dir=here"])
    assert len(list(Path().glob("here/*/metrics.json"))) == 2
    assert not Path("runs").exists()


def test_a_new_file_may_be_written_otherwise_than_the_training_file(train, refusal, capsys):
    rows = "".join(f"{row}00,5;{['grün', 'rot'][row % 2]};{'ab'[row % 2]}\n" for row in range(1, 60))
    Path("my.csv").write_text("size;shade;kind\n" + rows, encoding="cp1252")
    train(*ROLES, "data.source.categorical=[shade]", "data.source.encoding=cp1252")
    Path("new.csv").write_text("size;shade\n2900;grün\n2900;grün\n", encoding="cp1252")
    expected = predictions()
    assert "as cp1252, as in training" in capsys.readouterr().out

    Path("new.csv").write_text("size;shade\n2.900;grün\n2900;grün\n", encoding="utf-8")
    assert "--decimal-comma" in refusal(predict.main, "run", "new.csv", "--encoding", "utf-8")
    assert predictions("--encoding", "utf-8", "--decimal-comma", "true") == expected
    assert "new table file" in refusal(predict.main, "run", "--quoted", "false")


def test_a_word_among_class_numbers_and_a_blank_cell_of_one_column_are_named(train, capsys):
    Path("my.csv").write_text("size,kind\n" + "".join(f"{row},{row % 2}\n" for row in range(50)) + "3,?\n")
    train(*ROLES)
    assert "1 word(s) that count as classes" in capsys.readouterr().err
    Path("new.csv").write_text("size\n9\n\n1\n\n\n")
    assert len(predictions()) == 2
    assert "Skipped 1 blank line" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (["data.source.numerical=[size]"], "no setting 'data.source.numerical'"),
        (["data/sampler=length_buckets"], "command line: data/sampler=standard"),
        (["data.source.target=null"], "command line: data.source.target="),
        (["data.source.test_path=fruit.csv", "data.source.test_fraction=0.3"], "test_fraction has no effect"),
        (["data.source.text=[note]", "data/sampler=token_budget", "data.sampler.max_tokens=3"], "collate.max_length="),
    ],
)
def test_advice_is_worded_for_the_command_line(table, refusal, mistake, message):
    assert message in refusal(train_command.main, *table, *mistake)


def test_a_loss_over_no_known_label_is_not_reported(train, table, capsys):
    Path("other.csv").write_text("size,shade,kind\n1,dark,quince\n")
    metrics = train(*table, "data.source.val_path=other.csv", "data.source.test_path=other.csv", "trainer.max_epochs=2")
    assert metrics == {"val/accuracy": 0, "test/accuracy": 0} and "There is no test/loss" in capsys.readouterr().err
    assert torch.load("run/checkpoints/best.ckpt")["epoch"] == 1


def test_evaluation_notices_another_split_of_the_same_data(train, table, capsys, monkeypatch):
    train(*table, "trainer.max_epochs=1")
    evaluate.main(["run"])
    assert "Warning" not in capsys.readouterr().err
    monkeypatch.setattr(np.random, "default_rng", lambda seed: np.random.Generator(np.random.MT19937(seed)))
    evaluate.main(["run"])
    assert "its split differs" in capsys.readouterr().err


def test_a_full_disk_is_named_and_leaves_the_checkpoint(train, table, refusal):
    resource = pytest.importorskip("resource")
    train(*table, "trainer.max_epochs=1", "model.width=256")
    before, limits = Path("run/checkpoints/last.ckpt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        said = refusal(train_command.main, *table, "model.width=256", "ckpt_path=last", "hydra.run.dir=run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "no room to write" in said and Path("run/checkpoints/last.ckpt").read_bytes() == before


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_afresh(train, table, refusal):
    Path("run/checkpoints").mkdir(parents=True)
    Path("run/config.yaml").write_text("seed: 5")
    said = refusal(train_command.main, *table, "hydra.run.dir=run")
    assert "ckpt_path=last starts it afresh" in said and "last.ckpt" not in said
    train(*table, "trainer.max_epochs=1", "ckpt_path=last")
    Path("run/checkpoints/last.ckpt").unlink()
    assert "no run overwrites" in refusal(train_command.main, *table, "hydra.run.dir=run", "ckpt_path=last")


def test_a_new_file_may_have_the_header_that_the_training_file_lacked(train, capsys):
    Path("my.csv").write_text("".join(f"{'ab'[row % 2]},{row}\n" for row in range(50)))
    train(*ROLES, "data.source.header=[kind,size]")
    Path("new.csv").write_text("3\n40\n")
    expected = predictions()
    assert "as in training. If that is wrong, add --header" in capsys.readouterr().out
    Path("new.csv").write_text("id size\n  7   3\n  8  40\n")
    assert predictions("--header", "true", "--format", "spaces") == expected
