"""Plans and packs: who shares a batch, without any gather."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from race import Race, Settings, each_once, lengths, require

import batchloom as bl


def plan(settings: Settings) -> Race:
    from transformers.trainer_pt_utils import get_length_grouped_indices

    sizes = lengths(settings.rows(1_000_000), 3.7)
    listed, sampler = sizes.tolist(), bl.PlanSampler(bl.LengthBuckets(64), sizes, shuffle=True)

    def peer() -> Iterable[list[int]]:
        order = get_length_grouped_indices(listed, 64)
        return (order[start : start + 64] for start in range(0, len(order), 64))

    def check(epoch: Iterable[list[int]]) -> str:
        batches = list(epoch)
        each_once(batches, len(sizes))
        require(max(map(len, batches)) <= 64, "batch sizes")
        return f"{1 - sizes.sum() / sum(len(batch) * sizes[batch].max() for batch in batches):.1%} padding"

    contenders = {
        "PlanSampler": lambda: sampler,
        "PlanSampler, built anew": lambda: bl.PlanSampler(bl.LengthBuckets(64), sizes, shuffle=True),
        "get_length_grouped_indices": peer,
    }
    return Race("get_length_grouped_indices", contenders, check)


def steps(settings: Settings) -> Race:
    from transformers.trainer_pt_utils import BatchRebalanceSampler

    step_rows, ranks, accumulate = 512, 8, 2
    sizes = lengths(-(-settings.rows(51_200) // step_rows) * step_rows, 3.7)
    listed = sizes.tolist()

    def ours(rank: int) -> Iterable[list[int]]:
        strategy = bl.GlobalBatches(step_rows, accumulate=accumulate)
        return bl.PlanSampler(strategy, sizes, shuffle=True, rank=rank, world_size=ranks)

    def peer(rank: int) -> Iterable[list[int]]:
        return BatchRebalanceSampler(listed, step_rows, ranks, accumulate, rank=rank)

    def check(first_rank: Iterable[list[int]]) -> str:
        """One rank is timed, but the work is that of all. They wait for the slowest batch, or the slowest step."""
        make = ours if isinstance(first_rank, bl.PlanSampler) else peer
        shares = [list(first_rank), *(list(make(rank)) for rank in range(1, ranks))]
        each_once((batch for share in shares for batch in share), len(sizes))
        rows = np.array([list(map(len, share)) for share in shares]).reshape(ranks, -1, accumulate)
        require((rows.sum((0, 2)) == step_rows).all(), "the rows of a step")
        costs = rows * np.array([[sizes[batch].max() for batch in share] for share in shares]).reshape(rows.shape)
        by_batch, by_step = (sizes.sum() / ranks / each.max(0).sum() for each in (costs, costs.sum(2)))
        return f"{by_batch:.1%} useful work, and {by_step:.1%} if ranks meet only once a step"

    return Race(
        "BatchRebalanceSampler", {"GlobalBatches": lambda: ours(0), "BatchRebalanceSampler": lambda: peer(0)}, check
    )


def packing(settings: Settings) -> Race:
    import datasets
    import pyarrow
    import trl

    datasets.disable_progress_bars()
    sizes = lengths(settings.rows(200_000), 3.7)
    # Each token is its row's number, from 1.
    offsets, values = np.append(0, sizes.cumsum()), np.arange(1, len(sizes) + 1).repeat(sizes)
    table = pyarrow.table({"input_ids": pyarrow.ListArray.from_arrays(offsets.astype(np.int32), values)})
    dataset, column = datasets.Dataset(table), bl.Ragged(values, offsets)

    def planned() -> Iterable[Any]:
        return bl.PlanSampler(bl.Packing(2048), sizes, shuffle=True)

    def gathered() -> Iterable[Any]:
        return bl.TensorLoader({"input_ids": column}, bl.Packing(2048, batch_size=16), shuffle=True)

    def peer() -> Iterable[Any]:
        # In one piece, which is how TRL gets its fewest packs.
        return [trl.pack_dataset(dataset, 2048, "bfd", map_kwargs={"batch_size": None})]

    def check(epoch: Iterable[Any]) -> str:
        packs = []
        for item in epoch:
            if isinstance(item, list):
                packs.append(np.repeat(item, sizes[item]) + 1)
            else:
                lines = item["input_ids"].numpy() if isinstance(item, dict) else item.with_format("numpy")["input_ids"]
                packs += [line[line > 0] for line in lines]
        require(max(map(len, packs)) <= 2048, "a pack is too long")
        require(np.array_equal(np.sort(np.concatenate(packs)), values), "tokens are missing or repeated")
        each_once((np.unique(pack) - 1 for pack in packs), len(sizes))
        return f"{len(packs):,} packs, of at least {-(-sizes.sum() // 2048):,}"

    contenders = {"Packing, the plan": planned, "Packing, tokens and ids too": gathered, "TRL pack_dataset": peer}
    return Race("TRL pack_dataset", contenders, check)
