"""Where folding gains much and where little: the time of a small Llama's forward and backward pass, by kind of batch.

The rows have made-up tokens and lognormal lengths. Each figure is the padded time over the folded time.
"""

import copy
import time
from typing import Any, NamedTuple

import numpy as np
import torch
from headline_tasks import VOCABULARY, Recipe, new_network

import batchloom as bl


class Case(NamedTuple):
    name: str
    rows: int
    median: int
    sigma: float
    batches: int


CASES = [
    Case("64 rows", 64, 24, 0.7, 8),
    Case("16 rows", 16, 24, 0.7, 24),
    Case("4 rows", 4, 24, 0.7, 60),
    Case("2 rows", 2, 24, 0.7, 60),
    Case("64 rows of like length", 64, 24, 0.1, 16),
    Case("16 rows, 16 times as long", 16, 384, 0.7, 3),
    Case("4 rows, 64 times as long", 4, 1536, 0.7, 3),
]


def _seconds(network: torch.nn.Module, batch: dict[str, Any]) -> float:
    started = time.perf_counter()
    network(**batch).loss.backward()
    network.zero_grad()
    return time.perf_counter() - started


def main() -> None:
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    decoder, encoder = (new_network(Recipe(task, 96, 2, 0, 0, 0)) for task in ("causal", "encoder"))
    folded_decoder, folded_encoder = (bl.fold_padding(copy.deepcopy(each)) for each in (decoder, encoder))
    print("| Batches of | Real positions | `CausalLM(fold=True)` | `fold_padding`, Llama | The same, ModernBERT |")
    print("|---|--:|--:|--:|--:|")
    for case in CASES:
        seconds, masks = [], []
        for _ in range(case.batches + 1):
            lengths = rng.lognormal(np.log(case.median), case.sigma, case.rows).astype(int).clip(2, 4096)
            rows = [{"input_ids": rng.integers(3, VOCABULARY, length)} for length in lengths]
            padded, folded = bl.CausalLM()(rows), bl.CausalLM(fold=True)(rows)
            classed = padded | {"labels": torch.zeros(case.rows, dtype=torch.long)}
            calls = [
                (decoder, padded),
                (decoder, folded),
                (folded_decoder, padded),
                (encoder, classed),
                (folded_encoder, classed),
            ]
            seconds.append([_seconds(*call) for call in calls])
            masks.append(padded["attention_mask"].flatten())
        total = np.sum(seconds[1:], 0)  # the first batch warms up
        speeds = " | ".join(f"{speed:.1f}x" for speed in total[[0, 0, 3]] / total[[1, 2, 4]])
        print(f"| {case.name} | {torch.cat(masks[1:]).float().mean():.0%} | {speeds} |", flush=True)


if __name__ == "__main__":
    main()
