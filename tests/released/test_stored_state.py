"""Mid-epoch states of format version 1. Every release must go on from them with the batches stored beside them."""

import json
from pathlib import Path

import numpy as np
import pytest
from training import STRATEGIES

import batchloom as bl

STORED = Path(__file__).with_name("states_v1.json")
CASES = {
    **{name: {"sampler": strategy} for name, strategy in STRATEGIES.items()},
    "weights": {"sampler": bl.LengthBuckets(4), "weights": np.arange(1, 30_001)},
}


def datamodule(case):
    lengths = np.arange(30_000) ** 2 % 7 + 1
    offsets = np.append(0, lengths.cumsum())
    columns = {"tokens": bl.Ragged(np.arange(offsets[-1]), offsets), "row": np.arange(30_000)}
    return bl.TensorDataModule(columns, seed=3, **CASES[case])


@pytest.mark.parametrize("case", CASES)
def test_a_stored_state_resumes_with_the_same_batch(case):
    stored, data = json.loads(STORED.read_text())[case], datamodule(case)
    data.load_state_dict(stored["state"])
    assert next(iter(data.train_dataloader()))["row"].tolist() == stored["next"]
