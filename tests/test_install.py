"""The package as users get it. Its dependencies are those of the running environment, so nothing is downloaded."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from batchloom.columns.compiled import gather_form

ROOT = Path(__file__).parents[1]
NO_COMPILER = {"CC": "no-such-compiler"}
# Where this checkout has its kernel, or should have, every other install must build one too.
COMPILES = gather_form() == "compiled" or bool(os.environ.get("BATCHLOOM_TEST_KERNEL"))


def run(*command, env=None, **options):
    env = {**os.environ, **(env or {})}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, env=env, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(site, *package, env=None):
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    run(*pip, "--no-cache-dir", "--target", site, *package, env=env)


def checkout(folder):
    for name in ("src", "conf"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "hatch_build.py", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def kernels(folder):
    return [path for path in (folder / "batchloom/columns").glob("kernel*") if path.suffix != ".c"]


def test_both_experiments_run_from_a_wheel(tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)  # by way of the sdist
    (wheel,), site = tmp_path.glob("*.whl"), tmp_path / "site"
    install(site, wheel)
    elsewhere = {"cwd": tmp_path, "env": {"PYTHONPATH": str(site), "BATCHLOOM_GATHER": ""}}
    where = "from importlib.machinery import PathFinder; print(PathFinder.find_spec('batchloom').origin)"
    assert Path(run(sys.executable, "-c", where, **elsewhere).strip()).is_relative_to(site)
    assert (site / "batchloom/sources/portal/CREDIT.md").exists()

    sweep = ["--multirun", "experiment=tabular,sequence", "trainer.max_epochs=1", "hydra.sweep.dir=runs"]
    run(sys.executable, site / "bin" / "batchloom-train", *sweep, **elsewhere)
    results = [json.loads(path.read_text()) for path in tmp_path.glob("runs/*/metrics.json")]
    assert [0 < result["test/accuracy"] <= 1 for result in results] == [True, True]
    forms = {json.loads(path.read_text())["gather"] for path in tmp_path.glob("runs/*/run.json")}
    assert forms == {"compiled" if COMPILES or kernels(site) else "portable"}


def test_a_git_url_installs_without_a_compiler(tmp_path):
    folder, site = checkout(tmp_path / "checkout"), tmp_path / "site"
    for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-mA"]):
        run("git", *step, cwd=folder)
    install(site, f"git+{folder.as_uri()}", env=NO_COMPILER)
    assert not kernels(site)
    assert (site / "batchloom/conf/train.yaml").exists() and (site / "batchloom/sources/portal/portal.csv.gz").exists()
    gather = "import batchloom as bl; print(bl.__file__, *bl.iter_batches(bl.as_columns([[1, 2], [3]]), 2))"
    file, batch = run(sys.executable, "-c", gather, cwd=site, env={"PYTHONPATH": ""}).split(" tensor")
    assert Path(file).is_relative_to(site) and "".join(batch.split()) == "([[1,2],[3,0]])"


@pytest.mark.skipif(not COMPILES, reason="needs a compiler")
def test_an_editable_install_keeps_no_kernel_that_it_could_not_build(tmp_path):
    folder = checkout(tmp_path / "checkout")
    install(tmp_path / "without", "--editable", folder, env=NO_COMPILER)
    assert not kernels(folder / "src")
    install(tmp_path / "with", "--editable", folder)
    assert len(kernels(folder / "src")) == 1
