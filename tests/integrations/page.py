"""Runs the examples of docs/integrations.md, and watches their model. As a script, it is one of two ranks."""

import re
import warnings
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import batchloom as bl

PAGE = Path(__file__).parents[2] / "docs" / "integrations.md"


def block(holding, language="python"):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    return next(each for each in blocks if holding in each)


def run(example):
    """Return the example's names. Among them, `seen` lists the labels of each batch that a model gets."""
    names = {"__name__": __name__, "seen": []}
    exec(block("def new_model"), names)
    plain = names["new_model"]

    def note(module, args, batch):
        names["seen"].append(batch["labels"][batch["labels"] != -100].tolist())

    def watched():
        model = plain()
        model.register_forward_pre_hook(note, with_kwargs=True)
        return model

    names["new_model"] = watched
    exec(example, names)
    return names


def assert_each_row_once_in_each_epoch(example):
    names, ranks = run(example), [None, None]
    torch.distributed.all_gather_object(ranks, names["seen"])
    want, steps = sorted(label for ids in names["dataset"]["input_ids"] for label in ids[1:]), len(ranks[0]) // 2
    assert len(ranks[0]) == len(ranks[1])
    assert ranks[0][:steps] != ranks[0][steps:]
    for epoch in (slice(steps), slice(steps, None)):
        assert sorted(label for seen in ranks for batch in seen[epoch] for label in batch) == want
    return names


def rows_and_warnings(loader):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        return sum(map(len, loader)), " ".join(str(each.message) for each in said)


def check_wrong_uses(accelerator):
    def through_prepare(**shares):
        sampler = bl.PlanSampler(bl.StandardBatches(5), 40, shuffle=True, **shares)
        return rows_and_warnings(accelerator.prepare(DataLoader(range(40), batch_sampler=sampler)))

    def own(**options):
        return rows_and_warnings(
            accelerator.prepare(bl.TensorLoader(torch.arange(40), bl.StandardBatches(5), **options))
        )

    rows, said = through_prepare(rank=accelerator.process_index, world_size=2)
    assert (rows, "divides that by 2 again" in said) == (10, True)
    assert through_prepare() == (20, "")
    rows, said = own(shuffle=True)
    assert (rows, "all rows to each of the job's 2 processes" in said) == (40, True)
    assert own(shuffle=True, world_size=1) == own() == (40, "")


if __name__ == "__main__":
    warnings.filterwarnings("error", "This (loader|sampler)")
    assert_each_row_once_in_each_epoch(block("class PlannedTrainer"))
    check_wrong_uses(assert_each_row_once_in_each_epoch(block("Accelerator("))["accelerator"])
    assert_each_row_once_in_each_epoch(block("Fabric(").replace("devices=1", "devices=2"))
    print("all checks ran", flush=True)
