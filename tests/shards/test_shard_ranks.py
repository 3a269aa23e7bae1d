"""Real processes share a scan, and finish one epoch on 2, then 3, then 1 of them. The second job is killed."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from datamodules.test_ddp import free_port
from shards.on_shard_ranks import new_data
from shards.shard_files import rows_of
from training import fit, flat

import batchloom as bl

SCRIPT = Path(__file__).with_name("on_shard_ranks.py")


def job(tmp_path, folder, ranks, steps, killed_at):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    shared["PYTHONPATH"] = os.pathsep.join([str(SCRIPT.parents[1]), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, SCRIPT, folder, *map(str, (ranks, steps, killed_at))]
    processes = [
        subprocess.Popen(
            command, cwd=tmp_path, env=os.environ | shared | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
        )
        for rank in range(ranks)
    ]
    try:
        return [process.wait(timeout=240) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_each_row_comes_once_from_two_to_three_to_one_process(tmp_path, folder):
    assert job(tmp_path, folder, 2, steps=5, killed_at=-1) == [0, 0]
    assert -signal.SIGKILL in job(tmp_path, folder, 3, steps=99, killed_at=9)
    shares = [list(map(json.loads, file.read_text().splitlines())) for file in sorted(tmp_path.glob("rows-*"))]
    assert list(map(len, shares)) == [5, 5, 4, 4, 4]
    with pytest.warns(UserWarning, match="world_size was 3, is 1"):
        rest, following = fit(new_data(folder), None, tmp_path / "last.ckpt", max_epochs=2).epochs()
    assert sorted(flat(flat(shares)) + flat(rest)) == sorted(flat(following)) == list(range(600))


def test_two_jobs_fill_one_cache_at_once(tmp_path, folder):
    def batches(cache):
        shards = bl.Shards(folder, window_mb=0.002, cache=cache)
        return rows_of(bl.TensorLoader(shards, bl.TokenBudget(96)))

    def job():
        os.getpid = lambda: 1  # as in two containers
        together.wait(60)
        with warnings.catch_warnings(action="error"):
            assert batches(tmp_path) == want

    context, want = multiprocessing.get_context("fork"), batches(None)
    together, jobs = context.Barrier(2), [context.Process(target=job, daemon=True) for _ in range(2)]
    for each in jobs:
        each.start()
    for each in jobs:
        each.join(60)
    assert [each.exitcode for each in jobs] == [0, 0] and {file.suffix for file in tmp_path.iterdir()} == {".npy"}
    assert batches(tmp_path) == want
