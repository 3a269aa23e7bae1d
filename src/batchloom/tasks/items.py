"""Reads the ragged columns of a batch, whether they came padded, flat, jagged, packed or as graphs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchloom.collate.flat import FlatBatch
from batchloom.sources.schema import Input, Schema


class Items(NamedTuple):
    """The real items (tokens, nodes or edges) of a ragged column, row after row."""

    values: Tensor
    lengths: Tensor

    def rows(self) -> Tensor:
        """Return the row of each item."""
        return torch.repeat_interleave(self.lengths, output_size=len(self.values))


def items(batch: Mapping[str, Any], schema: Schema, column: Input, field: str | None = None) -> Items:
    """Return the items of `column`, or of another `field` that has its lengths and collate, such as tags.

    >>> words = Input("words", "ids", ragged=True)
    >>> values, lengths = items({"words": torch.tensor([[4, 0], [5, 6]])}, Schema("tagging", (words,)), words)
    >>> values.tolist(), lengths.tolist()
    ([4, 5, 6], [1, 2])
    """
    data = batch[field or column.name]
    if isinstance(data, FlatBatch):
        return Items(data.values, data.cu_seqlens.diff().long())
    if data.is_nested:
        return Items(data.values(), data.offsets().diff())
    if _collate_added("ptr", batch, schema):
        return Items(data, batch["ptr"].diff())
    if _collate_added("segment_ids", batch, schema):
        return _unpack(data, batch["segment_ids"], batch.get("target"))
    real = _real(batch[column.name], column)
    return Items(data[real], real.sum(1))


def edge_pairs(batch: Mapping[str, Any], schema: Schema, column: Input, nodes: Items) -> Tensor:
    """Return (edges, 2) positions in `nodes.values`, without self-loops: padded edges look just like them."""
    if _collate_added("ptr", batch, schema):
        pairs = batch[column.name].T
    else:
        edges = items(batch, schema, column)
        first_node = nodes.lengths.cumsum(0) - nodes.lengths
        pairs = edges.values.long() + first_node[edges.rows(), None]
    return pairs[pairs[:, 0] != pairs[:, 1]]


def _collate_added(name: str, batch: Mapping[str, Any], schema: Schema) -> bool:
    return name in batch and all(column.name != name for column in schema.inputs)


def _real(padded: Tensor, column: Input) -> Tensor:
    if column.kind == "edges":
        return padded[..., 0] != padded[..., 1]
    # Ids start at 1, and so does the first feature of numbers, so any pad value up to 0 stands out.
    return (padded if padded.ndim == 2 else padded[..., 0]) > 0


def _unpack(packs: Tensor, segment_ids: Tensor, target: Tensor | None) -> Items:
    real = segment_ids > 0
    row = segment_ids[real].long() - 1
    # Empty rows leave no trace in a pack: only a target with one value per row can count them.
    rows = len(target) if target is not None and target.ndim == 1 else 0
    return Items(packs[real][row.argsort(stable=True)], row.bincount(minlength=rows))
