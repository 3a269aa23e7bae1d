"""`CausalLM`: batches that a causal language model of transformers reads rightly."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from batchloom._checks import flag, integer, optional_integer
from batchloom._spans import round_up
from batchloom.collate.base import BuiltIn, Part, Sizing
from batchloom.collate.fields import Field, is_value
from batchloom.collate.labels import IGNORED, count_labels
from batchloom.collate.sequences import fill_value
from batchloom.columns import tree
from batchloom.columns.arrays import Array, cast
from batchloom.columns.column import Column, as_column, as_sequences
from batchloom.columns.copier import Copier, Numberer, finish_together
from batchloom.columns.gather import Selection, check_cast, layouts
from batchloom.columns.layout import Arrangement, Layout, cut
from batchloom.columns.rows import Rows
from batchloom.columns.samples import concatenate

_MASKS_PROBED = 64


class CausalLM(BuiltIn):
    """Make batches for which `model(**batch)` is the loss of a transformers causal model over the rows, one by one.

    It reads the fields `input_ids` and `labels`, of any integer type, and leaves out all others. Without `labels`, the
    ids are the labels. A label of -100, as at a prompt, is not predicted.

    A padded batch has `input_ids`, `labels` and `attention_mask`. A packed one has its rows end to end. In place of the
    mask, it has what keeps the rows apart under eager, sdpa and flash attention: `position_ids`, `use_cache=False`,
    `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k`.

    Args:
        pad_id: The id at padding. Any that the model knows will do, since no real position attends to it.
        max_length: Keeps at most so many tokens, from the start of each row.
        round_to: Rounds the width of a batch up to a multiple of this.
        packed: Whether rows lie end to end. By default they do under `Packing`, in its packs. With True, any other
            strategy's batch becomes one line.

    >>> CausalLM()([{"input_ids": [5, 6]}, {"input_ids": [7]}])["labels"].tolist()
    [[5, 6], [7, -100]]
    >>> CausalLM(packed=True)([{"input_ids": [5, 6]}, {"input_ids": [7]}])["labels"].tolist()
    [[-100, 6, -100]]
    """

    _pack_length: int | None = None

    def __init__(
        self,
        pad_id: int = 0,
        *,
        max_length: int | None = None,
        round_to: int | None = None,
        packed: bool | None = None,
    ) -> None:
        if pad_id is None:
            raise TypeError("pad_id is None, as from a tokenizer without a pad token. Leave it out: any id will do.")
        self.pad_id = integer("pad_id", pad_id, 0)
        self.max_length = optional_integer("max_length", max_length)
        self.round_to = optional_integer("round_to", round_to)
        self.packed = None if packed is None else flag("packed", packed)

    @property
    def _pads(self) -> bool:
        return not self.packed and self._pack_length is None

    @property
    def _arrangement(self) -> Arrangement:
        # No model takes a width of 0.
        padded = Arrangement("padded", self.round_to, self.max_length, least=1)
        if self._pack_length is not None:
            return padded._replace(form="packed", pack_length=self._pack_length)
        return padded._replace(form="joined") if self.packed else padded

    @property
    def sizing(self) -> Sizing:
        round_to = self.round_to if self._pads else None  # else only whole lines are rounded
        return Sizing(self._pads, axes=(0,), max_length=self.max_length, round_to=round_to, blank_first=True)

    def with_pack_length(self, length: int | None) -> Self:
        if length is not None and self.packed is False:
            raise ValueError(
                "Packing fills packs, but CausalLM(packed=False) would pad each row on its own. "
                "Leave packed out, or choose a strategy for padding, such as TokenBudget."
            )
        if length is not None and length != round_up(length, self.round_to):
            raise ValueError(
                f"Packing plans packs of {length}, which is no multiple of round_to={self.round_to}. "
                "Leave round_to out, or change pack_length."
            )
        return self.replace(_pack_length=length)

    def count_labels(self, dataset: Any) -> np.ndarray:
        data = dataset.data if isinstance(dataset, Rows) else dataset[0]
        name = "labels" if isinstance(data, Mapping) and "labels" in data else "input_ids"
        return count_labels(dataset, name if isinstance(data, Mapping) else None, slice(1, self.max_length))

    def split(self, samples: Sequence[Any], path: tree.Path = ()) -> dict[tree.Path, Field]:
        if is_value(samples):
            return {path: Field(samples, path)}
        fields = tree.unzip(samples, path)
        return {(*path, name): Field(fields[name], (*path, name)) for name in _names(fields, path)}

    def from_samples(self, samples: Sequence[Any], path: tree.Path) -> Part:
        fields = list(self.split(samples, path).values())
        for field in fields:
            _check_rank(field.rank if field.is_array else 0, field.where)
        ids, labels = fields[0], fields[-1]
        _check_lengths(np.array(ids.lengths), np.array(labels.lengths), "Sample")
        if isinstance(samples[0], Mapping):
            self._check_masks([sample.get("attention_mask") for sample in samples])
        values, lengths = zip(*(_joined(field, self.max_length) for field in fields), strict=True)
        self._check_fit(kept := lengths[0])
        copiers, starts = self._copiers([[each] for each in values]), [kept.cumsum() - kept]
        return Part(next(self._batches(copiers, starts, self._arrangement.place(kept))))

    def from_columns(self, data: Any, path: tree.Path) -> Part:
        fields = tree.fields(data)
        leaves = {path: data} if fields is None else {(*path, name): fields[name] for name in _names(fields, path)}
        columns = [(_token_column(leaf, tree.name(place)), place) for place, leaf in leaves.items()]
        ids, labels = columns[0][0], columns[-1][0]
        if labels is not ids:
            _check_lengths(ids.row_lengths(), labels.row_lengths(), "Row")
        if fields is not None and "attention_mask" in fields:
            masks = as_column(fields["attention_mask"])
            self._check_masks([masks.row(row) for row in range(0, len(masks), len(masks) // _MASKS_PROBED + 1)])
        self._check_fit(self._arrangement.kept(ids.row_lengths()))
        for column, place in columns:
            check_cast(column, torch.int64, tree.name(place))

        def read(selection: Selection) -> Iterator[dict[str, Any]]:
            copiers = self._copiers([column.parts for column, _ in columns])
            return chain.from_iterable(
                self._batches(
                    copiers, [starts, *(each.checked_spans(stretch.order)[0] for each, _ in columns[1:])], layout
                )
                for stretch, starts, layout in layouts(ids, selection, self._arrangement)
            )

        return Part(read)

    def _check_fit(self, lengths: np.ndarray) -> None:
        if self._pack_length is not None and lengths.max() > self._pack_length:
            raise ValueError(
                f"A row has {lengths.max()} tokens, so it cannot fit in packs of {self._pack_length}. "
                f"Raise pack_length, or cut the rows with CausalLM(max_length={self._pack_length})."
            )

    def _check_masks(self, masks: Sequence[Any]) -> None:
        """A tokenizer's mask says nothing new, unless the tokenizer has padded."""
        ends = [mask[end] for mask in masks if _on_host(mask) and len(mask) for end in (0, -1)]
        if not all(ends):
            self.warn_once(
                "attention_mask shows that the rows are padded already. CausalLM ignores it, so the model would attend "
                "to that padding and may learn it. Tokenize with padding=False."
            )

    def _copiers(self, parts: Sequence[Sequence[Array]]) -> tuple[Copier, Copier]:
        """Return the copiers of the ids and of the labels, which may have the same parts."""
        pad_id, ignored = (fill_value(val, torch.int64, "CausalLM") for val in (self.pad_id, IGNORED))
        return Copier(parts[0], pad_id), Copier(parts[-1], ignored)

    def _batches(self, copiers: Sequence[Copier], starts: list[np.ndarray], layout: Layout) -> Iterator[dict[str, Any]]:
        """Yield the batches of the ids and the labels, whose rows begin at `starts`."""
        ids, labels = copiers
        device = ids.device if ids.device.type != "cpu" else labels.device
        for chunk in layout.chunks(8 if ids.on_host and labels.on_host else None):
            rows, shapes, lengths, targets, total = chunk
            # In a line, a row's first token would be predicted from the row before.
            first = 0 if self._pads else np.minimum(lengths, 1)
            staged = {
                "input_ids": ids.staged(starts[0][rows], lengths, targets, total),
                "labels": labels.staged(starts[-1][rows] + first, lengths - first, targets + first, total),
            }
            if self._pads:
                mask = Numberer(rising=False).lay_out(np.ones_like(lengths), lengths, targets, total)
                fields = finish_together(staged, {"attention_mask": mask}, device)
                yield from tree.rebuild_each({}, {name: cut(field, shapes) for name, field in fields.items()})
                continue
            places = Numberer(rising=True).lay_out(np.zeros_like(lengths), lengths, targets, total)
            edges, counts, longest = chunk.edges()
            fields = finish_together(staged, {"position_ids": places, "edges": edges}, device)
            bounds, sizes = fields.pop("edges"), [[count] for count in counts]
            each: dict[str, Iterable[Any]] = {name: cut(field, shapes) for name, field in fields.items()}
            each |= {"cu_seq_lens_q": cut(bounds, sizes), "cu_seq_lens_k": cut(bounds.clone(), sizes)}
            # With a cache, transformers does not look for rows in position_ids.
            each |= {"max_length_q": longest, "max_length_k": longest, "use_cache": repeat(False)}
            yield from tree.rebuild_each({}, each)


def _joined(field: Field, max_length: int | None) -> tuple[Tensor, np.ndarray]:
    items = field.items if max_length is None else [item[:max_length] for item in field.items]
    values, lengths = concatenate(items, field.where)
    return cast(values, torch.int64, field.where), lengths


def _on_host(mask: Any) -> bool:
    return mask.is_cpu and mask.ndim == 1 if isinstance(mask, Tensor) else isinstance(mask, list | np.ndarray)


def _names(fields: Mapping[Any, Any], path: tree.Path) -> list[str]:
    """Return the fields to read: the ids, and the labels if there are any."""
    if "input_ids" not in fields:
        raise ValueError(
            f"CausalLM needs the field 'input_ids', but the fields of {tree.name(path)} are {list(fields)}. "
            "Tokenize the text, or rename the field of the tokens."
        )
    return [name for name in ("input_ids", "labels") if name in fields]


def _token_column(leaf: Any, where: str) -> Column:
    column = as_sequences(as_column(leaf, where))
    _check_rank(1 + len(column.features) if column.ragged else 0, where)
    return column


def _check_rank(rank: int, where: str) -> None:
    if rank != 1:
        fix = "Tokenize without return_tensors." if rank else "Tokenize it or, if it holds classes, leave it out."
        raise ValueError(f"CausalLM needs one sequence of token ids in each row of {where}, not {rank} axes. {fix}")


def _check_lengths(ids: np.ndarray, labels: np.ndarray, noun: str) -> None:
    if (unequal := np.flatnonzero(ids != labels)).size:
        row = unequal[0]
        raise ValueError(
            f"{noun} {row} has {ids[row]} input_ids, but {labels[row]} labels. Give one label for each id, and -100 "
            "where there is none to learn. The model shifts them itself."
        )
