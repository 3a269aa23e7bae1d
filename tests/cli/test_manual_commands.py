import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from batchloom.cli import evaluate, inspect, predict, train

DOCS = Path(__file__).parents[2] / "docs"
COMMANDS = {"train": train, "eval": evaluate, "predict": predict, "inspect": inspect}


def blocks(page):
    """Return the language and text of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", (DOCS / page).read_text().replace("\\\n", ""), re.DOTALL | re.MULTILINE)


def run(line):
    name, *arguments = shlex.split(line)
    COMMANDS[name.removeprefix("batchloom-")].main(arguments)


@pytest.mark.parametrize(("page", "runs"), [("configs.md", 2), ("experiments.md", 3), ("own-data.md", 3)])
def test_a_pages_commands_run_and_print_what_it_shows(page, runs, capsys, monkeypatch, request):
    monkeypatch.setattr(sys, "path", list(sys.path))
    request.addfinalizer(lambda: sys.modules.pop("mine", None))
    names = {}
    for language, text in blocks(page):
        if text.startswith("# mine.py"):
            Path("mine.py").write_text(text)
        elif language == "python":
            exec(text, names)
        elif language == "text":
            assert text in capsys.readouterr().out
        elif language == "sh" and text.startswith("batchloom-"):
            for line in text.splitlines():
                run(line)
    assert len(list(Path("runs").glob("*/metrics.json"))) == runs


# A shorter run is the start of the page's run, so this asks more of it. EWT's baseline is 0.86.
@pytest.mark.parametrize(("name", "epochs", "least"), [("banking77", 6, 0.84), ("ewt", 1, 0.87)])
def test_commands_alone_learn_public_data(public_data, name, epochs, least):
    lines = [line for _, text in blocks("experiments.md") for line in text.splitlines()]
    (sweep,) = (line for line in lines if f"={name}/" in line)
    data = shlex.join(word for word in shlex.split(sweep) if word.startswith("data.source."))
    Path(name).symlink_to(public_data / name)
    run(f"batchloom-train {data} data/sampler=token_budget trainer.max_epochs={epochs} hydra.run.dir=run")
    assert json.loads(Path("run/metrics.json").read_text())["test/accuracy"] >= least
