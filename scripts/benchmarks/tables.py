"""Dense workloads. The labels are the row numbers, so that any shuffled batch can be checked."""

from collections.abc import Iterable, Iterator
from typing import Any

import delu
import numpy as np
import torch
from race import Race, Settings, each_once, moved, require
from tensordict import TensorDict
from torch.utils.data import DataLoader, TensorDataset

import batchloom as bl


def table(settings: Settings, rows: int, features: tuple[int, ...], batch_size: int, columns: int = 1) -> Race:
    rows, device = settings.rows(rows), settings.device
    host = (*(torch.randn(rows, *features) for _ in range(columns)), torch.arange(rows))
    data, pin = tuple(column.to(device) for column in host), device.type != "cpu"
    strategy, dataset = bl.StandardBatches(batch_size), TensorDataset(*host)
    loader = bl.TensorLoader(data, strategy, shuffle=True)
    named = TensorDict({str(number): column for number, column in enumerate(data)}, [rows])

    def slices() -> tuple[torch.Tensor, ...]:
        return torch.randperm(rows, device=device).split(batch_size)

    contenders = {
        "iter_batches": lambda: bl.iter_batches(data, batch_size, True),
        "TensorLoader": lambda: loader,
        "delu": lambda: delu.iter_batches(data, batch_size, shuffle=True),
        "tensordict": lambda: (named[index] for index in slices()),
        "DataLoader, batched indexing": lambda: DataLoader(TensorDataset(*data), None, sampler=slices()),
        "DataLoader": moved(lambda: DataLoader(dataset, batch_size, shuffle=True, pin_memory=pin), device),
    }
    if pin:
        pinned = bl.TensorLoader(host, strategy, shuffle=True, pin_memory=True)
        contenders["TensorLoader, pinned host batches"] = moved(lambda: pinned, device)

    def check(batches: Iterable[Any]) -> None:
        seen = []
        for batch in batches:
            parts = list(batch.values() if isinstance(batch, TensorDict) else batch)
            require(all(torch.equal(part, whole[parts[-1]]) for part, whole in zip(parts, data, strict=True)), "values")
            seen.append(parts[-1].cpu().numpy())
        require({len(batch) for batch in seen[:-1]} <= {batch_size}, "batch sizes")
        require(np.any(np.diff(seen[0]) < 0), "no shuffle")
        each_once(seen, rows)

    def bare() -> Iterator[Any]:
        """A shuffle, and gathers of 256 kB into one buffer a column. It makes no batch and no tensor."""
        order = torch.randperm(rows, dtype=torch.int32).numpy()
        for column in host:
            array = column.numpy()
            out = np.empty_like(array[: max(batch_size, 2**18 // array[0].nbytes)])
            for start in range(0, rows, len(out)):
                index = order[start : start + len(out)]
                yield array.take(index, 0, out[: len(index)], "wrap")

    return Race("delu", contenders, check, None if pin else bare)
