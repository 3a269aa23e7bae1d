"""Columns copied from Python's lists: of one field's values, and of PyG's graphs."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchloom._spans import offsets_of
from batchloom.columns import tree
from batchloom.columns.chunks import is_text, text_column
from batchloom.columns.ragged import Ragged
from batchloom.columns.samples import concatenate_column, stack
from batchloom.columns.tables import chosen, is_a


def _length(value: Any) -> int | None:
    has_axis = isinstance(value, list | tuple) or (isinstance(value, Tensor | np.ndarray) and value.ndim)
    return len(value) if has_axis else None


def lengths_vary(rows: Sequence[Any]) -> bool:
    return _length(rows[0]) is not None and len(set(map(_length, rows))) > 1


def from_rows(rows: Sequence[Any], where: str, any_varies: bool) -> Any:
    """Return one field as a column. It is ragged if its lengths vary, or if it holds lists and no field's do."""
    if is_text(rows):
        return text_column(rows, where)
    if missing := [row for row, value in enumerate(rows) if value is None]:
        if not any(isinstance(value, float | np.floating) for value in rows):
            raise ValueError(
                f"{where} is None in row {missing[0]}, and only floats and strings can stand for that. "
                "Fill it, drop such rows, or leave the field out with names=."
            )
        rows = [float("nan") if value is None else value for value in rows]
    if lengths_vary(rows) or (isinstance(rows[0], list) and not any_varies):
        return _ragged(rows, where)
    return stack(rows, where)


def _ragged(rows: Sequence[Any], where: str) -> Ragged:
    values, lengths = concatenate_column(rows, where)
    return Ragged(values, offsets_of(lengths))


def is_graph(value: Any) -> bool:
    return is_a(value, "torch_geometric.data.Data", "torch_geometric.data.HeteroData")


def from_graphs(graphs: Sequence[Any], names: Sequence[Any] | None) -> dict[str, Any]:
    """Return the columns from which the `Graphs` collate makes the batches that PyG would."""
    for number, graph in enumerate(graphs):
        if not is_a(graph, "torch_geometric.data.Data"):
            raise TypeError(
                f"Graph {number} is a {type(graph).__name__}. Give PyG's Data, or use DatasetDataModule with "
                "collate=Batch.from_data_list."
            )
    fields = tree.unzip([graph.to_dict() for graph in graphs], ())
    nodes = np.array([graph.num_nodes or 0 for graph in graphs])
    columns = {name: _graph_field(graphs[0], name, fields[name], nodes) for name in chosen(list(fields), names)}
    # The collate counts each graph's nodes in "x", or else in the first ragged field.
    ragged = {name: column for name, column in columns.items() if isinstance(column, Ragged) and name != "edge_index"}
    of_nodes = [name for name, column in ragged.items() if np.array_equal(column.row_lengths(), nodes)]
    if "x" in columns:
        return columns
    if of_nodes:
        return {of_nodes[0]: columns[of_nodes[0]], **columns}
    return {"x": Ragged(torch.zeros(int(nodes.sum()), 0), offsets_of(nodes)), **columns}


def _graph_field(graph: Any, name: str, rows: Sequence[Any], nodes: np.ndarray) -> Any:
    where = tree.name((name,))
    if not isinstance(rows[0], Tensor) or not rows[0].ndim:
        return from_rows(rows, where, any_varies=True)
    axis = graph.__cat_dim__(name, rows[0])
    if axis is None:
        return stack(rows, where)
    if "index" not in name and name != "face" and torch.as_tensor(graph.__inc__(name, rows[0])).any():
        warnings.warn(f"PyG shifts {name!r} in a batch. Name it in Graphs(shift=[...]).", stacklevel=5)
    column = _ragged([row.movedim(axis, 0) for row in rows], where)
    one_a_graph = (column.row_lengths() == 1).all() and (nodes != 1).any()
    return column.values if one_a_graph and name == "y" else column
