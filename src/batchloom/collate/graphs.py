"""`Graphs`: many graphs as one, in PyTorch Geometric's layout."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchloom._spans import offsets_of
from batchloom.collate.fields import Field
from batchloom.collate.flat import EndToEnd
from batchloom.collate.options import field_name
from batchloom.collate.parts import Part, mapped
from batchloom.columns import tree
from batchloom.columns.arrays import host_view, own_tensor, upload
from batchloom.columns.gather import gather_lengths, row_blocks
from batchloom.columns.rows import ragged_columns


class Graphs(EndToEnd):
    """Join graphs, given as mappings, into one with no edge between them.

    Sequence fields are concatenated, and the rest stacked. The new field "batch" gives each node's graph, and "ptr"
    where each graph's nodes start.

    Args:
        nodes: The name of a field with one entry per node. By default "x", or else the first sequence field.
        edge_index: The name of the field that holds `[edges, 2]` node numbers within each graph. It comes out as
            `[2, edges]` numbers within the batch.

    >>> Graphs()([{"x": [6, 8], "edge_index": [[0, 1]]}, {"x": [7, 7, 7], "edge_index": [[2, 0]]}])["edge_index"]
    tensor([[0, 4],
            [1, 2]])
    """

    def __init__(self, nodes: str | None = None, edge_index: str = "edge_index") -> None:
        self.nodes = field_name("nodes", nodes)
        self.edge_index = field_name("edge_index", edge_index)

    @property
    def _named(self) -> tuple[str | None, ...]:
        return self.nodes or "x", self.edge_index

    def arrange(self, values: Tensor, lengths: np.ndarray) -> Tensor:
        return values

    def _node_field(self, graph: Any, sequences: Sequence[Any]) -> Any:
        if not isinstance(graph, Mapping):
            raise TypeError(f"Graphs takes mappings, not a {type(graph).__name__}. For PyG's Data, use PyG's collate.")
        if taken := {"batch", "ptr"} & set(graph):
            raise ValueError(f"Graphs adds the field {taken.pop()!r}, which the data has. Rename it.")
        guesses = (key for key in ("x", *sequences) if key in sequences and key != self.edge_index)
        nodes = self.nodes or next(guesses, None)
        if nodes not in sequences or self.edge_index not in sequences:
            raise ValueError(
                f"Graphs needs the sequence fields nodes={nodes!r} and edge_index={self.edge_index!r}, but the data's "
                f"are {list(sequences)}. Name the right ones, or use another collate."
            )
        return nodes

    def _refuse_edge_field(self, nodes: Any, lengths: Mapping[Any, Any]) -> None:
        """Refuse a guess of `nodes` that is as long as the edges, while another sequence field is not."""
        if nodes in self._named or self.edge_index not in lengths:
            return
        others = [key for key, each in lengths.items() if not np.array_equal(each, lengths[self.edge_index])]
        if others and nodes in lengths and nodes not in others:
            raise ValueError(
                f"Graphs would count the nodes in {nodes!r}, which has one entry per edge. "
                f"Name a field of the nodes, as in Graphs(nodes={others[0]!r})."
            )

    def find_sequences(self, fields: Mapping[tree.Path, Field]) -> set[tree.Path]:
        arrays = {path: field for path, field in fields.items() if field.is_array}
        named = {path for path in arrays if path[-1] in self._named}
        known = self.known_sequences
        if known is None:  # a field as long as the nodes or the edges belongs to them
            lengths = [arrays[path].lengths for path in named]
            known = frozenset(path for path, field in arrays.items() if field.lengths in lengths)
        return named | known | {path for path, field in arrays.items() if field.varies}

    def from_samples(self, samples: Sequence[Any], path: tree.Path) -> Part:
        values = tree.unzip(samples, path) if isinstance(samples[0], Mapping) else {}
        arrays = {key: field for key, items in values.items() if (field := Field(items, (*path, key))).is_array}
        # Not by what varies: among graphs of one size, only the fields of the edges do.
        known = [key for key in arrays if (*path, key) in (self.known_sequences or ()) and key != self.edge_index]
        sequences = [key for key in arrays if not known or key in (*known, *self._named)]
        nodes = self._node_field(samples[0], sequences)
        self._refuse_edge_field(nodes, {key: field.lengths for key, field in arrays.items() if field.varies})
        batch = EndToEnd.from_samples(self.replace(nodes=nodes), samples, path).value
        node_counts, edge_counts = np.array(arrays[nodes].lengths), np.array(arrays[self.edge_index].lengths)
        if batch[self.edge_index].shape == (0,):  # empty lists only
            batch = tree.rebuild(batch, {**batch, self.edge_index: batch[self.edge_index].long().view(0, 2)})
        self._check_edges(batch[self.edge_index], node_counts, edge_counts, 0)
        return Part(self._finish(batch, node_counts, edge_counts))

    def from_columns(self, data: Any, path: tree.Path) -> Part:
        columns = {place[0]: column for place, column in ragged_columns(data).items() if len(place) == 1}
        lengths = {key: column.row_lengths() for key, column in columns.items()}
        node_field = self._node_field(data, list(lengths))
        self._refuse_edge_field(node_field, lengths)
        nodes, edges, first = columns[node_field], columns[self.edge_index], 0
        for values, edge_counts in row_blocks(edges):
            node_counts = lengths[node_field][first : first + len(edge_counts)]
            self._check_edges(own_tensor(values), node_counts, edge_counts, first)
            first += len(edge_counts)
        read = super().from_columns(data, path).value
        return Part(mapped(self._finish, read, partial(gather_lengths, nodes), partial(gather_lengths, edges)))

    def _check_edges(self, edges: Tensor, node_counts: np.ndarray, edge_counts: np.ndarray, first: int) -> None:
        if edges.shape[1:] != (2,) or (len(edges) and (edges.is_floating_point() or edges.dtype == torch.bool)):
            raise ValueError(
                f"{self.edge_index!r} holds {edges.dtype} of shape [edges, {str(list(edges.shape[1:]))[1:]}. "
                "Give integers of shape [edges, 2]: for PyG's layout, that is edge_index.T."
            )
        if edges.is_meta or not len(edges):
            return
        pairs = edges.cpu().numpy()
        limits = node_counts.repeat(edge_counts)[:, None]
        outside = np.flatnonzero(((pairs < 0) | (pairs >= limits)).any(1))
        if outside.size:
            graph = edge_counts.cumsum().searchsorted(outside[0], "right")
            raise ValueError(
                f"Graph {first + graph} has {node_counts[graph]} nodes, but the edge {pairs[outside[0]].tolist()}. "
                "Number the nodes from 0 within each graph, and check that `nodes` names a field of the nodes."
            )

    def _finish(self, batch: Any, node_counts: np.ndarray, edge_counts: np.ndarray) -> Any:
        edges, ptr = batch[self.edge_index], offsets_of(node_counts)
        shifts, device = ptr[:-1].repeat(edge_counts), edges.device
        if (pairs := host_view(edges)) is not None:
            shifted = torch.from_numpy(np.add(pairs.T, shifts, order="C", dtype=np.int64, casting="unsafe"))
        else:
            shifted = (edges.T.long() + upload(shifts, device)).contiguous()
        graph_of_node = upload(np.arange(len(node_counts)).repeat(node_counts), device)
        added = {self.edge_index: shifted, "batch": graph_of_node, "ptr": upload(ptr, device)}
        return tree.rebuild(batch, {**batch, **added})
