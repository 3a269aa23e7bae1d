"""Padded sequences. Every contender gets the same batches of rows, and the labels are the row numbers."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from race import Race, Settings, each_once, lengths, moved, require
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import batchloom as bl


def sequences(count: int, mean: float, features: tuple[int, ...] = ()) -> list[Tensor]:
    sizes = lengths(count, mean).tolist()
    return [torch.randn(size, *features) if features else torch.randint(1, 30_000, (size,)) for size in sizes]


def pad_and_label(samples: list[tuple[Tensor, int]]) -> tuple[Tensor, Tensor]:
    rows, labels = zip(*samples, strict=True)
    return pad_sequence(list(rows), batch_first=True), torch.tensor(labels)


def _checker(rows: list[Tensor]) -> Any:
    def check(batches: Iterable[Any]) -> str:
        seen, padded = [], 0
        for values, labels in batches:
            expected = pad_sequence([rows[row] for row in labels.tolist()], batch_first=True)
            require(torch.equal(values.cpu(), expected), "values")
            seen.append(labels.cpu().numpy())
            padded += values.shape[0] * values.shape[1]
        each_once(seen, len(rows))
        return f"{1 - sum(map(len, rows)) / padded:.1%} padding"

    return check


def padded(settings: Settings, count: int, mean: float, features: tuple[int, ...], batch_size: int) -> Race:
    rows, device = sequences(settings.rows(count), mean, features), settings.device
    column, strategy, pin = bl.Ragged.from_sequences(rows), bl.LengthBuckets(batch_size), device.type != "cpu"
    host, samples = (column, torch.arange(len(rows))), list(zip(rows, range(len(rows)), strict=True))
    # Our loaders plan each epoch on the clock. The peers get a finished list.
    loader = bl.TensorLoader(host, strategy, shuffle=True, device=device if pin else None)
    by_row = bl.DatasetLoader(samples, strategy, shuffle=True, pin_memory=pin)
    plan = loader.sampler.plan(0)
    batches = list(plan)
    peer = DataLoader(samples, batch_sampler=batches, collate_fn=pad_and_label, pin_memory=pin)
    contenders = {
        "TensorLoader": lambda: loader,
        "DatasetLoader": moved(lambda: by_row, device),
        "DataLoader, pad_sequence": moved(lambda: peer, device),
    }
    if pin:
        pinned = bl.TensorLoader(host, strategy, shuffle=True, pin_memory=True)
        contenders["TensorLoader, pinned host batches"] = moved(lambda: pinned, device)
    if not features:
        contenders["datasets, DataCollatorWithPadding"] = moved(_hugging_face(column, batches), device)

    values, starts, sizes = np.asarray(column.values), column.offsets.numpy(), column.lengths.numpy()
    widths = plan.maxima(sizes).tolist()
    windows = sliding_window_view(values, max(widths), 0)
    windows, starts = np.moveaxis(windows, -1, 1), starts.clip(max=len(windows) - 1)

    def bare() -> Iterator[Any]:
        """A shuffle, and a copy of each batch's bytes. It blanks nothing, gathers no labels and makes no tensor."""
        torch.randperm(len(rows), dtype=torch.int32)
        for index, width in zip(np.split(starts[plan.order], plan.bounds[1:-1]), widths, strict=True):
            yield windows[index, :width]

    return Race("DataLoader, pad_sequence", contenders, _checker(rows), None if pin else bare)


def _hugging_face(column: bl.Ragged, batches: list[list[int]]) -> Any:
    import datasets
    import pyarrow
    import tokenizers
    import transformers

    tokens = pyarrow.LargeListArray.from_arrays(column.offsets.numpy(), np.asarray(column.values))
    dataset = datasets.Dataset(pyarrow.table({"input_ids": tokens, "label": np.arange(len(column))}))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0}, "[PAD]"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", model_input_names=["input_ids"]
    )
    loader = DataLoader(dataset, batch_sampler=batches, collate_fn=transformers.DataCollatorWithPadding(tokenizer))
    return lambda: ((batch["input_ids"], batch["labels"]) for batch in loader)


def collate(settings: Settings) -> Race:
    rows = sequences(settings.rows(32_000), 3.7)
    batches = [rows[start : start + 64] for start in range(0, len(rows), 64)]

    def peer() -> Iterator[Tensor]:
        return (pad_sequence(batch, batch_first=True) for batch in batches)

    def check(results: Iterable[Tensor]) -> None:
        require(all(torch.equal(*pair) for pair in zip(results, peer(), strict=True)), "values")

    return Race("pad_sequence", {"Pad": lambda: map(bl.Pad(), batches), "pad_sequence": peer}, check)


def dataset(settings: Settings, workers: int) -> Race:
    """Both loaders use the same sampler, dataset and collate function, so only the loaders differ."""
    rows, strategy = sequences(settings.rows(50_000), 3.7), bl.LengthBuckets(64)
    samples, options = list(zip(rows, range(len(rows)), strict=True)), {"num_workers": workers}
    options["persistent_workers"] = workers > 0
    ours = bl.DatasetLoader(samples, strategy, shuffle=True, collate=pad_and_label, **options)
    sampler = bl.PlanSampler(strategy, ours.keys(), shuffle=True)
    theirs = DataLoader(samples, batch_sampler=sampler, collate_fn=pad_and_label, **options)
    return Race("DataLoader", {"DatasetLoader": lambda: ours, "DataLoader": lambda: theirs}, _checker(rows))
