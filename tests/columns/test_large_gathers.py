import gc
import tracemalloc
from itertools import islice

import numpy as np
import pytest
import torch
from columns.plain import numbers, ragged

import batchloom as bl
from batchloom import iter_batches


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


@pytest.mark.parametrize("longest", [1, 40, 3000])
def test_a_kept_batch_holds_on_to_little_memory(gather_form, longest):
    lengths = np.random.default_rng(0).integers(1, longest + 1, 300_000 // longest)
    data = ragged(numbers(int(lengths.sum()), 3), lengths), numbers(len(lengths), longest)
    tracemalloc.start()
    kept = next(islice(iter_batches(data, 8, shuffle=True), 5, None))
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert sum(tensor.nbytes for tensor in kept) < held < 2 * 512_000
