"""`CausalLM`: batches that a causal language model of transformers reads rightly."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from batchloom._checks import flag, integer, optional_integer
from batchloom._options import is_built_in
from batchloom._spans import group_runs, offsets_of, positions, round_up
from batchloom.collate.base import BuiltIn, Part, Sizing
from batchloom.collate.causal_batches import CausalBatches, Sequences
from batchloom.collate.fields import Field, is_value
from batchloom.collate.labels import IGNORED
from batchloom.collate.sequences import Keep, check_keep
from batchloom.columns import tree
from batchloom.columns.arrays import cast, own_tensor
from batchloom.columns.column import Column, as_column, as_sequences
from batchloom.columns.gather import Selection, check_cast, layouts, row_blocks
from batchloom.columns.layout import Arrangement
from batchloom.columns.rows import Rows
from batchloom.columns.samples import concatenate
from batchloom.sampling.keys import scan_blocks

_MARKS = ("assistant_masks", "completion_mask")  # as chat templates and TRL name the tokens to learn
_PROBED_ROWS = 64
_COUNTED_TOKENS = 1 << 18


class CausalLM(BuiltIn):
    """Make batches for which `model(**batch)` is the loss of a transformers causal model over the rows, one by one.

    It reads the fields `input_ids` and `labels`, of any integer type. Without `labels`, the ids are the labels. A label
    of -100, as at a prompt, is not predicted. TRL's `seq_lengths` keeps the sequences within a row apart.

    A padded batch has `input_ids`, `labels` and `attention_mask`. A packed or folded one has several rows in a line. In
    place of the mask, it has what keeps them apart under eager, sdpa and flash attention: `position_ids`, `seq_idx`,
    `use_cache=False`, `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k`. `seq_idx` is the number of
    each position's row in the batch, and -1 at padding.

    Args:
        pad_id: The id at padding. Any that the model knows will do, since no real position attends to it.
        max_length: Keeps at most so many tokens of each row.
        keep: Which end of a row `max_length` keeps.
        round_to: Rounds the width of a batch up to a multiple of this.
        packed: Whether rows lie end to end. By default they do under `Packing`, in its packs. With True, any other
            strategy's batch becomes one line.
        fold: Lays the rows of any batch into as few lines as best fit finds, each as wide as the longest row. Under
            `Packing`, a batch whose packs are smaller than that stays packed.
        learn: The name of a field of 0 and 1, such as "assistant_masks". Only the tokens with a 1 are predicted.

    >>> CausalLM()([{"input_ids": [5, 6]}, {"input_ids": [7]}])["labels"].tolist()
    [[5, 6], [7, -100]]
    >>> CausalLM(packed=True)([{"input_ids": [5, 6]}, {"input_ids": [7]}])["labels"].tolist()
    [[-100, 6, -100]]
    >>> CausalLM(fold=True)([{"input_ids": [5]}, {"input_ids": [6, 7]}, {"input_ids": [8]}])["seq_idx"].tolist()
    [[1, 1], [0, 2]]
    """

    _pack_length: int | None = None

    def __init__(
        self,
        pad_id: int = 0,
        *,
        max_length: int | None = None,
        keep: Keep = "start",
        round_to: int | None = None,
        packed: bool | None = None,
        fold: bool = False,
        learn: str | None = None,
    ) -> None:
        if pad_id is None:
            raise TypeError("pad_id is None, as from a tokenizer without a pad token. Leave it out: any id will do.")
        self.pad_id = integer("pad_id", pad_id, 0)
        self.max_length = optional_integer("max_length", max_length)
        self.keep = check_keep(keep)
        self.round_to = optional_integer("round_to", round_to)
        self.packed = None if packed is None else flag("packed", packed)
        self.fold = flag("fold", fold)
        if self.fold and self.packed is not None:
            raise ValueError(f"fold=True and packed={packed} each say where the rows lie. Leave packed out.")
        if learn is not None and not isinstance(learn, str):
            raise TypeError(f"learn is {learn!r:.40}. Give the name of a field, such as 'assistant_masks'.")
        self.learn = learn

    @property
    def _arrangement(self) -> Arrangement:
        # No model takes a width of 0.
        padded = Arrangement("padded", self.round_to, self.max_length, least=1, keep_end=self.keep == "end")
        padded = padded._replace(pack_length=self._pack_length or 0)
        if self.fold or self._pack_length is not None:
            return padded._replace(form="folded" if self.fold else "packed")
        return padded._replace(form="joined") if self.packed else padded

    @property
    def sizing(self) -> Sizing:
        # Folded batches are planned as padded ones, which they never exceed.
        padded = not self.packed and self._pack_length is None
        fold_sizes = self._arrangement.sizes if self.fold else None
        round_to = self.round_to if padded else None  # else only whole lines are rounded
        return Sizing(
            padded,
            (0,),
            self.max_length,
            round_to,
            blank_first=True,
            keep_end=self.keep == "end",
            fold_sizes=fold_sizes,
        )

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

    def reads(self, names: Sequence[Any]) -> Sequence[Any] | None:
        read = {*self._names(names, ()).values(), "seq_lengths", "attention_mask", *_MARKS}
        return [name for name in names if name in read] if is_built_in(type(self)) else None

    def _names(self, fields: Any, path: tree.Path) -> dict[str, Any]:
        """Return the fields with an entry for each token, by what `CausalBatches` calls them."""
        if "input_ids" not in fields:
            raise ValueError(
                f"CausalLM needs the field 'input_ids', but the fields of {tree.name(path)} are {list(fields)}. "
                "Tokenize the text, or rename the field of the tokens."
            )
        if self.learn is not None and self.learn not in fields:
            raise ValueError(
                f"learn is {self.learn!r}, but the fields of {tree.name(path)} are {list(fields)}. Name one of them. "
                "Under transformers' Trainer, set remove_unused_columns=False, or it drops that field."
            )
        names = {"input_ids": "input_ids", "labels": "labels", "learn": self.learn}
        return {role: name for role, name in names.items() if name is not None and name in fields}

    def _tokens(self, fields: Mapping[Any, Any] | None, bare: Any, path: tree.Path) -> dict[str, tuple[Any, tree.Path]]:
        """Return each of these fields and its path. Data without fields is the ids."""
        names = self._names(fields or ["input_ids"], path)
        return {role: (bare, path) if fields is None else (fields[name], (*path, name)) for role, name in names.items()}

    def split(self, samples: Sequence[Any], path: tree.Path = ()) -> dict[tree.Path, Field]:
        tokens = self._tokens(None if is_value(samples) else tree.unzip(samples, path), samples, path)
        return {place: Field(items, place) for items, place in tokens.values()}

    def count_labels(self, dataset: Any) -> np.ndarray:
        """Count them in batches of one line, which have no padding."""
        line = CausalLM(max_length=self.max_length, keep=self.keep, packed=True, learn=self.learn).in_place_of(self)

        def counts(batch: Mapping[str, Tensor], lengths: Any) -> np.ndarray:
            counted = offsets_of(batch["labels"][0].ne(IGNORED).cpu().numpy())
            return np.diff(counted[offsets_of(self._arrangement.kept(np.asarray(lengths)))])

        def in_samples(samples: list[Any], rows: list[int]) -> np.ndarray:
            return counts(line(samples), next(iter(line.split(samples).values())).lengths)

        if not isinstance(dataset, Rows):
            return np.concatenate(scan_blocks(dataset, in_samples))
        ids, _ = self._tokens(tree.fields(dataset.data), dataset.data, ())["input_ids"]
        lengths = _token_column(ids, ()).row_lengths()
        bounds = np.array(group_runs(offsets_of(lengths), _COUNTED_TOKENS))
        batches = line.reader(dataset.data)(Selection(np.arange(len(lengths)), bounds))
        return np.concatenate(list(map(counts, batches, np.split(lengths, bounds[1:-1]))))

    def from_samples(self, samples: Sequence[Any], path: tree.Path) -> Part:
        given = None if is_value(samples) else tree.unzip(samples, path)
        fields = {role: Field(*each) for role, each in self._tokens(given, samples, path).items()}
        for field in fields.values():
            _check_rank(field.rank if field.is_array else 0, field.where)
        lengths = np.array(fields["input_ids"].lengths)
        for field in list(fields.values())[1:]:
            _check_lengths(lengths, np.array(field.lengths), field.path, "Sample")
        kept = self._arrangement.kept(lengths)
        self._check_fit(kept)
        self._check_rows(given or {})
        listed: list[Any] = [[] if item is None else item for item in (given or {}).get("seq_lengths", ())]
        sequences = self._sequences(_numbers(listed, waits=True) if listed else None, lengths)
        parts = {role: [self._joined(field)] for role, field in fields.items()}
        batches = CausalBatches(parts, self.pad_id, self._arrangement.form == "padded")
        layout, starts = self._arrangement.place(lengths), kept.cumsum() - kept
        if layout.skipped is not None:  # what it skips was never joined
            starts -= layout.skipped
        return Part(next(batches(dict.fromkeys(parts, starts), layout, sequences)))

    def _joined(self, field: Field) -> Tensor:
        items = field.items if self.max_length is None else list(map(itemgetter(self._arrangement.cut), field.items))
        return cast(concatenate(items, field.where)[0], torch.int64, field.where)

    def from_columns(self, data: Any, path: tree.Path) -> Part:
        given, arrangement = tree.fields(data), self._arrangement
        tokens = self._tokens(given, data, path)
        columns = {role: _token_column(*each) for role, each in tokens.items()}
        lengths = columns["input_ids"].row_lengths()
        for role, (_, place) in tokens.items():
            _check_lengths(lengths, columns[role].row_lengths(), place, "Row")
            check_cast(columns[role], torch.int64, tree.name(place))
        self._check_fit(arrangement.kept(lengths))
        others = {name: leaf for name, leaf in (given or {}).items() if _is_readable(leaf)}
        probed = range(0, len(lengths), len(lengths) // _PROBED_ROWS + 1)
        checked = others.keys() & {"attention_mask", "labels", self.learn, *_MARKS}
        self._check_rows({name: [as_column(others[name]).row(row).cpu() for row in probed] for name in checked})
        sequences = self._sequences(_all_numbers(others.get("seq_lengths")), lengths)

        def stretches(selection: Selection) -> Iterator[Iterator[dict[str, Any]]]:
            parts = {role: column.parts for role, column in columns.items()}
            batches = CausalBatches(parts, self.pad_id, arrangement.form == "padded")
            for stretch, _, layout in layouts(columns["input_ids"], selection, arrangement):
                starts = {role: column.checked_spans(stretch.order)[0] for role, column in columns.items()}
                yield batches(starts, layout, None if sequences is None else sequences.of(stretch.order))

        return Part(lambda selection: chain.from_iterable(stretches(selection)))

    def _sequences(self, given: tuple[np.ndarray, np.ndarray] | None, lengths: np.ndarray) -> Sequences | None:
        """Return the sequences that the values and counts of `seq_lengths` describe, if any row holds several."""
        if given is None:
            return None
        values, counts = given
        firsts, whole = offsets_of(counts), values.astype(np.int64)
        totals, faults = (np.diff(offsets_of(each)[firsts]) for each in (whole, (whole != values) | (whole < 0)))
        if (odd := (counts > 0) & ((totals != lengths) | (faults > 0))).any():
            self.warn_once(
                "seq_lengths does not add up to the length of input_ids in some rows, so each of these counts as one "
                "sequence. If Packing has cut them, raise pack_length. If the field means something else, rename it."
            )
        single, counts = odd | (counts == 0), counts.copy()
        kept, counts[single] = whole[~single.repeat(counts)], 1
        pieces = lengths.repeat(counts)
        pieces[~single.repeat(counts)] = kept
        return Sequences(offsets_of(counts), pieces) if counts.max() > 1 else None

    def _check_fit(self, lengths: np.ndarray) -> None:
        if self._pack_length is not None and lengths.max() > self._pack_length:
            raise ValueError(
                f"A row has {lengths.max()} tokens, so it cannot fit in packs of {self._pack_length}. "
                f"Raise pack_length, or cut the rows with CausalLM(max_length={self._pack_length})."
            )

    def _check_rows(self, rows: Mapping[Any, Sequence[Any]]) -> None:
        """Look at the masks among the fields of some rows, unless that would wait for a device."""
        ends = [mask[end] for mask in rows.get("attention_mask", ()) if _on_host(mask) and len(mask) for end in (0, -1)]
        if not all(ends):  # a tokenizer's mask says nothing new, unless the tokenizer has padded
            self.warn_once(
                "attention_mask shows that the rows are padded already. CausalLM ignores it, so the model would attend "
                "to that padding and may learn it. Tokenize with padding=False."
            )
        if self.learn is not None:
            marks, _ = _numbers(rows.get(self.learn)) or (np.zeros(0), None)
            if (odd := marks[(marks != 0) & (marks != 1)]).size:
                raise ValueError(f"learn names {self.learn!r}, which holds {odd[0]}. Name a field of 0 and 1.")
            return
        for name in _MARKS:
            message = (
                f"{name} leaves out tokens, such as a prompt's, but the model is trained on them. To train on the "
                f"marked tokens only, give CausalLM(learn={name!r}). To train on all, remove that field."
            )
            if name in rows and _learns_unmarked(rows[name], rows.get("labels")):
                self.warn_once(message)


def _on_host(row: Any) -> bool:
    return row.is_cpu and row.ndim == 1 if isinstance(row, Tensor) else isinstance(row, list | np.ndarray)


def _is_readable(leaf: Any) -> bool:
    is_column = isinstance(leaf, Column | Tensor | np.ndarray)
    return is_column and as_column(leaf).kind != "text" and as_column(leaf).device.type != "meta"


def _numbers(rows: Sequence[Any] | None, waits: bool = False) -> tuple[np.ndarray, np.ndarray] | None:
    """Return rows of numbers end to end, and their lengths, or else None. Only if it `waits` does it read a device."""
    if rows is not None and (Field(rows, ()).is_array if waits else _on_host(rows[0])):
        with suppress(ValueError, TypeError):
            values, lengths = concatenate(rows, "A mask")
            return (values.cpu().double().numpy(), lengths) if values.ndim == 1 else None
    return None


def _all_numbers(leaf: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """Like `_numbers`, for a column."""
    if leaf is None or not (column := as_sequences(as_column(leaf))).ragged or column.features:
        return None
    blocks = [own_tensor(values).cpu().double().numpy() for values, _ in row_blocks(column)]
    return np.concatenate(blocks), column.row_lengths()


def _learns_unmarked(marks: Sequence[Any], labels: Sequence[Any] | None) -> bool:
    """Whether a token that is marked with 0 is predicted, which the first of a row never is."""
    if (found := _numbers(marks)) is None:
        return False
    unmarked = (found[0] == 0) & (positions(0, found[1]) > 0)
    if labels is None or not unmarked.any():
        return bool(unmarked.any())
    given = _numbers(labels)
    return given is not None and np.array_equal(given[1], found[1]) and bool((given[0][unmarked] != IGNORED).any())


def _token_column(leaf: Any, path: tree.Path) -> Column:
    column = as_sequences(as_column(leaf, tree.name(path)))
    _check_rank(1 + len(column.features) if column.ragged else 0, tree.name(path))
    return column


def _check_rank(rank: int, where: str) -> None:
    if rank != 1:
        fix = "Tokenize without return_tensors." if rank else "Tokenize it or, if it holds classes, leave it out."
        raise ValueError(f"CausalLM needs one sequence of token ids in each row of {where}, not {rank} axes. {fix}")


def _check_lengths(ids: np.ndarray, others: np.ndarray, path: tree.Path, noun: str) -> None:
    if (unequal := np.flatnonzero(ids != others)).size:
        row, fix = unequal[0], "Give a 0 or a 1 for each id."
        if path[-1] == "labels":
            fix = "Give one label for each id, and -100 where there is none to learn. The model shifts them itself."
        raise ValueError(f"{noun} {row} has {ids[row]} input_ids, but {others[row]} {path[-1]}. {fix}")
