"""A rank that runs the manual's plain loop under an agent of torchrun, with a model that is quick to import."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from integrations import page

import batchloom as bl

HERE, STOP = Path.cwd(), 10


class Bigrams(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(64, 64)

    def forward(self, input_ids, labels, **others):
        logits = self.table(input_ids[:, :-1]).flatten(0, 1)
        return SimpleNamespace(loss=torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten()))


def wait_to_be_killed():
    (HERE / "agent.new").write_text(str(os.getppid()))
    (HERE / "agent.new").rename(HERE / "agent")
    time.sleep(240)


def run(name, stop_at=None):
    dataset = {"input_ids": bl.Ragged.from_sequences([[row] * (2 + row % 9) for row in range(64)])}
    names = {"os": os, "torch": torch, "Path": Path, "dataset": dataset, "epochs": 2, "new_model": Bigrams}
    names |= {each: getattr(bl, each) for each in ("CausalLM", "Packing", "TensorLoader")}
    exec(page.block("def batches"), names)
    names = page.run("plain", HERE / name, stop_at=stop_at, names=names | {"stop": wait_to_be_killed})
    (HERE / f"{name}-{os.environ['RANK']}.json").write_text(json.dumps([names["seen"], page.weights(names)]))


if __name__ == "__main__":
    page.join_once()
    if first := not (HERE / "agent").exists():
        run("whole")
    run("killed", STOP if first and os.environ["RANK"] == "0" else None)
    page.leave()
