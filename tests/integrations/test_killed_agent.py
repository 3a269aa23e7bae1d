"""Two agents of torchrun, of which one dies with its rank and is replaced."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from integrations import under_agents
from torch.distributed import TCPStore

psutil = pytest.importorskip("psutil")


def kill(agent):
    """An agent's rank is in a session of its own."""
    if agent.poll() is None:
        for process in [parent := psutil.Process(agent.pid), *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    agent.wait()


def test_the_plain_loop_ends_in_the_same_weights(tmp_path):
    # The agents meet here, so that neither has to outlive the other.
    listener = socket.create_server(("127.0.0.1", 0))
    store = TCPStore("127.0.0.1", listener.getsockname()[1], is_master=True, master_listen_fd=listener.detach())
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=3"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{store.port}", "--rdzv-id=job", "--local-addr=127.0.0.1"),
        *("--rdzv-conf=is_host=0,keep_alive_interval=2,keep_alive_max_attempt=5", under_agents.__file__),
    ]
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": paths, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    agents, log, deadline = {}, tmp_path / "log", time.monotonic() + 240

    def start():
        with log.open("a") as output:
            agent = subprocess.Popen(command, env=environment, cwd=tmp_path, stdout=output, stderr=output)
        agents[agent.pid] = agent

    def wait_until(done):
        while not done(codes := [agent.poll() for agent in agents.values()]):
            assert None in codes and not any(codes) and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.1)

    try:
        start(), start()
        wait_until(lambda codes: (tmp_path / "agent").exists())
        kill(agents.pop(int((tmp_path / "agent").read_text())))
        start()
        wait_until(lambda codes: codes == [0, 0])
    finally:
        for agent in agents.values():
            kill(agent)

    for rank in range(2):
        (whole, weights), (rest, resumed) = (
            json.loads((tmp_path / f"{name}-{rank}.json").read_text()) for name in ("whole", "killed")
        )
        assert len(whole) // 2 < len(whole) - len(rest) <= under_agents.STOP
        assert (rest, resumed) == (whole[-len(rest) :], weights)
