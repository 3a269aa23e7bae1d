"""Each error and warning of the samplers that names a fix: the mistake is made, and then each fix is followed."""

import re
import sys
import warnings
from functools import partial
from itertools import repeat

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler
from training import columns, fit

import batchloom as bl
from batchloom import GlobalBatches, KeyBuckets, LengthBuckets, Packing, Plan, StandardBatches, TokenBudget

LENGTHS = [3, 9, 2, 5, 4, 6]
SAMPLES = [{"a": [1] * length, "b": [2] * (10 - length)} for length in LENGTHS]
PAIRS = [(length, 10 - length) for length in LENGTHS]
TABLE = pa.Table.from_pylist(SAMPLES)
BATCHES = [[0, 1], [2, 3], [4, 5]]


def planned(strategy, keys=LENGTHS, **options):
    return list(bl.PlanSampler(strategy, keys, **options))


def loaded(strategy, samples=SAMPLES, **options):
    return list(bl.DatasetLoader(samples, strategy, **options))


def module(**options):
    return list(bl.DatasetDataModule(SAMPLES, SAMPLES, **options).val_dataloader())


def bucketed(dataset=SAMPLES, batch_size=2, *arguments, **options):
    return list(bl.BucketSampler(dataset, batch_size, *arguments, **options))


def batched(**options):
    return list(bl.BatchSampler(**options))


class Own(bl.Strategy):
    def __init__(self, batches, drop_last=False):
        self._batches, self.drop_last = batches, drop_last

    def plan(self, keys, rng):
        return self._batches(keys) if callable(self._batches) else self._batches


class Dropping(list):
    drop_last = True


class Unnumbered(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


def in_parts(count):
    return Own(lambda keys: np.array_split(np.arange(len(keys)), count(keys)))


def said_by(call):
    with warnings.catch_warnings(action="error"), pytest.raises((ValueError, TypeError, UserWarning)) as caught:
        call()
    return str(caught.value)


def quietly(call):
    with warnings.catch_warnings(action="error"):
        return call()


P, FOUR = partial, StandardBatches(4)
WEIGHED = {"keys": np.arange(40), "weights": np.ones(40)}
RARE = {"keys": [0] * 200 + list(range(1, 101)), "weights": np.ones(300)}

# What the message says: the mistake, and then a call for each fix that it names.
ADVICE = {
    "at most 9223372036854775807, but got .*Lower it": [P(StandardBatches, 2**63), P(StandardBatches, 2**63 - 1)],
    "must be a number.*Give one above 0": [P(TokenBudget, "9"), P(TokenBudget, 9)],
    "Choose another key, or use KeyBuckets": [
        P(loaded, LengthBuckets(2, key=str)),
        P(loaded, LengthBuckets(2, key="b")),
        P(loaded, KeyBuckets(2, key=str)),
    ],
    "takes one length a row, but got 2. Give one, or use TokenBudget": [
        P(planned, Packing(16), PAIRS),
        P(planned, Packing(16)),
        P(planned, TokenBudget(16), PAIRS),
    ],
    "Give whole numbers of at least 0": [P(planned, Packing(4), [1.5, 2]), P(planned, Packing(4), [1.0, 2])],
    "Give numbers of at least 0": [P(planned, TokenBudget(4), [-1.5, 2]), P(planned, TokenBudget(4), [1.5, 2])],
    "Raise max_tokens to at least 9, or truncate the rows with the collate's max_length": [
        P(loaded, TokenBudget(8)),
        P(loaded, TokenBudget(9)),
        P(loaded, TokenBudget(8), collate=bl.Pad(max_length=8)),
    ],
    'Raise pack_length to at least 9, or give Packing overflow="truncate".*or overflow="split"': [
        P(loaded, Packing(8), [{"a": sample["a"]} for sample in SAMPLES]),
        P(loaded, Packing(9), [{"a": sample["a"]} for sample in SAMPLES]),
        P(loaded, Packing(8, overflow="split"), [{"a": sample["a"]} for sample in SAMPLES]),
    ],
    'With overflow="split", none is lost, in a loader': [
        P(planned, Packing(4, overflow="truncate"), [6]),
        P(loaded, Packing(4, overflow="split"), [{"a": [1] * 6}]),
    ],
    "or use a loader or DataModule: a PlanSampler": [
        P(planned, Packing(4, overflow="split"), [6]),
        P(loaded, Packing(4, overflow="split"), [{"a": [1] * 6}]),
    ],
    'Give "refuse", "truncate" or "split"': [
        P(Packing, 4, overflow="cut"),
        *(P(Packing, 4, overflow=each) for each in ("refuse", "truncate", "split")),
    ],
    "Give one or more fields": [P(TokenBudget, 16, key=()), P(loaded, TokenBudget(16, key=("a", "b")))],
    "this strategy takes one length. Give one, or use TokenBudget": [
        P(Packing, 16, key=("a", "b")),
        P(Packing, 16, key="a"),
        P(loaded, TokenBudget(16, key=("a", "b"))),
    ],
    "Give one tuple of fields, with none inside it": [
        P(TokenBudget, 32, key=(("a", "b"), "a")),
        P(loaded, TokenBudget(32, key=("a", "b", "a"))),
    ],
    "Give a function of a sample, or a field's name or position": [
        P(KeyBuckets, 2, key=1.5),
        P(loaded, KeyBuckets(2, key=str)),
        P(loaded, KeyBuckets(2, key="a")),
        P(loaded, KeyBuckets(2, key=1), [(1, 2), (1, 3)]),
    ],
    "Give it to a TensorDataModule or TensorLoader": [
        P(loaded, FOUR, TABLE),
        P(bl.TensorLoader, TABLE, FOUR),
        P(bl.TensorDataModule, TABLE, batch_size=4),
    ],
    "Give one with __len__ and __getitem__, such as a list": [P(loaded, FOUR, {1, 2}), P(loaded, FOUR, [1, 2])],
    "Choose one split from it or, if it holds columns, use TensorLoader.*after as_columns": [
        P(loaded, FOUR, {"train": [1, 2]}),
        P(loaded, FOUR, [1, 2]),
        P(bl.TensorLoader, bl.as_columns({"train": [1, 2]}), FOUR),
    ],
    "Give one key per row, such as a list of lengths": [P(planned, FOUR, set(LENGTHS)), P(planned, FOUR)],
    "needs one key per row, but keys is the number 6": [P(planned, KeyBuckets(2), 6), P(planned, KeyBuckets(2))],
    "Give every row a finite key": [P(planned, FOUR, [1, np.nan]), P(planned, FOUR, [1, 1.5])],
    "Give numbers, strings or tuples": [
        P(planned, KeyBuckets(2), [{1}, {2}]),
        P(planned, KeyBuckets(2), [1, "a", (1, "a")]),
    ],
    "weights is .*Give one number per row.$": [
        P(planned, FOUR, weights=["a"] * 6),
        P(planned, FOUR, weights=LENGTHS),
    ],
    "has 2 numbers, but there are 6 rows": [P(planned, FOUR, weights=[1, 2]), P(planned, FOUR, weights=LENGTHS)],
    "Give finite numbers of at least 0": [P(planned, FOUR, 2, weights=[1, -1]), P(planned, FOUR, 2, weights=[1, 0.5])],
    "Give at least one row a positive weight": [P(planned, FOUR, 1, weights=[0]), P(planned, FOUR, 1, weights=[1])],
    "such as balanced_weights": [
        P(planned, FOUR, weights="balanced"),
        P(planned, FOUR, weights=bl.balanced_weights(list("aaabbc"))),
    ],
    "got no classes. Give one per row": [P(bl.balanced_weights, []), P(bl.balanced_weights, ["a"])],
    "about as many rows as the data, set replacement=False": [
        P(planned, KeyBuckets(8), **RARE),
        P(planned, KeyBuckets(8), **RARE, replacement=False),
    ],
    "Give more rows, or use fewer devices": [
        P(planned, FOUR, 2, world_size=3),
        P(planned, FOUR, 3, world_size=3),
        P(planned, FOUR, 2, world_size=2),
    ],
    "2 rank.*Lower batch_size or turn drop_last off": [
        P(planned, StandardBatches(4, drop_last=True), world_size=2),
        P(planned, StandardBatches(3, drop_last=True), world_size=2),
        P(planned, FOUR, world_size=2),
    ],
    "Lower step_rows or turn drop_last off": [
        P(planned, GlobalBatches(8, drop_last=True), shuffle=True),
        P(planned, GlobalBatches(6, drop_last=True), shuffle=True),
        P(planned, GlobalBatches(8), shuffle=True),
    ],
    "1 rank.*Yield a batch for each rank": [P(planned, Own([])), P(planned, Own(BATCHES))],
    "2 rank.*Yield a batch for each rank": [
        P(planned, Own(BATCHES[:1], drop_last=True), shuffle=True, world_size=2),
        P(planned, Own(BATCHES, drop_last=True), shuffle=True, world_size=2),
    ],
    "Plan a multiple of the ranks or, in training, give it drop_last=True": [
        P(planned, BATCHES, shuffle=True, world_size=2),
        P(planned, [[0, 1, 2], [3, 4, 5]], shuffle=True, world_size=2),
        P(planned, Dropping(BATCHES), shuffle=True, world_size=2),
        P(planned, Own(BATCHES, drop_last=True), shuffle=True, world_size=2),
    ],
    "Plan a multiple of the ranks.$": [
        P(planned, Dropping([[0, 1, 2, 3, 4, 5]]), shuffle=True, world_size=2),
        P(planned, Dropping([[0, 1, 2], [3, 4, 5]]), shuffle=True, world_size=2),
    ],
    "Plan as many batches for any keys.$": [
        P(planned, in_parts(lambda keys: 2 + keys.sum() % 8), **WEIGHED),
        P(planned, in_parts(lambda keys: 3), **WEIGHED),
    ],
    "Plan as many batches for any keys, and a multiple of the ranks": [
        P(planned, in_parts(lambda keys: 2 + keys.sum() % 8 * 2), **WEIGHED, world_size=2),
        P(planned, in_parts(lambda keys: 4), **WEIGHED, world_size=2),
    ],
    "Give integers from 0 to 6": [
        P(planned, Own(Plan(np.arange(6), np.array([3, 6])))),
        P(planned, Own(Plan(np.arange(6), np.array([0, 3, 6])))),
    ],
    "Yield at least one row in each": [P(planned, [*BATCHES, []]), P(planned, BATCHES)],
    "Yield row numbers": [P(planned, [[0.0, 1.0]]), P(planned, [[0, 1]])],
    r"Wrap it in BatchSampler\(sampler=": [
        P(planned, RandomSampler(LENGTHS)),
        P(planned, bl.BatchSampler(sampler=RandomSampler(LENGTHS))),
    ],
    "Make it end each epoch": [P(planned, Own(lambda keys: repeat([0]))), P(planned, Own(lambda keys: repeat([0], 9)))],
    "Give one sampler. A DataModule takes another.*as eval_sampler": [
        P(module, sampler={"train": FOUR, "val": KeyBuckets(2)}),
        P(module, sampler=FOUR, eval_sampler=KeyBuckets(2)),
    ],
    "Give a re-iterable one": [P(planned, iter(BATCHES)), P(planned, BATCHES)],
    r"Give a strategy such as StandardBatches\(32\), or a batch sampler": [
        P(planned, 32),
        P(planned, StandardBatches(32)),
        P(planned, BATCHES),
    ],
    "Give a batch sampler that yields the whole epoch": [
        P(planned, bl.BatchSampler(sampler=DistributedSampler(LENGTHS, 2, 0)), world_size=2),
        P(planned, bl.BatchSampler(sampler=DistributedSampler(LENGTHS, 1, 0)), world_size=2),
    ],
    "Use a strategy, or weigh in it": [
        P(planned, BATCHES, weights=LENGTHS),
        P(planned, FOUR, weights=LENGTHS),
        P(planned, bl.BatchSampler(sampler=torch.utils.data.WeightedRandomSampler(LENGTHS, 6))),
    ],
    "Leave batch_size out, and set the strategy's size": [
        P(module, sampler=Own(BATCHES), batch_size=2),
        P(module, sampler=Own(BATCHES)),
    ],
    "Leave batch_size out, and set step_rows": [
        P(module, sampler=GlobalBatches(4), batch_size=2),
        P(module, sampler=GlobalBatches(2)),
    ],
    "takes a dataset or a sampler. Give exactly one": [batched, P(batched, dataset=LENGTHS), P(batched, sampler=[0])],
    "Give a map-style dataset with a length": [P(batched, dataset=Unnumbered()), P(batched, dataset=SAMPLES)],
    "Give an iterable of row numbers": [P(batched, sampler=3), P(batched, sampler=range(3))],
    "Shuffle in the sampler": [P(batched, sampler=range(3), shuffle=True), P(batched, sampler=RandomSampler(LENGTHS))],
    "Give a torch.Generator": [P(bucketed, key="a", generator=1), P(bucketed, key="a", generator=torch.Generator())],
    "Give only one of them": [
        P(bucketed, start_pos_data=[0], key="a"),
        P(bucketed, start_pos_data=[0]),
        P(bucketed, key="a"),
    ],
    "The dataset is empty. Give at least one row": [P(bucketed, [], key="a"), P(bucketed, SAMPLES[:1], key="a")],
    "no group of the 6 rows fills a batch of 2. Lower batch_size or turn drop_last off": [
        P(bucketed, key="a", drop_last=True),
        P(bucketed, batch_size=1, key="a", drop_last=True),
        P(bucketed, key="a"),
    ],
    "Give a list of integers, starting with 0": [P(bucketed, start_pos_data=[0.0]), P(bucketed, start_pos_data=[0])],
    "Give the first row of each group": [P(bucketed, start_pos_data=[2, 6]), P(bucketed, start_pos_data=[0, 2])],
    "labels has 1 values, but there are 6 rows": [
        P(bl.compare_strategies, LENGTHS, labels=[0]),
        P(bl.compare_strategies, LENGTHS, labels=[0] * 6),
    ],
    r"Give strategies, such as LengthBuckets\(64\)": [
        P(bl.compare_strategies, LENGTHS, strategies={"own": BATCHES}),
        P(bl.compare_strategies, LENGTHS, strategies={"own": LengthBuckets(64)}),
    ],
}


@pytest.mark.parametrize("advice", ADVICE)
def test_each_fix_works(advice):
    mistake, *fixes = ADVICE[advice]
    assert re.search(advice, said_by(mistake))
    for fix in fixes:
        assert quietly(fix)


@pytest.mark.parametrize(
    ("keys", "options"),
    [([0.1 + 0.2, 0.2], {}), ([9, 2], {"round_to": 4}), ([7, 2], {"quadratic": 3}), (PAIRS, {"round_to": 4})],
)
def test_the_budget_that_is_named_holds_the_row(keys, options):
    least = re.search(r"at least ([\d.]+),", said_by(P(planned, TokenBudget(0.25, **options), keys)))[1]
    assert planned(TokenBudget(float(least), **options), keys)


@pytest.mark.parametrize(
    ("rows", "step_rows", "drop_last"),
    [(6, 2, False), (7, 6, False), (13, 3, False), (3, 2, False), (5, 20, False), (6, 2, True), (3, 3, True)],
)
def test_a_step_too_small_for_its_parts_names_sizes_that_work(rows, step_rows, drop_last):
    def plan(rows, step_rows, accumulate=3, ranks=2):
        strategy = GlobalBatches(step_rows, accumulate=accumulate, drop_last=drop_last)
        return planned(strategy, rows, shuffle=True, world_size=ranks)

    said = said_by(P(plan, rows, step_rows))
    more_rows, larger = re.search(r"rows \(at least (\d+)", said), re.search(r"raise step_rows to (\d+)", said)
    assert plan(int(more_rows[1]) if more_rows else rows, int(larger[1]) if larger else step_rows)
    assert "Lower the accumulation or the devices" in said and plan(rows, step_rows, 1, 1)


def test_truncation_fits_a_long_row_and_says_so():
    with pytest.warns(UserWarning, match="are cut to fit a pack"):
        [batch] = loaded(Packing(4, overflow="truncate"), [{"a": [1] * 6}])
    assert batch["a"].shape == (1, 4)


def test_accumulation_is_left_to_the_trainer():
    def run(**options):
        data = bl.TensorDataModule(columns(12), sampler=GlobalBatches(6, **options))
        return fit(data, max_epochs=1, accumulate_grad_batches=3).steps

    with pytest.raises(ValueError, match="Leave accumulate out"):
        run(accumulate=2)
    assert len(run()) == 6


def test_a_count_that_varies_is_reloaded():
    class Growing:
        def set_epoch(self, epoch):
            self.count = 2 + epoch

        def __iter__(self):
            return iter(np.array_split(np.arange(12), self.count))

    def run(**options):
        return fit(bl.TensorDataModule(columns(12), sampler=Growing()), max_epochs=2, **options).epochs()

    with pytest.raises(ValueError, match=r"Set Trainer\(reload_dataloaders_every_n_epochs=1\)"):
        run()
    assert list(map(len, run(reload_dataloaders_every_n_epochs=1))) == [2, 3]


def test_a_stream_goes_to_shards_or_a_dataloader(tmp_path):
    assert re.search(r"Shards\(paths\).*collate_fn=CausalLM\(fold=True\)", said_by(P(loaded, FOUR, Unnumbered())))
    pq.write_table(TABLE, tmp_path / "rows.parquet")
    assert len(list(bl.TensorLoader(bl.Shards(tmp_path), FOUR))) == 2

    class Tokens(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"input_ids": sample["a"]} for sample in SAMPLES)

    [batch] = DataLoader(Tokens(), batch_size=6, collate_fn=bl.CausalLM(fold=True))
    assert batch["input_ids"].sum() == sum(LENGTHS)


def test_a_loop_from_the_loaders_epoch_keeps_the_loaded_place():
    def resumed():
        loader = bl.DatasetLoader(LENGTHS, StandardBatches(2))
        loader.load_state_dict(state)
        return loader

    first = bl.DatasetLoader(LENGTHS, StandardBatches(2))
    first.set_epoch(1)
    state = next(first.state_dict() for _ in first)
    assert "for epoch in range(loader.epoch, epochs)" in said_by(P(resumed().set_epoch, 0))
    loader, steps = resumed(), []
    for epoch in range(loader.epoch, 3):
        quietly(P(loader.set_epoch, epoch))
        steps.append(len(list(iter(loader))))
    assert steps == [2, 3]


def test_a_state_is_clear_before_a_look_and_after_the_next_batch():
    loader = bl.DatasetLoader(LENGTHS, StandardBatches(2))
    running = iter(loader)
    next(running)
    assert quietly(loader.state_dict)["done"] == 1
    list(loader)
    assert "take the state before you look at the loader, or after the next batch" in said_by(loader.state_dict)
    next(running)
    assert quietly(loader.state_dict)["done"] == 2


def test_a_drawing_takes_each_ending_that_is_named(tmp_path, monkeypatch):
    draw = P(bl.draw_comparison, bl.compare_strategies(LENGTHS))
    with monkeypatch.context() as patch, pytest.raises(ModuleNotFoundError, match="Install it"):
        patch.setitem(sys.modules, "matplotlib.figure", None)
        draw(tmp_path / "a.png")
    endings = re.findall(r" (\.\w+)", said_by(P(draw, tmp_path / "a.txt")))
    for ending in endings:
        draw(tmp_path / f"a{ending}")
    assert [(tmp_path / f"a{ending}").read_bytes()[:4] for ending in endings] == [b"\x89PNG", b"<?xm", b"%PDF"]
