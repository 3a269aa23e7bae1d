"""Loaders that b7f9998 planned by rules that were since corrected. Run with that commit installed, this saves them."""

from itertools import islice

import datasets
import numpy as np
import torch
from released import released_cases as first
from released.released_b7f9998 import Pools

import batchloom as bl


def topics_first():
    ids = [[7] * (2 + 37 * row % 23) for row in range(88)]
    return datasets.Dataset.from_dict({"topics": [[0.0, 1.0, 0.0]] * 88, "ids": ids, "row": range(88)})


def loader(sampler, **options):
    return lambda rank: bl.TensorLoader(topics_first(), sampler, rank=rank, world_size=2, training=True, **options)


LOADERS = {
    "a key of one length": loader(bl.LengthBuckets(4), shuffle=True),
    "a key of one length that no order depends on": loader(bl.StandardBatches(4), shuffle=True),
    "a sampler with drop_last": loader(torch.utils.data.BatchSampler(range(88), 8, drop_last=True)),
    "a weighted strategy": loader(Pools(4), keys=np.arange(88), weights=np.arange(88) % 3 + 1),
}


def ranks(make):
    return [make(rank) for rank in range(2)]


def state_and_rest(make, steps=2):
    left = []
    for each in ranks(make):
        batches = iter(each)
        list(islice(batches, steps))
        state = each.state_dict()
        left += [row for batch in first.rows_of(batches) for row in batch]
    return {"state": state, "left": sorted(left)}


if __name__ == "__main__":
    first.write("b7f9998/corrected.json", {name: state_and_rest(make) for name, make in LOADERS.items()})
