import os
import shutil
import subprocess

import pytest


@pytest.mark.parametrize("version", ["3.10.9", "3.14.0"])
def test_the_run_script_refuses_another_python_before_it_makes_an_environment(tmp_path, request, version):
    shutil.copytree(request.config.rootpath / "scripts", tmp_path / "scripts")
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo Python {version} || mkdir "$3"\n')
    python.chmod(0o755)
    environment = os.environ | {"PYTHON": str(python)}
    done = subprocess.run([tmp_path / "scripts/run"], env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and version in done.stderr and "PYTHON=" in done.stderr
    assert not (tmp_path / ".venv").exists()
