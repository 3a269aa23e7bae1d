"""Small data, and a set-up for every strategy and every collate."""

import numpy as np
import pytest
import torch
from columns.plain import numbers, ragged

import batchloom as bl

LENGTHS = np.random.default_rng(0).integers(2, 12, 40)


def tokens(device="cpu"):
    return {"input_ids": ragged(numbers(LENGTHS.sum(), dtype=torch.int64).to(device), LENGTHS)}


def classified(device="cpu"):
    return tokens(device) | {"kind": (torch.arange(40) % 5).to(device)}


def pairs(device="cpu"):
    return tuple(classified(device).values())


def frames(device="cpu"):
    return classified(device) | {"frames": ragged(numbers(LENGTHS.sum(), 3).to(device), LENGTHS)}


def chats(device="cpu"):
    ids = tokens(device)["input_ids"]
    marks = ragged((ids.values % 3 > 0).to(torch.uint8), LENGTHS)
    return {"input_ids": ids, "labels": ragged(ids.values.int(), LENGTHS), "assistant_masks": marks}


def graphs(device="cpu"):
    edges = numbers(120, 2, dtype=torch.int64) % torch.from_numpy(LENGTHS.repeat(3))[:, None]
    return classified(device) | {"edge_index": ragged(edges.to(device), [3] * 40)}


EIGHT, LEARN = bl.StandardBatches(8), {"learn": "assistant_masks"}
SET_UPS = {
    "standard": (classified, EIGHT, None),
    "key buckets, stacked": (classified, bl.KeyBuckets(8), bl.Stack()),
    "length buckets, masked": (frames, bl.LengthBuckets(8), bl.Pad(-1, side="left", mask="mask", lengths="lengths")),
    "token budget, cut": (frames, bl.TokenBudget(64), bl.Pad(max_length=6, keep="end", round_to=4)),
    "classes, grouped": (classified, bl.ClassBatches(4, 2, key="kind"), bl.Group(input_ids=bl.Pad(7))),
    "global batches, flat": (classified, bl.GlobalBatches(8), bl.Flat()),
    "jagged": (frames, bl.TokenBudget(64), bl.Jagged()),
    "packed": (classified, bl.Packing(32), bl.Pack()),
    "packed in pieces": (classified, bl.Packing(8, batch_size=4, overflow="split"), None),
    "folded": (classified, EIGHT, bl.Pack(fold=True)),
    "graphs": (graphs, EIGHT, bl.Graphs(nodes="input_ids")),
    "appended": (classified, EIGHT, bl.Append()),
    "listed": (classified, EIGHT, bl.AsList()),
    "tuples": (pairs, EIGHT, bl.collate_with_padding),
    "causal": (tokens, bl.LengthBuckets(8), bl.CausalLM()),
    "causal, one line": (tokens, EIGHT, bl.CausalLM(packed=True)),
    "causal, packed": (chats, bl.Packing(32), bl.CausalLM(**LEARN)),
    "causal, folded": (chats, EIGHT, bl.CausalLM(fold=True, max_length=9, **LEARN)),
}
every_set_up = pytest.mark.parametrize("name", SET_UPS)
