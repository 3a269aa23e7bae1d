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


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.uint32])
def test_large_batches_are_the_same_on_two_threads(dtype):
    x = torch.randint(1000, (700, 600)).to(dtype)

    def epoch():
        return list(bl.iter_batches(x, 300, True, generator=torch.Generator().manual_seed(0)))

    expected = epoch()
    torch.set_num_threads(2)
    try:
        batches = epoch()
    finally:
        torch.set_num_threads(1)
    assert [batch.tolist() for batch in batches] == [batch.tolist() for batch in expected]
    assert all(batch.untyped_storage().nbytes() == batch.nbytes for batch in batches)
