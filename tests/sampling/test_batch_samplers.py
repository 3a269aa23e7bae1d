import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils import data as torch_data

from batchloom import BatchSampler, BucketSampler, PlanSampler, StandardBatches


class Stream(torch_data.IterableDataset):
    def __iter__(self):
        return iter(range(3))

    def __len__(self):
        return 3


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("drop_last", [False, True])
def test_batch_sampler_gives_the_batches_of_torchs(drop_last):
    for rows in range(8):
        want = list(torch_data.BatchSampler(range(rows), 3, drop_last))
        for source in ({"dataset": "x" * rows}, {"sampler": range(rows)}, {"sampler": torch.arange(rows)}):
            sampler = BatchSampler(**source, batch_size=3, drop_last=drop_last)
            assert (len(sampler), list(sampler)) == (len(want), want)


def test_a_subclass_needs_only_iter_and_len():
    class Backward(BatchSampler):
        def __init__(self):
            pass

        def __iter__(self):
            return iter([[2, 1], [0]])

        def __len__(self):
            return 2

    assert list(torch_data.DataLoader("abc", batch_sampler=Backward())) == [["c", "b"], ["a"]]
    assert list(PlanSampler(Backward(), 3)) == [[2, 1], [0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one"),
        ({"dataset": [1], "sampler": [0]}, "exactly one"),
        ({"dataset": Stream()}, "map-style"),
        ({"sampler": 3}, "sampler is 3"),
        ({"sampler": [0], "shuffle": True}, "Shuffle in the sampler"),
    ],
)
def test_batch_sampler_refuses_bad_input(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BatchSampler(**options)


SIZES = [2] * 7 + [3] + [5] * 9
GRAPHS = [SimpleNamespace(num_nodes=size, atoms=[6] * size) for size in SIZES]


@pytest.mark.parametrize(
    "groups",
    [
        {},
        {"start_pos_data": [0, 7, 8]},
        {"start_pos_data": torch.tensor([0, 7, 8])},
        {"key": "atoms"},
        {"key": lambda graph: f"{graph.num_nodes} nodes"},
        {"key": lambda graph: ("graph", torch.tensor(graph.num_nodes))},
    ],
)
def test_bucket_sampler_gives_each_row_once_among_its_own_size(groups):
    sampler = BucketSampler(GRAPHS, 3, generator=seeded(), **groups)
    first, second = list(sampler), list(pickle.loads(pickle.dumps(sampler)))
    assert first != second
    for batches in (first, second):
        assert len(batches) == len(sampler) == 7
        assert sorted(row for batch in batches for row in batch) == list(range(17))
        assert {len({SIZES[row] for row in batch}) for batch in batches} == {1}


def test_bucket_sampler_draws_from_its_generator_or_else_the_global_one():
    def order(global_seed, generator):
        torch.manual_seed(global_seed)
        return list(BucketSampler(GRAPHS, 3, None, generator))

    assert order(0, None) == order(0, None) != order(1, None)
    assert order(0, seeded(4)) == order(1, seeded(4)) != order(0, seeded(5))


def test_bucket_sampler_spreads_rare_keys_over_the_epoch():
    sampler = BucketSampler(range(11_000), 32, [0, 10_000, 10_500], seeded())
    early = [np.concatenate(list(sampler))[:1100] >= 10_000 for _ in range(100)]
    assert np.mean(early) == pytest.approx(1 / 11, abs=0.025)


def test_bucket_sampler_warns_of_groups_that_drop_last_leaves_out():
    with pytest.warns(UserWarning, match="1 of 17 rows can never be drawn"):
        sampler = BucketSampler(GRAPHS, 3, drop_last=True)
    assert list(map(len, sampler)) == [3] * 5


@pytest.mark.parametrize(
    ("options", "message"),
    [({"start_pos_data": starts}, "start_pos_data is") for starts in ([], [1], [0, 8, 7], [0, 7, 7], [0, 17], [0.0])]
    + [
        ({"start_pos_data": [0], "key": "atoms"}, "only one"),
        ({"key": "size"}, r"key='size'.*\['num_nodes', 'atoms'\]"),
        ({"generator": 0}, "torch.Generator"),
        ({"dataset": []}, "empty"),
        ({"dataset": Stream()}, "iterable-style"),
        ({"batch_size": 10, "drop_last": True}, "plan is empty"),
    ],
)
def test_bucket_sampler_refuses_bad_input(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BucketSampler(**{"dataset": GRAPHS, "batch_size": 3, **options})


class Scripted:
    """A user's batch sampler: `batches` is a function of the epoch."""

    def __init__(self, batches):
        self.batches, self.epoch = batches, None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(self.batches(self.epoch))


OWN = {
    "global torch": lambda: BatchSampler(range(17), shuffle=True, batch_size=4),
    "global numpy": lambda: Scripted(lambda epoch: np.array_split(np.random.permutation(17), 5)),
    "set_epoch": lambda: Scripted(lambda epoch: torch.arange(17).roll(epoch).split(4)),
    "its generator": lambda: BucketSampler(GRAPHS, 3, generator=seeded()),
    "an inner generator": lambda: torch_data.BatchSampler(
        torch_data.RandomSampler(GRAPHS, generator=seeded()), 4, False
    ),
    "a plan": lambda: PlanSampler(StandardBatches(4), 17, shuffle=True),
}


@pytest.mark.parametrize("make", OWN.values(), ids=OWN)
def test_ranks_share_out_a_users_sampler_whatever_their_random_state_and_history(make):
    ranks = []
    for rank in range(3):
        torch.manual_seed(rank), np.random.seed(rank)
        sampler = PlanSampler(make(), 17, rank=rank, world_size=3)
        for _ in range(rank):
            list(sampler)
        sampler.set_epoch(4)
        ranks.append(list(sampler))
        assert torch.rand(()) == torch.rand((), generator=seeded(rank))
        assert np.random.random() == np.random.RandomState(rank).random()
    assert sorted(row for batches in ranks for batch in batches for row in batch) == list(range(17))
    assert len(set(map(len, ranks))) == 1
    assert list(sampler.plan(4)) != list(sampler.plan(5))


def test_a_users_sampler_may_change_its_count():
    sampler = PlanSampler(Scripted(lambda epoch: [[0]] * (1 + epoch)), 1)
    assert [(len(sampler), len(list(sampler))) for _ in range(3)] == [(1, 1), (2, 2), (3, 3)]


@pytest.mark.parametrize(
    ("own", "options", "message"),
    [
        (iter([[0]]), {}, "one epoch only"),
        ([0, 1], {}, "Wrap it in BatchSampler"),
        ([[0], []], {}, "Batch 1.*empty"),
        ([[0, 4]], {}, "row 4, but the rows are 0 to 3"),
        ([[-1]], {}, "row -1"),
        ([[0.5]], {}, "row numbers"),
        ([], {}, "plan is empty"),
        ([[0]], {"weights": [1] * 4}, "weights cannot apply"),
        (BatchSampler(sampler=torch_data.DistributedSampler(range(4), 2, 0)), {}, "whole epoch"),
    ],
)
def test_a_bad_sampler_of_the_user_is_refused(own, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        PlanSampler(own, 4, **options)
