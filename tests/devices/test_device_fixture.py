"""The process in which the emulated device lives."""

import pytest
import torch
from devices import plugin


def test_the_device_is_not_the_host(device):
    assert not torch.ones(1, device=device).is_cpu


def test_no_other_test_sees_the_emulated_device():
    assert not hasattr(torch, "emu") and not hasattr(torch.ops.emu, "counts")


@pytest.mark.parametrize(("compiler", "said"), [("no-compiler", "needs a C++ compiler"), ("false", "did not build")])
@pytest.mark.parametrize(("required", "outcome"), [("", "skipped"), ("1", "failed")])
def test_without_a_build_tests_skip_unless_required(request, tmp_path, monkeypatch, compiler, said, required, outcome):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("BATCHLOOM_TEST_DEVICE", required)
    got, text = plugin.Runner(request.session, tmp_path).run("any test")
    assert got == outcome and said in text
