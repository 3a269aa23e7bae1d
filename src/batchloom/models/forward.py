"""What takes the place of a model's `forward`: the body folds its calls, and the head says what it will read."""

import copy
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from batchloom.collate.labels import IGNORED
from batchloom.models.lines import Lines, Marks, arrange, cost, spans

Arguments = dict[str, Any]

ATTENTIONS = ("sdpa", "eager")  # those that take a mask with a row for each query
SLIDES = {"full_attention": False, "sliding_attention": True}  # by the type of layer
_PER_POSITION = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids")
_SETTINGS = ("attention_mask", "num_items_in_batch", "output_hidden_states")
# Folding must leave at most this share of the work, or moving the positions would cost what it saves.
_WORTHWHILE = 0.85
# The positions that the running head will read. A body's arguments do not say, since the labels stay with the head.
_READ: ContextVar[Tensor | None] = ContextVar("read", default=None)


class Form(NamedTuple):
    """What a model does with a padding mask. Folding hands it ready masks, so it has to do the same."""

    causal: bool
    # By how much the reach of a sliding window falls short of `config.sliding_window`. None without a window.
    window_edge: int | None
    by_layer: bool  # it takes a dict of masks by the type of layer
    plain_cache: bool  # its cache holds one key and one value for each position, and nothing else


class Forward:
    """Stands in for one module's `forward`. Unlike a closure, it follows the module into copies and pickles."""

    def __init__(self, module: PreTrainedModel) -> None:
        self.module: Any = module
        self._earlier = vars(module).get("forward")  # Accelerate, for one, replaces it too
        parameters = inspect.signature(module.forward).parameters.values()
        self._names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    @property
    def original(self) -> Callable[..., Any]:
        return self._earlier or type(self.module).forward.__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:  # transformers' Trainer and `generate` choose their arguments by it
        return inspect.signature(self.original)

    @property
    def __code__(self) -> Any:  # `torch.export` reads it
        return type(self.module).forward.__code__

    @property
    def config(self) -> Any:
        return self.module.config.get_text_config()

    def install(self) -> None:
        self.module.forward = self
        self.module._replicate_for_data_parallel = self.replicate

    def replicate(self) -> PreTrainedModel:
        """Serve `nn.DataParallel`, whose replicas would otherwise all run the first device's weights."""
        twin = copy.copy(self)
        twin.module = type(self.module)._replicate_for_data_parallel(self.module)
        twin.install()
        return twin.module

    def _padded_call(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments | None:
        """Return the given arguments by name, if the call has a padding mask and wants nothing that folding lacks."""
        named = dict(zip(self._names, args, strict=False))
        if len(named) < len(args) or any(name in kwargs for name in named):
            return None  # the original says what is wrong
        given = {name: value for name, value in {**named, **kwargs}.items() if value is not None}
        mask, config = given.get("attention_mask"), self.config
        if not isinstance(mask, Tensor) or mask.ndim != 2 or not mask.numel():
            return None
        if ("input_ids" in given) == ("inputs_embeds" in given) or given.get("use_cache") or "is_causal" in given:
            return None
        if given.get("output_attentions", config.output_attentions) or config._attn_implementation not in ATTENTIONS:
            return None
        # A traced graph would keep one batch's layout for good.
        return None if torch.jit.is_tracing() or torch.compiler.is_exporting() else given


class Head(Forward):
    """Tells the body which positions the head will read, so that its loss and logits stay what they were."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = self._padded_call(args, kwargs)
        read = None if given is None else self._read(given)
        if read is None:
            return self.original(*args, **kwargs)
        token = _READ.set(read)
        try:
            return self.original(*args, **kwargs)
        finally:
            _READ.reset(token)

    def _read(self, given: Arguments) -> Tensor | None:
        head, mask, labels, ids = self.module, given["attention_mask"], given.get("labels"), given.get("input_ids")
        columns = torch.arange(mask.shape[1], device=mask.device).expand_as(mask)
        # The loss of question answering is a softmax over all positions. A step of decoding is to run as it is.
        if "start_positions" in given or (isinstance(kept := given.get("logits_to_keep"), int) and kept == 1):
            return columns >= 0
        if type(head).__name__.endswith("ForSequenceClassification") and hasattr(head, "score"):
            # A decoder is scored at its last id that is not the config's pad id, whatever the mask says.
            if ids is None or self.config.pad_token_id is None:
                return columns == mask.shape[1] - 1
            return columns == (columns * (ids.to(mask.device) != self.config.pad_token_id)).amax(1, keepdim=True)
        if isinstance(labels, Tensor) and labels.shape == mask.shape:
            learned = labels.to(mask.device) != IGNORED
            return _before(learned) if head.can_generate() else learned
        return None


class Body(Forward):
    """Folds a base model's padded batch on the way in, and unfolds the outputs."""

    def __init__(self, module: PreTrainedModel, form: Form) -> None:
        super().__init__(module)
        self.form = form

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = self._padded_call(args, kwargs)
        if given is not None and _all_foldable(given) and (plan := self._plan(given)):
            return self.run(given, *plan)
        return self.original(*args, **kwargs)

    @torch.compiler.disable
    def _plan(self, given: Arguments) -> tuple[Lines, bool] | None:
        """Return the call's lines and whether it must give a cache, or None if it is to run as it is."""
        body, config, read = self.module, self.config, _READ.get()
        # The proof's rows are too short to show chunks, or a window that the model keeps outside its config.
        window = getattr(config, "sliding_window", None) if self.form.window_edge is None else None
        for unproved in (window, getattr(config, "attention_chunk_size", None)):
            if unproved and unproved < given["attention_mask"].shape[1]:
                return None
        # A decoding loop may count on the cache that comes by default. A loss or a classifier makes no use of it.
        checkpoints = body.training and getattr(body, "gradient_checkpointing", False)
        by_default = self.form.causal and getattr(config, "use_cache", False) and "use_cache" not in given
        caches = by_default and read is None and not checkpoints
        if caches and not self.form.plain_cache:
            return None
        marks = self.mark(given, read)
        if config._attn_implementation == "eager" and not self._see_a_token(marks):
            return None  # with nothing to attend to, eager attention takes the mean of the whole padded row
        widest = getattr(config, "max_position_embeddings", None) or 0  # some models keep tables of that width
        starts, shape = arrange(marks.kept.sum(1), config.hidden_size, widest)
        if cost(shape, config.hidden_size) > _WORTHWHILE * cost(marks.real.shape, config.hidden_size):
            return None
        return Lines(marks, starts, shape, given["attention_mask"].device), caches

    def mark(self, given: Arguments, read: Tensor | None) -> Marks:
        """Find the positions to compute: the tokens, and the padding that is read."""
        mask, positions = given["attention_mask"].bool(), self._positions(given)
        if read is None or read.shape != mask.shape:
            # A causal loss predicts a token from the position before it, which is padding if that lies on the left.
            read = _before(mask) if self.form.causal else mask
        stacked = torch.stack([each.to(mask.device) for each in (mask, read, positions == positions.max())])
        real, shown, highest = stacked.cpu().numpy()  # the one wait for the device
        shown |= real
        if not self.form.causal:
            shown[:, 0] = True  # poolers and classifiers read the first position
        # Holes keep their places. Where attention goes by the distance of places, as in MPNet, all gaps do.
        by_distance = hasattr(self.config, "relative_attention_num_buckets") or "position_ids" not in self._names
        kept = spans(shown) if by_distance else spans(real) | shown
        if not (kept & highest).any():
            kept.flat[highest.argmax()] = True  # some rotary embeddings are scaled by the batch's highest position
        return Marks(real, shown, kept)

    def run(self, given: Arguments, lines: Lines, caches: bool) -> Any:
        body, inputs = self.module, {**given, "position_ids": self._positions(given)}
        if "input_ids" in given and hasattr(getattr(body, "embeddings", None), "token_dropout"):
            # ESM scales each row by its share of mask tokens. Given embeddings, it takes them for finished.
            inputs["inputs_embeds"] = body.embeddings(
                inputs.pop("input_ids"), given["attention_mask"], given.get("position_ids")
            )
        for name in _PER_POSITION:
            if name in inputs:
                inputs[name] = lines.fold(inputs[name].expand(*lines.padded, *inputs[name].shape[2:]))
        inputs["attention_mask"] = self._masks(lines)
        if self.form.causal or "use_cache" in self._names:
            inputs["use_cache"] = caches
        if caches:  # without a config, it drops nothing that lies beyond a window
            inputs["cache" if "cache" in self._names else "past_key_values"] = DynamicCache()
        output = self.original(**inputs)
        unfold = partial(self._unfold, lines, hidden := lines.unfold(output[0]))
        if isinstance(output, tuple):
            return (hidden, *map(unfold, output[1:]))
        for number, (name, value) in enumerate(list(output.items())):
            output[name] = unfold(value) if number else hidden
        return output

    def _unfold(self, lines: Lines, hidden: Tensor, value: Any) -> Any:
        """Unfold an output other than the last hidden state. They are told apart by type, as a tuple has no names."""
        body = self.module
        if isinstance(value, Tensor):  # the pooler has read the first row of each line only
            if hasattr(body, "pooler_activation"):  # as ALBERT has it
                return body.pooler_activation(body.pooler(hidden[:, 0]))
            return body.pooler(hidden)
        if isinstance(value, DynamicCache):
            cache = DynamicCache(config=body.config)
            for number, layer in enumerate(value):
                keys, values = (lines.unfold(each.transpose(1, 2)).transpose(1, 2) for each in layer[:2])
                cache.update(keys, values, number)
            return cache
        return value and tuple(_unfold_layer(lines, each) for each in value)

    def _positions(self, given: Arguments) -> Tensor:
        """Return the position ids that the model would have used."""
        mask, embeddings = given["attention_mask"], getattr(self.module, "embeddings", None)
        if "position_ids" in given:
            return given["position_ids"].expand_as(mask)
        columns = torch.arange(mask.shape[1], device=mask.device).expand_as(mask)
        pad_id = getattr(embeddings, "padding_idx", None) if hasattr(embeddings, "position_embeddings") else None
        if pad_id is None:
            return columns
        # RoBERTa's kin begin after the pad id, and count the ids that are not it, whatever the mask says.
        if "input_ids" not in given:
            return columns + pad_id + 1
        counted = given["input_ids"] != pad_id
        return counted.cumsum(1) * counted + pad_id

    def _reach(self, columns: int, sliding: bool) -> tuple[int, int]:
        """Return how far back and ahead a position attends."""
        edge = self.form.window_edge
        reach = self.config.sliding_window - edge if sliding and edge is not None else columns
        return reach, 0 if self.form.causal else reach

    def _see_a_token(self, marks: Marks) -> bool:
        """Whether all padding that is read has a token within its reach."""
        real, shown, _ = marks
        back, ahead = self._reach(real.shape[1], sliding=True)
        rows, columns = np.nonzero(shown & ~real)
        before = np.pad(real.cumsum(1), ((0, 0), (1, 0)))  # how many tokens lie before each column
        first, end = np.clip([columns - back, columns + ahead + 1], 0, real.shape[1])
        return bool((before[rows, end] > before[rows, first]).all())

    def _masks(self, lines: Lines) -> Tensor | dict[str, Tensor]:
        """Return finished masks. To find the rows in the position ids, transformers would wait for the device again."""
        if not self.form.by_layer:
            return self._mask(lines, sliding=True)
        return {kind: self._mask(lines, SLIDES[kind]) for kind in dict.fromkeys(self.config.layer_types)}

    def _mask(self, lines: Lines, sliding: bool) -> Tensor:
        allowed = lines.allowed(*self._reach(lines.padded[1], sliding))
        if self.config._attn_implementation == "sdpa":
            return allowed
        dtype = self.module.get_input_embeddings().weight.dtype
        return torch.full_like(allowed, torch.finfo(dtype).min, dtype=dtype).masked_fill_(allowed, 0)


def _all_foldable(given: Arguments) -> bool:
    """Whether each argument is a setting, or a known one with a value for each position. A cache is neither."""
    shape = given["attention_mask"].shape
    for name, value in given.items():
        if name in ("position_ids", "token_type_ids"):
            foldable = value.shape in (shape, (1, shape[1]), shape[1:])
        elif name in _PER_POSITION:
            foldable = (value.shape[:-1] if name == "inputs_embeds" else value.shape) == shape
        else:
            foldable = isinstance(value, int | float | str) or name in _SETTINGS
        if not foldable:
            return False
    return True


def _before(marked: Tensor) -> Tensor:
    return torch.nn.functional.pad(marked[:, 1:], (0, 1))


def _unfold_layer(lines: Lines, values: Tensor | None) -> Tensor | None:
    if values is None:
        return None
    if values.ndim == 2:  # a router's logits, with all positions on one axis
        return lines.unfold(values.unflatten(0, lines.shape)).flatten(0, 1)
    return lines.unfold(values)
