"""Data in files: a Hugging Face dataset, many stores as one, and a store that is not in the page cache."""

import ctypes
import gc
import os
import sys
import tempfile
import time
from collections.abc import Iterable
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from race import Race, Settings, each_once, megabytes, require
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from unpadded import numbered, rows_in

import batchloom as bl

_FOLDERS: list[tempfile.TemporaryDirectory] = []  # removed when the process ends


def _folder() -> Path:
    _FOLDERS.append(tempfile.TemporaryDirectory())
    return Path(_FOLDERS[-1].name)


def _size(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*")) / 1e6


def _checker(column: bl.Ragged) -> Any:
    def check(batches: Iterable[dict[str, Tensor]]) -> None:
        seen = []
        for batch in batches:
            ids = batch["input_ids"].numpy()
            seen.append(rows_in(ids[ids != 0], column))
            require(np.array_equal(ids[:, 0] - 1, batch["label"]), "labels")
        each_once(seen, len(column))

    return check


def _pad(samples: list[dict[str, Any]]) -> dict[str, Tensor]:
    ids = pad_sequence([torch.as_tensor(sample["input_ids"]) for sample in samples], batch_first=True)
    return {"input_ids": ids, "label": torch.tensor([sample["label"] for sample in samples])}


def arrow(settings: Settings) -> Race:
    import datasets
    import pyarrow

    datasets.disable_progress_bars()
    column, folder = numbered(settings.rows(100_000), 3.7), _folder()
    tokens = pyarrow.ListArray.from_arrays(column.offsets.int().numpy(), column.values.numpy())
    table = pyarrow.table({"input_ids": tokens, "label": np.arange(len(column))})
    datasets.Dataset(pyarrow.Table.from_batches(table.to_batches(1000))).save_to_disk(folder, num_shards=4)
    dataset = datasets.load_from_disk(folder).shuffle(seed=0)

    def opened() -> bl.TensorLoader:
        return bl.TensorLoader(dataset, bl.LengthBuckets(64), shuffle=True)

    bl.as_columns(dataset.select(range(2)))  # so that imports do not count
    if sys.platform == "linux":
        before, start = _private_megabytes(), time.perf_counter()
        loader = opened()
        taken, added = time.perf_counter() - start, _private_megabytes() - before
        print(f"\narrow: {_size(folder):.0f} MB in {dataset.data.column(0).num_chunks} chunks open in {taken:.3f} s,")
        print(f"  and add {added:.1f} MB of private memory ({added / _size(folder):.0%})")
    loader = opened()
    batches = list(loader.sampler.plan(0))
    peer = "DataLoader, pad_sequence"
    contenders = {
        "TensorLoader": lambda: loader,
        "TensorLoader, opened anew": opened,
        peer: lambda: DataLoader(dataset, batch_sampler=batches, collate_fn=_pad),
        "The same, in torch's format": lambda: DataLoader(
            dataset.with_format("torch"), batch_sampler=batches, collate_fn=_pad
        ),
    }
    return Race(peer, contenders, _checker(column))


def _private_megabytes() -> float:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return megabytes("RssAnon")


def stores(settings: Settings) -> Race:
    column, folder = numbered(settings.rows(200_000), 3.7), _folder()
    data = {"input_ids": column, "label": np.arange(len(column))}
    bl.save_columns(folder / "all", data)
    for number, (start, stop) in enumerate(pairwise(np.linspace(0, len(column), 201).astype(int))):
        bl.save_columns(folder / str(number), bl.take_rows(data, slice(start, stop)))
    joined = bl.concat_rows(bl.load_columns(folder / str(number)) for number in range(200))
    many, one = (
        bl.TensorLoader(each, bl.LengthBuckets(64), shuffle=True) for each in (joined, bl.load_columns(folder / "all"))
    )
    return Race("One store", {"200 stores": lambda: many, "One store": lambda: one}, _checker(column))


def cold(settings: Settings) -> None:
    """Count what the disk delivers, against the bytes of the rows that were used."""
    if sys.platform != "linux":
        print("\ncold: skipped, because only Linux can empty the page cache of a file")
        return
    import resource

    rows, folder = settings.rows(1_000_000), _folder() / "store"
    bl.save_columns(folder, (np.ones((len(piece), 256), np.float32) for piece in np.array_split(np.arange(rows), 50)))
    print(f"\n{f'cold: {_size(folder):,.0f} MB in rows of 1 kB':<40}{'seconds':>10}{'MB read':>10}{'x used':>10}")

    def report(what: str, work: Any, shuffle: bool = True) -> None:
        for file in folder.iterdir():
            with file.open("rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        loader = bl.TensorLoader(bl.load_columns(folder), bl.StandardBatches(64), shuffle=shuffle)
        before, start = resource.getrusage(resource.RUSAGE_SELF).ru_inblock, time.perf_counter()
        used, taken = work(loader), time.perf_counter() - start
        read = (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before) * 512
        print(f"  {what:<38}{taken:>10.2f}{read / 1e6:>10.1f}{f'{read / used:.1f}' if used else '':>10}".rstrip())

    def first(batches: int | None) -> Any:
        return lambda loader: sum(batch.nbytes for batch in islice(loader, batches))

    def checkpoint(loader: bl.TensorLoader) -> int:
        batches = iter(loader)
        next(batches)
        loader.state_dict()
        return 0

    report("The first 100 shuffled batches", first(100))
    report("A whole shuffled epoch", first(None))
    report("A whole epoch in order", first(None), shuffle=False)
    report("One batch, and a state_dict", checkpoint)
