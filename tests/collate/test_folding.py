"""Folded batches against a plain loop."""

import pickle

import numpy as np
import pytest
import torch
from columns.plain import assert_own_tensors, assert_same, padded, sequences, token_lengths
from training import STRATEGIES

import batchloom as bl
from batchloom.columns import compiled
from batchloom.columns.layout import best_fit

pytestmark = pytest.mark.usefixtures("gather_form")


def lines_of(lengths, width):
    """The rows of each line."""
    lines = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        fitting = [line for line in lines if sum(lengths[each] for each in (*line, row)) <= width]
        if not fitting:
            lines.append([])
        max(fitting or lines[-1:], key=lambda line: sum(lengths[each] for each in line)).append(row)
    return lines


def folded(rows, val, round_to=1):
    lengths = list(map(len, rows))
    lines = lines_of(lengths, -(-max(lengths) // round_to) * round_to)
    return padded([torch.cat([rows[row] for row in line]) for line in lines], val, round_to)


def both_ways(rows, strategy, collate):
    """Each batch's rows, and the batch, which is the same from columns and from samples."""
    data = {"input_ids": bl.Ragged.from_sequences(rows)}
    loader = bl.TensorLoader(data, strategy, shuffle=True, collate=collate)
    plan, batches = list(loader.sampler.plan(0)), list(loader)
    assert_same(list(bl.DatasetLoader(list(bl.Rows(data)), strategy, shuffle=True, collate=collate)), batches)
    return zip(([rows[row] for row in chosen] for chosen in plan), batches, strict=True)


@pytest.mark.parametrize("seed", range(12))
def test_pack_folds_by_best_fit(seed):
    rng, features = np.random.default_rng(seed), [(), (3,), (200,)][seed % 3]
    dtype = [torch.int64, torch.float32, torch.bfloat16, torch.uint8][seed % 4]
    rows = sequences(rng.integers(0, rng.choice([2, 6, 40]), 50), *features, dtype=dtype)
    collate = bl.Pack(val=7, fold=True, blank_first=seed > 5)
    for own, batch in both_ways(rows, bl.StandardBatches(int(rng.integers(1, 20))), collate):
        values = [torch.cat([torch.full_like(row[:1], 7), row[1:]]) for row in own] if seed > 5 else own
        want = {
            "input_ids": folded(values, 7),
            "position_ids": folded([torch.arange(len(row)) for row in own], 0),
            "segment_ids": folded([torch.full([len(row)], at + 1) for at, row in enumerate(own)], 0),
        }
        assert_same(batch, want)


def test_causal_lm_folds_by_best_fit_after_cutting_and_rounding():
    rows, collate = sequences(token_lengths(200)), bl.CausalLM(3, max_length=90, round_to=8, fold=True)
    for own, batch in both_ways(rows, bl.StandardBatches(24), collate):
        own = [row[:90] for row in own]
        assert_same(batch["input_ids"], folded(own, 3, 8))
        assert_same(batch["labels"], folded([row.index_fill(0, torch.tensor(0), -100) for row in own], -100, 8))
        assert_same(batch["seq_idx"], folded([torch.full([len(row)], at) for at, row in enumerate(own)], -1, 8).int())


@pytest.mark.parametrize("strategy", [*STRATEGIES.values(), bl.Packing(30, batch_size=3)], ids=repr)
@pytest.mark.parametrize("kind", [bl.CausalLM, bl.Pack])
def test_folding_keeps_the_plan_and_never_takes_more_room(strategy, kind):
    data = {"input_ids": bl.Ragged.from_sequences(sequences(np.random.default_rng(0).integers(1, 7, 90)))}
    usual = bl.CausalLM() if kind is bl.CausalLM else None
    plain, loader = (bl.TensorLoader(data, strategy, shuffle=True, collate=each) for each in (usual, kind(fold=True)))
    plan, lengths = loader.sampler.plan(0), data["input_ids"].row_lengths()
    assert list(plan) == list(plain.sampler.plan(0))
    sizes = [batch["input_ids"].numel() for batch in loader]
    for size, rows, batch in zip(sizes, plan, plain, strict=True):
        assert size <= min(batch["input_ids"].numel(), len(rows) * lengths[rows].max())
    fold_sizes = pickle.loads(pickle.dumps(loader.collate.sizing.fold_sizes))
    assert fold_sizes(lengths[plan.order].astype(np.int8), plan.bounds).tolist() == sizes
    assert plain.collate.sizing.fold_sizes is None


def test_the_sizes_of_many_batches_are_those_of_each():
    lengths, bounds = token_lengths(140_000), np.arange(0, 140_001, 70)
    sizes = bl.Pack(fold=True).sizing.fold_sizes(lengths, bounds)
    for batch in (0, 1872, 1873, 1999):
        own = lengths[bounds[batch] : bounds[batch + 1]]
        assert sizes[batch] == len(lines_of(own, own.max())) * own.max()
    assert lengths.sum() / sizes.sum() > 0.95


def test_packs_that_are_smaller_than_the_folded_batch_stay():
    def shape(lengths):
        return list(bl.Pack(15, fold=True)([{"ids": row} for row in sequences(lengths)])["ids"].shape)

    assert (shape([6, 4, 5]), shape([6, 2, 4])) == ([1, 15], [2, 6])


def test_folded_tensors_are_the_callers_own():
    data = {"ids": bl.Ragged.from_sequences(sequences([3, 1, 2, 2, 5, 1])), "y": torch.arange(6)}
    assert_own_tensors(lambda: bl.TensorLoader(data, bl.StandardBatches(3), collate=bl.Pack(fold=True)))


def test_gradients_flow_through_a_folded_batch():
    values = torch.ones(6, 2, requires_grad=True)
    data = {"x": bl.Ragged(values, [0, 1, 4, 6])}
    [batch] = bl.TensorLoader(data, bl.StandardBatches(3), collate=bl.Pack(fold=True))
    (batch["x"] * batch["segment_ids"][..., None]).sum().backward()
    assert values.grad[:, 0].tolist() == [1, 2, 2, 2, 3, 3]


@pytest.mark.parametrize("gather_form", ["compiled"], indirect=True)
def test_the_kernel_fits_or_refuses_whatever_it_gets():
    rng, outcomes = np.random.default_rng(0), []
    for _ in range(300):
        lengths, bounds, widths = np.sort(rng.integers(0, 6, 9))[::-1].copy(), np.array([0, 4, 9]), np.array([5, 7])
        odd = [lengths, bounds, widths][rng.integers(3)]
        odd[rng.integers(len(odd))] = rng.choice([-1, -(2**63), 2**63 - 1, 0, 4, 5, 9, 10])
        try:
            compiled.kernel.fit(
                places := np.zeros(9, np.int64), counts := np.zeros(2, np.int64), lengths, bounds, widths
            )
        except ValueError:
            outcomes.append(False)
            continue
        outcomes.append(True)
        for first, stop, width, count in zip(bounds, bounds[1:], widths, counts, strict=False):
            taken = [at for row in range(first, stop) for at in range(places[row], places[row] + lengths[row])]
            assert len(set(taken)) == len(taken) and all(0 <= at < count * width for at in taken)
    assert 50 < sum(outcomes) < 250


def test_a_row_that_is_wider_than_the_lines_is_refused():
    with pytest.raises(ValueError, match="A row has 5 positions"):
        best_fit([1, 5], 4)
