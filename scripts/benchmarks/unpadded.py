"""Flat, packed and folded batches. Each row's first token is its number, from 1, so that any batch can be checked."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from race import Race, Settings, each_once, lengths, require
from torch import Tensor
from torch.utils.data import DataLoader

import batchloom as bl
from batchloom._spans import offsets_of, positions

PEER = "torch.cat"


def numbered(count: int, mean: float) -> bl.Ragged:
    offsets = offsets_of(lengths(count, mean))
    values = -torch.randint(1, 30_000, (offsets[-1],))
    values[offsets[:-1]] = torch.arange(1, count + 1)
    return bl.Ragged(values, offsets)


def rows_in(values: np.ndarray, column: bl.Ragged) -> np.ndarray:
    """Return the rows that lie end to end in `values`, which must all be whole."""
    rows = values[values > 0] - 1
    require(np.array_equal(values, column.values.numpy()[positions(*column.locate(rows))]), "values")
    return rows


def _peer(column: bl.Ragged, batches: list[list[int]]) -> Any:
    rows = column.values.split(column.lengths.tolist())
    return lambda: (torch.cat([rows[row] for row in batch]) for batch in batches)


def _bare(column: bl.Ragged, batches: int, fields: int) -> Any:
    def bare() -> Iterator[Any]:
        """A shuffle, and for each field a copy of as many bytes that lie side by side."""
        torch.randperm(len(column), dtype=torch.int32)
        values = column.values.numpy()
        for block in np.array_split(values, batches):
            yield [block.copy() for _ in range(fields)]

    return bare


def flat(settings: Settings) -> Race:
    import pyarrow

    column = numbered(settings.rows(1_000_000), 2.3)
    loader = bl.TensorLoader(column, bl.StandardBatches(4096), shuffle=True, collate=bl.Flat())
    plan = loader.sampler.plan(0)
    lists = pyarrow.LargeListArray.from_arrays(column.offsets.numpy(), column.values.numpy())
    indices = np.split(plan.order, plan.bounds[1:-1])

    def check(batches: Iterable[Any]) -> None:
        seen = []
        for batch in batches:
            seen.append(rows_in(np.asarray(batch if isinstance(batch, Tensor) else batch.values), column))
            if isinstance(batch, bl.FlatBatch):
                require(torch.equal(batch.cu_seqlens.diff().long(), sizes[seen[-1]]), "offsets")
        each_once(seen, len(column))

    sizes = column.lengths
    contenders = {
        "TensorLoader": lambda: loader,
        "Arrow's take": lambda: map(lists.take, indices),
        PEER: _peer(column, list(plan)),
    }
    return Race(PEER, contenders, check, _bare(column, len(plan), 1))


def packs(settings: Settings) -> Race:
    column = numbered(settings.rows(200_000), 3.7)
    loader = bl.TensorLoader({"input_ids": column}, bl.Packing(2048, batch_size=4), shuffle=True, collate=bl.Pack())
    plan, sizes = loader.sampler.plan(0), column.row_lengths()

    def check(batches: Iterable[Any]) -> None:
        seen = []
        for batch in batches:
            if isinstance(batch, Tensor):
                seen.append(rows_in(batch.numpy(), column))
                continue
            ids, places, segments = (field.numpy() for field in batch.values())
            seen.append(rows := rows_in(ids[ids != 0], column))
            require(ids.shape[0] <= 4 and ids.shape[1] == 2048, "shapes")
            require(np.array_equal(places[ids != 0], positions(0, sizes[rows])), "position ids")
            require(np.array_equal(segments[ids != 0], np.arange(1, len(rows) + 1).repeat(sizes[rows])), "segment ids")
            require(not places[ids == 0].any() and not segments[ids == 0].any(), "padding")
        each_once(seen, len(column))

    return Race(
        PEER, {"TensorLoader": lambda: loader, PEER: _peer(column, list(plan))}, check, _bare(column, len(plan), 3)
    )


def folded(settings: Settings) -> Race:
    """The samples hold lists, as a tokenizer gives them. Their loaders get the batches of rows as a finished list."""
    import transformers

    column = numbered(settings.rows(200_000), 3.7)
    loader = bl.TensorLoader(
        {"input_ids": column}, bl.StandardBatches(64), shuffle=True, collate=bl.CausalLM(fold=True)
    )
    samples, batches = [{"input_ids": row} for row in column.tolist()], list(loader.sampler.plan(0))
    sizes = column.row_lengths()

    def check(batches: Iterable[Any]) -> str:
        seen, room = [], 0
        for batch in batches:
            ids, labels, places = (batch[name].numpy() for name in ("input_ids", "labels", "position_ids"))
            seen.append(rows := rows_in(ids[ids != 0], column))
            require(np.array_equal(places[ids != 0], positions(0, sizes[rows])), "position ids")
            require(np.array_equal(labels, np.where(places > 0, ids, -100)), "labels")
            room += ids.size
        each_once(seen, len(column))
        return f"{sizes.sum() / room:.1%} real positions"

    def from_samples(collate: Any) -> Any:
        return lambda: DataLoader(samples, batch_sampler=batches, collate_fn=collate)

    peer = "DataLoader, flattening collator"
    contenders = {
        "TensorLoader": lambda: loader,
        "DataLoader, CausalLM on samples": from_samples(bl.CausalLM(fold=True)),
        peer: from_samples(transformers.DataCollatorWithFlattening()),
    }
    return Race(peer, contenders, check)
