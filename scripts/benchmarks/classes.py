"""Batches by class, beside a plain shuffle and sentence-transformers' samplers."""

from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

import numpy as np
from race import Race, Settings, each_once, require, run

import batchloom as bl


def classes(settings: Settings) -> Race:
    import datasets
    from sentence_transformers.base.sampler import GroupByLabelBatchSampler, NoDuplicatesBatchSampler

    datasets.disable_progress_bars()
    rows = settings.rows(1_000_000)
    labels = np.random.default_rng(0).integers(max(rows // 100, 100), size=rows)
    dataset = datasets.Dataset.from_dict({"label": labels})
    single, grouped, plain = (
        bl.PlanSampler(strategy, keys, shuffle=True)
        for strategy, keys in [
            (bl.ClassBatches(64), labels),
            (bl.ClassBatches(16, 4), labels),
            (bl.StandardBatches(64), rows),
        ]
    )

    def plans_of(sampler: bl.PlanSampler) -> Callable[[], Iterable[Any]]:
        epochs = count()
        return lambda: [sampler.plan(next(epochs))]

    def check_plan(epoch: Iterable[Any]) -> None:
        each_once((plan.order for plan in epoch), rows)

    def check_single(epoch: Iterable[list[int]]) -> str:
        batches = list(epoch)
        each_once(batches, rows)
        require(all(len(set(labels[batch])) == len(batch) <= 64 for batch in batches), "a class comes twice")
        return f"{len(batches):,} batches, the smallest of {min(map(len, batches))}"

    def check_grouped(epoch: Iterable[list[int]]) -> str:
        """The peer gives pairs, and leaves out the rows that find no partner."""
        batches = list(epoch)
        given = np.concatenate(batches)
        require(len(np.unique(given)) == len(given) and max(map(len, batches)) <= 64, "rows repeat, or too many")
        if epoch is grouped:
            each_once(batches, rows)
            for batch in batches:
                counts = np.unique(labels[batch], return_counts=True)[1]
                require(counts.max() <= 4 and np.count_nonzero(np.diff(labels[batch])) + 1 == len(counts), "groups")
        return f"{len(batches):,} batches, {rows - len(given):,} rows left out"

    plans = {"ClassBatches(64)": single, "ClassBatches(16, 4)": grouped, "StandardBatches(64)": plain}
    contenders = {name: plans_of(sampler) for name, sampler in plans.items()}
    run("classes, the plan alone", Race("StandardBatches(64)", contenders, check_plan), settings)

    by_label = GroupByLabelBatchSampler(dataset, 64, drop_last=False, valid_label_columns=["label"])
    contenders = {"ClassBatches(16, 4)": lambda: grouped, "GroupByLabelBatchSampler": lambda: by_label}
    run("classes, in groups", Race("GroupByLabelBatchSampler", contenders, check_grouped), settings)

    # Its faster form, with the hashes made in the check and so off the clock. The default reads each row anew.
    distinct = NoDuplicatesBatchSampler(dataset, 64, drop_last=False, precompute_hashes=True, precompute_num_proc=1)
    contenders = {"ClassBatches(64)": lambda: single, "NoDuplicatesBatchSampler": lambda: distinct}
    return Race("NoDuplicatesBatchSampler", contenders, check_single)
