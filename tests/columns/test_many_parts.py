import numpy as np
import pytest
import torch

import batchloom as bl


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("side", ["right", "left"])
def test_an_epoch_longer_than_one_part_of_the_gather_pads_every_row(dtype, side):
    lengths = torch.from_numpy(np.random.default_rng(0).integers(0, 6, 70_000))
    names = (torch.arange(len(lengths)) % 200 + 1).to(dtype)
    column = bl.Ragged(names.repeat_interleave(lengths), np.append(0, lengths.cumsum(0)))
    data, seen = (column, torch.arange(len(lengths))), 0
    for values, rows in bl.TensorLoader(data, bl.StandardBatches(999), shuffle=True, collate=bl.Pad(side=side)):
        expected = (torch.arange(lengths[rows].max()) < lengths[rows, None]) * names[rows, None]
        assert torch.equal(values, expected.flip(1) if side == "left" else expected)
        seen += len(rows)
    assert seen == len(lengths)
