"""What happens around the gather: a transform of each batch, and batches made ahead of the step."""

import statistics
import time
from collections.abc import Iterable
from typing import Any

import torch
from race import Race, Settings, each_once, require
from sequences import pad_and_label, sequences
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import batchloom as bl

STEP_SECONDS = 0.005


def flip_some(batch: Any) -> tuple[Tensor, Tensor]:
    """Mirror about half of the batches."""
    pictures, labels = batch
    return pictures.flip(-1) if torch.rand(()) < 0.5 else pictures, labels


def images(settings: Settings) -> Race:
    rows = settings.rows(20_000)
    data, strategy = (
        (torch.randint(256, (rows, 3, 32, 32), dtype=torch.uint8), torch.arange(rows)),
        bl.StandardBatches(128),
    )
    ours = bl.TensorLoader(data, strategy, shuffle=True, transform=flip_some)
    by_dataset = bl.DatasetLoader(TensorDataset(*data), strategy, shuffle=True, transform=flip_some)
    peer = DataLoader(TensorDataset(*data), 128, shuffle=True)

    def check(batches: Iterable[Any]) -> None:
        seen = []
        for pictures, labels in batches:
            require(any(torch.equal(each, data[0][labels]) for each in (pictures, pictures.flip(-1))), "values")
            seen.append(labels.numpy())
        each_once(seen, rows)

    contenders = {
        "TensorLoader": lambda: ours,
        "DatasetLoader": lambda: by_dataset,
        "DataLoader": lambda: map(flip_some, peer),
    }
    return Race("DataLoader", contenders, check)


def prefetch(settings: Settings) -> None:
    """Print the share of an epoch of frames in which a loop waits for its batch to be on the device."""
    rows, device, strategy = sequences(settings.rows(10_000), 5.3, (80,)), settings.device, bl.LengthBuckets(32)
    data, pin = (bl.Ragged.from_sequences(rows), torch.arange(len(rows))), device.type != "cpu"
    plain = bl.TensorLoader(data, strategy, shuffle=True, pin_memory=pin)
    samples, batches = list(zip(rows, range(len(rows)), strict=True)), list(plain.sampler.plan(0))
    loaders = {
        "TensorLoader, prefetch=2": bl.TensorLoader(
            data, strategy, shuffle=True, pin_memory=pin, device=device, prefetch=2
        ),
        "TensorLoader": plain,
        "DataLoader, pad_sequence": DataLoader(
            samples, batch_sampler=batches, collate_fn=pad_and_label, pin_memory=pin
        ),
        "a list of finished batches": [[part.to(device) for part in batch] for batch in plain],
    }
    shares: dict[str, list[float]] = {who: [] for who in loaders}
    for _ in range(min(settings.rounds, 5)):
        for who, loader in loaders.items():
            shares[who].append(_waiting(loader, device))
    print(f"\n{'prefetch':<40}{'waiting':>10}")
    for who, found in shares.items():
        print(f"  {who:<38}{statistics.median(found):>10.1%}", flush=True)


def _waiting(loader: Iterable[Any], device: torch.device) -> float:
    start, working = time.perf_counter(), 0.0
    for batch in loader:
        batch = [part.to(device, non_blocking=device.type == "cuda") for part in batch]
        if device.type != "cpu":
            torch.accelerator.current_stream(device).synchronize()
        began = time.perf_counter()
        time.sleep(STEP_SECONDS)
        working += time.perf_counter() - began
    return 1 - working / (time.perf_counter() - start)
