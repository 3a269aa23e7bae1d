"""Ctrl-C, raised before each line of ours that a pass runs."""

import itertools
import pickle
import random
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import batchloom as bl

PACKAGE = str(Path(bl.__file__).parent)


def interrupted(loader, line):
    """Return the interrupt, whose traceback holds every frame as in a notebook, or None if the pass ended first."""
    lines = itertools.count()

    def trace(frame, event, argument):
        file = frame.f_code.co_filename
        if not file.startswith(PACKAGE) or Path(file).parent.name not in ("loaders", "sampling"):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        list(loader)
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.settrace(None)


def global_state():
    return (
        np.random.get_bit_generator(),
        pickle.dumps(np.random.get_state()),
        random.getstate(),
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("transform", [None, lambda batch: batch + np.random.normal()], ids=["plain", "transform"])
def test_ctrl_c_leaves_no_thread_and_gives_the_generators_back(transform):
    loader = bl.TensorLoader(torch.arange(4.0), bl.StandardBatches(2), prefetch=2, transform=transform)
    list(loader)
    np.random.seed(0), np.random.normal()  # which leaves a spare draw
    before = global_state()
    for line in itertools.count():
        error = interrupted(loader, line)
        assert not [thread for thread in threading.enumerate() if thread.name == "batchloom-prefetch"], line
        assert global_state() == before, line
        if error is None:
            break
    assert line > 100
