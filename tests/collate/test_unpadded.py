"""Flat, jagged and packed batches."""

from itertools import accumulate

import numpy as np
import pytest
import torch
from columns.plain import HOLDERS, assert_same, ragged, sequences
from torch import tensor

from batchloom import DatasetLoader, Flat, FlatBatch, Group, Jagged, Pack, Packing, Pad, StandardBatches, TensorLoader

LENGTHS = np.random.default_rng(0).integers(0, 8, 150)


def both_loaders(rows, hold, strategy, collate):
    data = {"x": ragged(hold(torch.cat(rows)), list(map(len, rows))), "row": torch.arange(len(rows))}
    yield from TensorLoader(data, strategy, shuffle=True, collate=collate)
    yield from DatasetLoader([{"x": hold(x), "row": row} for row, x in enumerate(rows[:20])], strategy, collate=collate)


@pytest.mark.parametrize("features", [(), (2,)])
@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_flat_batches_are_those_of_a_loop(hold, features):
    rows = sequences(LENGTHS, *features, dtype=torch.float32)
    for batch in both_loaders(rows, hold, StandardBatches(2), Flat()):
        chosen = [rows[row] for row in batch["row"]]
        cu_seqlens = tensor([0, *accumulate(map(len, chosen))], dtype=torch.int32)
        assert_same(batch["x"], FlatBatch(torch.cat(chosen), cu_seqlens, max(map(len, chosen))))


def test_jagged_batches_are_nested_tensors_of_the_rows():
    rows = sequences(LENGTHS[:30], 2, dtype=torch.float32)
    for batch in both_loaders(rows, HOLDERS["tensor"], StandardBatches(7), Jagged()):
        assert batch["x"].layout == torch.jagged
        assert_same(list(batch["x"].unbind()), [rows[row] for row in batch["row"]])


def packed_by_a_loop(rows, length, val, blank_first):
    packs = [[]]
    for number, row in enumerate(rows, 1):
        if len(packs[-1]) + len(row) > length:
            packs.append([])
        packs[-1] += [(val if blank_first and not place else x, place, number) for place, x in enumerate(row.tolist())]
    return [pack + [(val, 0, 0)] * (length - len(pack)) for pack in packs]


@pytest.mark.parametrize("blank_first", [False, True])
@pytest.mark.parametrize("hold", ["tensor", "requires_grad", "big_endian_numpy"])
def test_packs_are_those_of_a_loop(hold, blank_first):
    rows = sequences(LENGTHS, dtype=torch.float32)
    for batch in both_loaders(rows, HOLDERS[hold], Packing(9, batch_size=3), Pack(val=-1, blank_first=blank_first)):
        want = tensor(packed_by_a_loop([rows[row] for row in batch["row"]], 9, -1, blank_first))
        assert len(want) <= 3
        assert torch.stack([batch["x"], batch["position_ids"], batch["segment_ids"]], 2).tolist() == want.tolist()


def test_pack_converts_to_a_dtype_that_holds_the_pad_value():
    rows, pack = sequences(LENGTHS, dtype=torch.uint16), Pack(val=-100, blank_first=True, dtype="int64")
    for batch in both_loaders(rows, HOLDERS["tensor"], Packing(9, batch_size=3), pack):
        assert_same(batch["x"], tensor(packed_by_a_loop([rows[row] for row in batch["row"]], 9, -100, True))[..., 0])
    with pytest.raises(ValueError, match=r"300.*uint8"):
        Pack(2, dtype="uint8")([{"x": [300]}])
    with pytest.raises(ValueError, match=r"300.*uint8"):
        TensorLoader({"x": ragged(tensor([300]), [1])}, Packing(2), collate=Pack(dtype="uint8"))


def test_packing_collates_with_pack_unless_told_otherwise():
    data = {"x": ragged(torch.arange(8), [3, 1, 2, 2])}
    assert [batch["x"].shape for batch in TensorLoader(data, Packing(4))] == [(1, 4)] * 2
    assert [batch["x"].values.shape for batch in TensorLoader(data, Packing(4), collate=Flat())] == [(4,)] * 2


@pytest.mark.parametrize(
    ("strategy", "collate", "message"),
    [
        (Packing(4), Pad(), "would pad each row"),
        (Packing(4), Group(y=Pad()), r"would pad each row of data\['x'\]"),
        (Packing(4), Pack(5), "packs of 4, but Pack has length=5"),
        (StandardBatches(2), Pack(), "no length"),
        (StandardBatches(2), Pack(2), r"Row 0 of data\['x'\] has 3 positions"),
    ],
)
def test_a_senseless_pairing_is_refused(strategy, collate, message):
    with pytest.raises(ValueError, match=message):
        TensorLoader({"x": ragged(torch.arange(4), [3, 1]), "y": torch.arange(2)}, strategy, collate=collate)
