import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "scripts" / "benchmarks"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_all_contenders_give_equivalent_batches(tmp_path, device):
    pytest.importorskip("delu")
    options = ["--device", device, "--scale", "0.002", "--rounds", "1", "--chart", tmp_path / "chart.png"]
    done = subprocess.run([sys.executable, BENCHMARKS, *options], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "x peer" in done.stdout
    assert (tmp_path / "chart.png").stat().st_size
