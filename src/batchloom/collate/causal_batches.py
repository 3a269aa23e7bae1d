"""The fields of `CausalLM`'s batches, from tokens and their layout. Columns and samples both come here."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from batchloom._spans import offsets_of, positions
from batchloom.collate.labels import IGNORED
from batchloom.collate.sequences import fill_value
from batchloom.columns import tree
from batchloom.columns.arrays import Array
from batchloom.columns.copier import Copier, Numberer, finish_together, spans_of
from batchloom.columns.layout import Chunk, Layout, cut


class Sequences(NamedTuple):
    """The sequences within rows: row `i` holds those of `lengths[offsets[i]:offsets[i + 1]]`."""

    offsets: np.ndarray
    lengths: np.ndarray

    def of(self, rows: np.ndarray) -> "Sequences":
        firsts, counts = spans_of(self.offsets, rows)
        return Sequences(offsets_of(counts), self.lengths[positions(firsts, counts)])


class CausalBatches:
    """Makes batches, for one pass, from the parts of "input_ids" and, if given, of "labels" and "learn".

    A batch needs one copy to a device. If it is `padded`, it has a mask, unless a line holds several sequences.
    """

    def __init__(self, parts: Mapping[str, Sequence[Array]], pad_id: int, padded: bool) -> None:
        fills, parts = {"input_ids": pad_id, "labels": IGNORED, "learn": 0}, {"labels": parts["input_ids"], **parts}
        self._copiers = {
            name: Copier(parts[name], fill_value(val, torch.int64, "CausalLM"))
            for name, val in fills.items()
            if name in parts
        }
        devices = [copier.device for copier in self._copiers.values()]
        self._device = next((device for device in devices if device.type != "cpu"), devices[0])
        self._padded = padded

    def __call__(
        self, starts: Mapping[str, np.ndarray], layout: Layout, sequences: Sequences | None
    ) -> Iterator[dict[str, Any]]:
        """Yield the batches of the rows that begin at `starts`."""
        starts, may_differ = {"labels": starts["input_ids"], **starts}, self._padded and sequences is not None
        if sequences is not None:
            counts = np.diff(sequences.offsets)
            starts = {name: each.repeat(counts) for name, each in starts.items()}
            layout = layout.split(counts, sequences.lengths)
        if layout.skipped is not None:
            starts = {name: each + layout.skipped for name, each in starts.items()}
        together = not may_differ and all(copier.on_host for copier in self._copiers.values())
        numbers = layout.row_numbers(1)
        for chunk in layout.chunks(8 if together else None):
            own = {name: each[chunk.rows] for name, each in starts.items()}
            if self._padded and not (may_differ and (chunk.targets % chunk.shapes[0][1])[chunk.lengths > 0].any()):
                yield from tree.rebuild_each({}, self._with_mask(chunk, own))
            else:
                yield from tree.rebuild_each({}, self._in_lines(chunk, own, numbers[chunk.rows]))

    def _with_mask(self, chunk: Chunk, starts: Mapping[str, np.ndarray]) -> dict[str, Iterable[Any]]:
        mask = Numberer(rising=False).lay_out(np.ones_like(chunk.lengths), chunk.lengths, chunk.targets, chunk.total)
        fields = self._fields(chunk, starts, 0, {"attention_mask": mask})
        return {name: cut(field, chunk.shapes) for name, field in fields.items()}

    def _in_lines(
        self, chunk: Chunk, starts: Mapping[str, np.ndarray], numbers: np.ndarray
    ) -> dict[str, Iterable[Any]]:
        spans = chunk.lengths, chunk.targets, chunk.total
        places = Numberer(rising=True).lay_out(np.zeros_like(numbers), *spans)
        rows = Numberer(rising=False).lay_out(numbers, *spans).astype(np.int32)
        rows -= 1  # the kernels of state-space models take a negative number for padding
        edges, counts, longest = chunk.edges()
        # A row's first token would be predicted from the row before.
        beside = {"position_ids": places, "seq_idx": rows, "edges": edges}
        fields = self._fields(chunk, starts, np.minimum(chunk.lengths, 1), beside)
        bounds, sizes = fields.pop("edges"), [[count] for count in counts]
        return {
            **{name: cut(field, chunk.shapes) for name, field in fields.items()},
            "cu_seq_lens_q": cut(bounds, sizes),
            "cu_seq_lens_k": cut(bounds.clone(), sizes),
            "max_length_q": longest,
            "max_length_k": longest,
            "use_cache": repeat(False),  # with a cache, transformers does not look for rows in position_ids
        }

    def _fields(
        self,
        chunk: Chunk,
        starts: Mapping[str, np.ndarray],
        unlabelled: np.ndarray | int,
        beside: dict[str, np.ndarray],
    ) -> dict[str, torch.Tensor]:
        """Return the ids, the labels without so many at the start of each row, and what goes `beside` them."""
        staged = {}
        for name, copier in self._copiers.items():
            spans = starts[name], chunk.lengths, chunk.targets
            if name == "labels":
                spans = spans[0] + unlabelled, spans[1] - unlabelled, spans[2] + unlabelled
            staged[name] = copier.staged(*spans, chunk.total)
        fields = finish_together(staged, beside, self._device)
        if "learn" in fields:
            fields["labels"].masked_fill_(fields.pop("learn") == 0, IGNORED)
        return fields
