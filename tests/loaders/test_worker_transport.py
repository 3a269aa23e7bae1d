import torch

import batchloom as bl


def every_kind(samples):
    grid = torch.arange(600).view(20, 30) + samples[0]
    small = {str(dtype): grid.to(dtype) for dtype in (torch.bool, torch.uint16, torch.bfloat16, torch.complex64)}
    odd = {"single": grid[0, 1], "empty": grid[:0], "turned": grid.T, "sparse": grid.to_sparse(), "plain": grid}
    return {**small, **odd, "large": grid.repeat(100, 1), "shared": grid.clone().share_memory_()}


def test_tensors_of_every_kind_come_whole_from_a_worker():
    loader = bl.DatasetLoader([0, 1], bl.StandardBatches(1), collate=every_kind, num_workers=1)
    batches = list(loader)
    for row, batch in enumerate(batches):
        torch.testing.assert_close(batch, every_kind([row]), rtol=0, atol=0)
        assert [name for name in ("plain", "large", "shared") if batch[name].is_shared()] == ["large", "shared"]
    batches[0]["plain"].zero_()
    assert batches[0]["turned"].any()
