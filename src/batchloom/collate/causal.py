"""`CausalLM`: batches that a causal language model of transformers reads rightly."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from batchloom._checks import flag, integer, optional_integer
from batchloom._spans import round_up
from batchloom.collate.base import BuiltIn, Part, Sizing, mapped
from batchloom.collate.fields import Field, is_value
from batchloom.collate.labels import IGNORED, count_labels
from batchloom.collate.pack import pack_positions, pack_values, places
from batchloom.collate.pad import Pad
from batchloom.collate.sequences import converting, fill_value
from batchloom.columns import tree
from batchloom.columns.arrays import cast, upload
from batchloom.columns.column import Column, View, as_column, as_sequences
from batchloom.columns.gather import gather_flat, gather_lengths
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
        if self._pads:
            padded, (mask,) = self._pad(self.pad_id, "mask").join_field(ids)
            return Part(self._padded_batch(padded, self._pad(IGNORED).join_field(labels).value, mask.value))
        joined = [concatenate([item[: self.max_length] for item in field.items], field.where) for field in fields]
        values = [cast(each, torch.int64, field.where) for (each, _), field in zip(joined, fields, strict=True)]
        lengths = joined[0][1]
        self._check_fit(lengths)
        return Part(self._packed_batch(lengths, *values))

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
        if self._pads:
            read_ids, (mask,) = self._pad(self.pad_id, "mask").read_column(*columns[0])
            read_labels = self._pad(IGNORED).read_column(*columns[-1]).value
            return Part(mapped(self._padded_batch, read_ids, read_labels, mask.value))
        kept = _Cut(ids, self.max_length)
        self._check_fit(kept.row_lengths())
        readers = [
            converting(partial(gather_flat, _Cut(column, self.max_length)), column, torch.int64, place)
            for column, place in columns
        ]
        return Part(mapped(self._packed_batch, partial(gather_lengths, kept), *readers))

    def _pad(self, val: int, mask: str | None = None) -> Pad:
        return Pad(val, torch.int64, self.round_to, max_length=self.max_length, mask=mask)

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

    def _padded_batch(self, ids: Tensor, labels: Tensor, mask: Tensor) -> dict[str, Any]:
        if not ids.shape[1]:  # all rows are empty, and no model takes a width of 0
            shape = (len(ids), self.round_to or 1)
            ids, labels, mask = (ids.new_full(shape, val) for val in (self.pad_id, IGNORED, 0))
        return {"input_ids": ids, "labels": labels, "attention_mask": mask.long()}

    def _packed_batch(self, lengths: np.ndarray, ids: Tensor, labels: Tensor | None = None) -> dict[str, Any]:
        width = self._pack_length or round_up(max(1, len(ids)), self.round_to)
        starts, cuts = places(lengths, width)
        # Flash attention reads all lines as one. The padding at the end of each is a sequence like any other there.
        line_ends = np.arange(len(cuts)) * width
        bounds = np.unique(np.concatenate([starts, starts + lengths, line_ends])).astype(np.int32)
        longest = int(np.diff(bounds).max())
        pad_id, ignored = (fill_value(val, torch.int64, "CausalLM") for val in (self.pad_id, IGNORED))
        # A full batch is laid out in place, so the labels need values of their own.
        labels = pack_values(ids.clone() if labels is None else labels, lengths, width, ignored, blank_first=True)
        return {
            "input_ids": pack_values(ids, lengths, width, pad_id),
            "labels": labels,
            "position_ids": upload(pack_positions(lengths, width), ids.device),
            "cu_seq_lens_q": upload(bounds, ids.device),
            "cu_seq_lens_k": upload(bounds.copy(), ids.device),
            "max_length_q": longest,
            "max_length_k": longest,
            "use_cache": False,  # with a cache, transformers does not look for rows in position_ids
        }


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


class _Cut(View):
    """A view of a ragged column that keeps the start of each row."""

    def __init__(self, column: Column, max_length: int | None) -> None:
        super().__init__(column)
        self._max_length = max_length

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts, lengths = self.viewed.locate(rows)
        return starts, lengths if self._max_length is None else np.minimum(lengths, self._max_length)
