import json
import re
import shlex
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


@pytest.mark.parametrize(("page", "runs"), [("configs.md", 3), ("experiments.md", 2)])
def test_a_pages_commands_run_and_print_what_it_shows(page, runs, capsys):
    for language, text in blocks(page):
        if language == "python":
            exec(text, {})
        elif language == "text":
            assert text in capsys.readouterr().out
        elif language == "sh" and "banking77/" not in text:
            for line in text.splitlines():
                run(line)
    assert len(list(Path("runs").glob("*/metrics.json"))) == runs


# A shorter run is the start of the page's run, so this asks more of it. EWT's baseline is 0.86.
@pytest.mark.parametrize(("name", "epochs", "least"), [("banking77", 6, 0.84), ("ewt", 1, 0.87)])
def test_commands_alone_learn_public_data(public_data, name, epochs, least):
    lines = [line for _, text in blocks("experiments.md") for line in text.splitlines()]
    (line,) = (line for line in lines if line.startswith("batchloom-train") and f"={name}/" in line)
    Path(name).symlink_to(public_data / name)
    run(f"{line} trainer.max_epochs={epochs} hydra.run.dir=run")
    assert json.loads(Path("run/metrics.json").read_text())["test/accuracy"] >= least
