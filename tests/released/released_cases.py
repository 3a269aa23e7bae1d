"""What the files in this folder were made from. Run with commit 39128d7 installed, this writes them."""

import functools
import hashlib
import json
import warnings
from itertools import islice, product
from pathlib import Path

import numpy as np
import torch

import batchloom as bl

FOLDER = Path(__file__).parent


def lognormal(rows, mean):
    # The legacy generator, whose stream numpy has frozen.
    return np.random.RandomState(0).lognormal(mean, 0.7, rows).astype(np.int64).clip(1, 1024)


# Over 256 distinct lengths, and buckets of over 4,096 rows: each takes a branch of its own.
LENGTHS = lognormal(12_000, 4.6)
STRATEGIES = {
    "standard": bl.StandardBatches(64),
    "standard, drop_last": bl.StandardBatches(64, drop_last=True),
    "standard, costliest_first": bl.StandardBatches(64, costliest_first=True),
    "key_buckets": bl.KeyBuckets(16),
    "length_buckets": bl.LengthBuckets(64),
    "length_buckets, 2 buckets, drop_last": bl.LengthBuckets(64, num_buckets=2, drop_last=True),
    "length_buckets, 200 buckets": bl.LengthBuckets(16, num_buckets=200),
    "token_budget": bl.TokenBudget(4096),
    "token_budget, all options": bl.TokenBudget(4096, batch_size=48, round_to=8, costliest_first=True),
    "packing": bl.Packing(2048),
    "packing, 3 packs": bl.Packing(1024, batch_size=3),
    "own sampler": bl.BatchSampler(range(12_000), shuffle=True, batch_size=50),
}


def order_digests(name):
    """Hash every rank's batches of two epochs, for each rank count and way to draw."""
    draws = {"shuffled": {"shuffle": True}, "in order": {}, "weighted": {"weights": np.arange(12_000) % 7 + 1}}
    found = {}
    for ranks, draw in product((1, 2, 3), draws):
        if (name, draw) == ("own sampler", "weighted"):
            continue
        hasher = hashlib.sha256()
        for rank in range(ranks):
            with warnings.catch_warnings(action="ignore"):
                sampler = bl.PlanSampler(STRATEGIES[name], LENGTHS, seed=5, rank=rank, world_size=ranks, **draws[draw])
            hasher.update(json.dumps([list(sampler), list(sampler)]).encode())
        found[f"{draw} on {ranks}"] = hasher.hexdigest()[:16]
    return found


def columns(rows=40):
    lengths = lognormal(rows, 1.2)
    offsets = np.append(0, lengths.cumsum())
    return {"tokens": bl.Ragged(np.arange(offsets[-1]), offsets), "row": np.arange(rows)}


def stored_columns():
    return {**columns(6), "pair": (torch.arange(12.0).view(6, 2).bfloat16(), [torch.arange(6) % 2 == 0])}


def rows_only(samples, shift=0):
    return {"row": torch.stack([sample["row"] for sample in samples]) + shift}


def length(sample):
    return len(sample["tokens"])


class Called:
    def __call__(self, samples):
        return rows_only(samples)


def loader(sampler, dataset=False, **options):
    kind, data = (bl.DatasetLoader, list(bl.Rows(columns()))) if dataset else (bl.TensorLoader, columns())
    return kind(data, sampler, shuffle=True, seed=2, **options)


LOADERS = {
    "rank 1 of 2": lambda: loader(bl.LengthBuckets(4), rank=1, world_size=2),
    "pad options": lambda: loader(
        bl.TokenBudget(32, key="tokens"), collate=bl.Pad(float("-inf"), "float32", 4, max_length=9, mask="it's real")
    ),
    "group": lambda: loader(bl.StandardBatches(4), collate=bl.Group(tokens=bl.Pad(-1), row=torch.stack)),
    "flat": lambda: loader(bl.StandardBatches(4), collate=bl.Flat()),
    "packs": lambda: loader(bl.Packing(24), collate=bl.Pack(val=-100, blank_first=True)),
    "key function": lambda: loader(bl.KeyBuckets(4, key=length), dataset=True),
    "lambdas": lambda: loader(bl.LengthBuckets(4, key=lambda row: length(row)), collate=lambda rows: rows_only(rows)),
    "partial": lambda: loader(bl.StandardBatches(4), dataset=True, collate=functools.partial(rows_only, shift=1)),
    "callable": lambda: loader(bl.StandardBatches(4), dataset=True, collate=Called()),
    "own sampler": lambda: loader(bl.BatchSampler(range(40), shuffle=True, batch_size=4)),
}


def rows_of(batches):
    return [batch["row"].tolist() for batch in batches]


def loader_state(name):
    made = LOADERS[name]()
    list(made)
    batches = iter(made)
    seen = rows_of(islice(batches, 2))
    return {"state": made.state_dict(), "seen": seen, "then": rows_of(batches) + rows_of(made)}


def fit(ckpt_path=None, **options):
    import training

    data = bl.TensorDataModule(training.columns(), sampler=bl.LengthBuckets(4))
    model = training.Model(dropout=0.5, scheduler="step")
    return training.fit(data, model, ckpt_path, max_epochs=3, callbacks=[bl.SeedEachStep(1)], **options)


RUN = [
    "experiment=sequence",
    "data.source.path=toy.csv",
    "data.source.text=[words]",
    "data.source.numeric=[size]",
    "data.source.target=kind",
    "data/sampler=token_budget",
    "data.sampler.max_tokens=24",
    "model.width=2",
    "trainer.max_epochs=2",
    "trainer.enable_progress_bar=false",
]


def write_table(path):
    lines = (f"{' '.join(['up', 'down'][row % 2 :] * (1 + row % 5))},{row % 7},{'ab'[row % 2]}" for row in range(60))
    path.write_text("\n".join(["words,size,kind", *lines, ""]))


def write(name, entries):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (FOLDER / name).write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    from batchloom.cli import train

    write("orders.json", {name: order_digests(name) for name in STRATEGIES})
    write("loader_states_v1.json", {name: loader_state(name) for name in LOADERS})
    bl.save_columns(FOLDER / "store_v1", stored_columns())
    fit(max_steps=7).trainer.save_checkpoint(FOLDER / "trainer_v1.ckpt")
    write_table(Path("toy.csv"))
    train.main([*RUN, "trainer.max_steps=20", f"hydra.run.dir={FOLDER / 'run_v1'}"])
    train.main([*RUN, "hydra.run.dir=unbroken"])
    metrics = json.loads(Path("unbroken/metrics.json").read_text())
    write("results.json", {"steps": fit().steps[7:], "weights": fit().weights(), "metrics": metrics})
