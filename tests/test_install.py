"""The package as users get it. Its dependencies are those of the running environment, so nothing is downloaded."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)  # by way of the sdist
    (built,) = folder.glob("*.whl")
    return built


def git_url(folder):
    for name in ("src", "conf"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "hatch_build.py", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-mA"]):
        run("git", *step, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_both_experiments_run_from_an_install(tmp_path, package):
    site, elsewhere = tmp_path / "site", {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(tmp_path / "site")}}
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    run(*pip, package(tmp_path / "package"))
    where = "from importlib.machinery import PathFinder; print(PathFinder.find_spec('batchloom').origin)"
    assert Path(run(sys.executable, "-c", where, **elsewhere).strip()).is_relative_to(site)
    assert (site / "batchloom/sources/portal/CREDIT.md").exists()

    sweep = ["--multirun", "experiment=tabular,sequence", "trainer.max_epochs=1", "hydra.sweep.dir=runs"]
    run(sys.executable, site / "bin" / "batchloom-train", *sweep, **elsewhere)
    results = [json.loads(path.read_text()) for path in tmp_path.glob("runs/*/metrics.json")]
    assert [0 < result["test/accuracy"] <= 1 for result in results] == [True, True]
