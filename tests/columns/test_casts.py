import pytest
import torch
from columns.plain import DTYPES

from batchloom._devices import copies_without_waiting
from batchloom.columns.arrays import always_holds, cast

ALL = [param.values[0] for param in DTYPES]


def extremes(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point or dtype.is_complex:
        return torch.tensor([torch.finfo(dtype).min, 0.5, torch.finfo(dtype).max], dtype=torch.float64).to(dtype)
    return torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max - 1, torch.iinfo(dtype).max], dtype=dtype)


@pytest.mark.parametrize("source", DTYPES)
def test_a_cast_that_needs_no_scan_keeps_the_extremes(source):
    for target in ALL:
        if always_holds(target, source):
            given, converted = extremes(source).tolist(), cast(extremes(source), target, "x").tolist()
            may_round = source.is_floating_point or source.is_complex
            assert converted == (pytest.approx(given, rel=0.01) if may_round else given)


def test_the_usual_widenings_need_no_scan():
    pairs = [(torch.int64, torch.int32), (torch.int64, torch.uint16), (torch.float32, torch.uint8)]
    assert all(always_holds(*pair) and not always_holds(*pair[::-1]) for pair in pairs)


def test_no_copy_to_the_host_or_to_mps_is_left_running():
    assert [copies_without_waiting(torch.device(name)) for name in ("cpu", "mps", "cuda")] == [False, False, True]
