import gc
import os
from pathlib import Path

import pytest
import torch

from batchloom.columns import compiled

pytest_plugins = ["devices.plugin"]


def pytest_configure():
    # Tests run side by side, and some start processes of their own.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that torch, Lightning and transformers have imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _no_seed_from_another_test(monkeypatch):
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)


@pytest.fixture(scope="session")
def public_data():
    if not os.environ.get("BATCHLOOM_TEST_DATA"):
        pytest.skip("BATCHLOOM_TEST_DATA does not name the folder of public data")
    return Path(os.environ["BATCHLOOM_TEST_DATA"])


@pytest.fixture(params=["compiled", "portable"])
def gather_form(request, monkeypatch):
    """Run a test with each form of the gather. In CI, a missing kernel is a failure."""
    if request.param == "portable":
        monkeypatch.setattr(compiled, "kernel", None)
    elif compiled.kernel is None:
        (pytest.fail if os.environ.get("BATCHLOOM_TEST_KERNEL") else pytest.skip)("the kernel was not built")
    return request.param
