import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from datamodules.on_ranks import MOVING, moving_data
from training import Augmented, Model, SaveEverywhere, fit, fit_global_batches, flat, samples

import batchloom as bl

SCRIPT = Path(__file__).with_name("on_ranks.py")
ALL = ["each_row_once", "with_workers", "weights", "differing_ranks", "predictions", "loss_weights", "resume"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(folder, *commands):
    """Run the commands side by side, and return all that they print. A hang fails."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(SCRIPT.parents[1]), os.environ.get("PYTHONPATH", "")]),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    log = folder / "log"
    with log.open("a") as output:
        jobs = [
            subprocess.Popen(
                [sys.executable, *map(str, command)],
                env=environment,
                cwd=folder,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            for command in commands
        ]
    try:
        assert [job.wait(timeout=240) for job in jobs] == [0] * len(jobs), log.read_text()[-6000:]
    finally:
        for job in jobs:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    return log.read_text()


@pytest.mark.parametrize("ranks", [2, 3])
def test_ddp(tmp_path, ranks):
    assert "all checks ran" in run(tmp_path, [SCRIPT, "ddp", ranks, 1, tmp_path, *ALL])

    def alone(name):
        data = bl.DatasetDataModule(Augmented(), samples(5), sampler=bl.LengthBuckets(4))
        return fit(data, Model(scheduler="step"), min(tmp_path.glob(f"?-{name}.ckpt")), max_epochs=2)

    with pytest.warns(UserWarning, match=f"world_size was {ranks}, is 1"):
        _, following = alone("step").epochs()
    (epoch,) = alone("epoch").epochs()
    assert epoch == following
    assert sorted(row for batch in epoch for row in batch) == list(range(19))


@pytest.mark.parametrize(
    ("ranks", "checks"), [(2, ["tensors_only", "predictions_from_a_writer"]), (3, ["tensors_only"])]
)
def test_ddp_spawn(tmp_path, ranks, checks):
    output = run(tmp_path, [SCRIPT, "ddp_spawn", ranks, 1, tmp_path, *checks])
    assert output.count("checked") == ranks * len(checks)


@pytest.mark.filterwarnings("ignore:.*planned anew")
def test_a_run_moves_from_two_ranks_to_three_to_one(tmp_path):
    weights = fit_global_batches(4, callbacks=[SaveEverywhere(tmp_path / "four parts")]).weights()
    (tmp_path / "weights.json").write_text(json.dumps(weights))
    run(tmp_path, [SCRIPT, "ddp", 2, 1, tmp_path, "one_leg", "global_batches", "bare_loader"])
    run(tmp_path, [SCRIPT, "ddp", 3, 1, tmp_path, "one_leg"])

    for name in MOVING:
        shares = flat(json.loads((tmp_path / f"{name}-{ranks}.json").read_text()) for ranks in (2, 3))
        assert list(map(len, shares)) == [2] * 5
        rest, following = fit(moving_data(name), ckpt_path=tmp_path / f"{name}.ckpt", max_epochs=2).epochs()
        assert sorted(flat(flat(shares) + rest)) == list(range(90)), name
        assert following == fit(moving_data(name), max_epochs=2).epochs()[1]
    for parts in (1, 4):
        resumed = fit_global_batches(parts, tmp_path / "two ranks" / "1-step.ckpt")
        assert resumed.weights() == pytest.approx(weights, abs=1e-12)


def test_two_torchrun_nodes(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [[*torchrun, f"--node-rank={node}", SCRIPT, "ddp", 1, 2, tmp_path, *ALL[:5]] for node in range(2)]
    assert run(tmp_path, *nodes).count("all checks ran") == 2
