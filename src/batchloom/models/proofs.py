"""`fold_padding` and `check_packing`, which try the user's own model on a few short rows."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import product
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from batchloom.collate.causal import CausalLM
from batchloom.models.forward import ATTENTIONS, SLIDES, Arguments, Body, Form, Head
from batchloom.models.lines import Lines, Marks

Model = TypeVar("Model", bound=nn.Module)

# The mask of the proofs' batch. Laid end to end, the watched row has a token of another on either side.
_ROWS = ["11111111", "11011100", "11100000", "00110000", "01100000"]
_WATCHED = 1
_WINDOW = 3  # stands in for the model's own, which rows of a quick proof could not exceed
_FOLDED = "batchloom_folds"  # marks a module for good, since others may wrap its forward in turn


class _Disproved(Exception):
    """Says how a model failed."""


def fold_padding(model: Model) -> Model:
    """Make a transformers model skip the padding of its batches. Changes `model` in place, and returns it.

    The model takes the same padded batches as before. It lays their rows end to end in a few lines, computes those,
    and puts the results back. Outputs at real positions, losses and gradients stay the same within float rounding.
    Dropout draws differ, and hidden states are zero at the padding that no head reads.

    `model` may also be a module that holds such models, like a PEFT wrapper or a LightningModule.

    Raises:
        ValueError: If a short proof on this very model fails. The model is then left as it was.
    """
    forwards: dict[PreTrainedModel, Head | Body] = {}
    for head in _models(model, "fold_padding"):
        if (attention := head.config.get_text_config()._attn_implementation) not in ATTENTIONS:
            warnings.warn(
                f"{type(head).__name__} stays unfolded, because it uses {attention}. Load it with "
                'attn_implementation="sdpa", or fold its batches with CausalLM(fold=True).',
                stacklevel=2,
            )
            continue
        body = head.base_model
        if not hasattr(body, _FOLDED) and body not in forwards:
            with _trial(body, f"{type(head).__name__} cannot be folded", "Use it as it is, with LengthBuckets."):
                form = _proved_form(body)
            forwards[body] = Body(body, form)
        if head is not body and not hasattr(head, _FOLDED):
            forwards[head] = Head(head)
    for module, forward in forwards.items():
        forward.install()
        setattr(module, _FOLDED, True)
    return model


def check_packing(model: nn.Module) -> None:
    """Raise a ValueError unless a transformers model treats the rows of a packed or folded batch as if each were alone.

    It changes the other rows of a line, and sees whether one row's output moves. It also compares that output with
    the row's own. The model is left as it was.
    """
    for head in _models(model, "check_packing"):
        tried = head if head.can_generate() else head.base_model
        with _trial(tried, f"{type(head).__name__} cannot take packed rows", "Pad its batches, with LengthBuckets."):
            _prove_packing(tried)


def _models(model: nn.Module, caller: str) -> list[Any]:
    found = list(dict.fromkeys(_outermost(model))) if isinstance(model, nn.Module) else []
    if not found:
        raise TypeError(f"{caller} needs a transformers model, or a module that holds one, not {type(model).__name__}.")
    return found


def _outermost(module: nn.Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)


def _proved_form(body: PreTrainedModel) -> Form:
    """Return the form in which the model folds rightly."""
    config = body.config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - SLIDES.keys():
        raise _Disproved(f"it has layers of the type {min(others)}")
    if getattr(config, "sliding_window", None):
        config.sliding_window = _WINDOW
    ids, real = _probe(body)
    outputs = {"output_hidden_states": True, "output_attentions": False, "return_dict": True}
    given = {"input_ids": ids, "attention_mask": real.long(), **outputs}
    expected = body.forward(**given)
    if next(iter(expected)) != "last_hidden_state":
        raise _Disproved("it has no base model that gives hidden states")
    folder = _matching_body(body, given, expected)
    # Under eager attention, a call that reads a decoder's left padding is not folded.
    marks = folder.mark(given, real if config._attn_implementation == "eager" else None)
    ends = marks.kept.sum(1).cumsum()
    lines = Lines(marks, np.append(0, ends[:-1]), (1, int(ends[-1])), ids.device)
    with _watching(body, ids[_WATCHED]) as check_apart:
        got = folder.run(given, lines, folder.form.plain_cache)
        check_apart(got[0][_WATCHED][real[_WATCHED]])
    _check_close(body, *(each[0][_WATCHED][real[_WATCHED]] for each in (got, expected)))
    if (read := torch.tensor(marks.shown, device=ids.device) & ~real).any():
        _check_close(body, got[0][read], expected[0][read])
    for name in ("pooler_output", "hidden_states"):
        if (wanted := expected.get(name)) is not None and _shapes(got[name]) != _shapes(wanted):
            raise _Disproved(f"its {name} cannot be unfolded")
    return folder.form


def _shapes(values: Any) -> list[torch.Size]:
    return [each.shape for each in values]


def _matching_body(body: PreTrainedModel, given: Arguments, expected: Any) -> Body:
    """Find the masks and positions that the model makes for itself.

    Each form is tried with every position left in its place. The right one repeats the model's very sums, so it can be
    told from a wrong one even where the difference is less than the rounding of bfloat16.
    """
    real = given["attention_mask"].bool()
    everywhere, (rows, columns) = np.ones(real.shape, bool), real.shape
    marks = Marks(real.cpu().numpy(), everywhere, everywhere)
    in_place = Lines(marks, np.arange(rows) * columns, (rows, columns), real.device)
    failure = None
    for form in _forms(body, expected):
        folder = Body(body, form)
        try:
            if _distances(folder.run(given, in_place, form.plain_cache)[0], expected[0])[real].max() < 1e-6:
                return folder
        except Exception as error:  # a model rejects the wrong kind of mask in any way it likes
            failure = error
    raise _Disproved("it does not take position_ids and a mask for each query in place of its own") from failure


def _forms(body: PreTrainedModel, output: Any) -> Iterator[Form]:
    """Yield the forms that the model may have, the likeliest first."""
    config = body.config.get_text_config()
    says_causal = any(getattr(module, "is_causal", False) for module in body.modules())
    plain_cache = any(
        type(each) is DynamicCache
        and {type(layer) for layer in each.layers} <= {DynamicLayer, DynamicSlidingWindowLayer}
        for each in output.values()
    )
    by_layer = [True, False] if getattr(config, "layer_types", None) else [False]
    for causal in (says_causal, not says_causal):
        edges = ([1, None] if causal else [0, 1, None]) if getattr(config, "sliding_window", None) else [None]
        yield from (Form(causal, *rest, plain_cache and causal) for rest in product(edges, by_layer))


def _prove_packing(model: PreTrainedModel) -> None:
    ids, real = _probe(model)
    rows = [{"input_ids": row[marked].tolist()} for row, marked in zip(ids, real, strict=True)]
    batch = CausalLM().with_pack_length(16)(rows)  # two lines, which some models treat otherwise than one
    batch = {name: value.to(ids.device) if isinstance(value, Tensor) else value for name, value in batch.items()}
    del batch["labels"]
    name = "logits" if model.can_generate() else "last_hidden_state"
    watched = torch.isin(batch["input_ids"], ids[_WATCHED])
    with _watching(model, ids[_WATCHED]) as check_apart:
        got = model(**batch, return_dict=True)[name][watched]
        check_apart(got)
    alone = model(input_ids=batch["input_ids"][watched][None], use_cache=False, return_dict=True)
    _check_close(model, got, alone[name][0])


def _probe(model: PreTrainedModel) -> tuple[Tensor, Tensor]:
    """Return the ids of a small padded batch, and which are real. No other row has the watched row's ids."""
    if model.config.is_encoder_decoder:
        raise _Disproved("it has an encoder and a decoder")
    weight: Any = model.get_input_embeddings().weight
    real = np.array([[mark == "1" for mark in row] for row in _ROWS])
    # Special tokens lie at either end of a vocabulary, and may be unknown to a pretrained model.
    ids = np.random.default_rng(0).integers(len(weight) // 8, len(weight) // 4 + 1, real.shape) * 2
    ids[_WATCHED] += 1
    ids[~real] = ids[_WATCHED, 0]  # so padding is not nudged: in float16, ESM's gradient is NaN there
    return torch.tensor(ids, device=weight.device), torch.tensor(real, device=weight.device)


@contextmanager
def _watching(model: PreTrainedModel, own_ids: Tensor) -> Iterator[Callable[[Tensor], None]]:
    """Yield a check that an output of the block depends on no token but `own_ids`.

    The other tokens' embeddings are nudged, and the gradient says whether the output would move. Between rows that are
    kept apart it is exactly zero. A second run with other tokens could move by rounding, as experts get other shares,
    and could round a weak leak away.
    """
    nudges = []

    def nudge(_: nn.Module, inputs: tuple[Tensor, ...], embedded: Tensor) -> Tensor:
        nudges.append(torch.zeros_like(embedded, requires_grad=True))
        return embedded + nudges[-1].masked_fill(torch.isin(inputs[0], own_ids)[..., None], 0)

    def check_apart(output: Tensor) -> None:
        # After a normalization, the plain sum would not depend on anything.
        direction = torch.arange(output.numel(), device=output.device).cos().view_as(output).to(output.dtype)
        if any(moved.any() for moved in torch.autograd.grad(output, nudges, direction)):
            raise _Disproved("a row's output depends on the other rows of its line")

    with model.get_input_embeddings().register_forward_hook(nudge), torch.enable_grad():
        yield check_apart


def _distances(got: Tensor, expected: Tensor) -> Tensor:
    """Return the relative difference at each position."""
    return (got.detach().float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1e-30)


def _check_close(model: PreTrainedModel, got: Tensor, expected: Tensor) -> None:
    dtypes = {each.dtype for each in model.parameters() if each.is_floating_point()}
    if torch.is_autocast_enabled(got.device.type):
        dtypes.add(torch.get_autocast_dtype(got.device.type))
    # This lets the rounding of many layers pass: 0.002 for float32, 0.06 for float16 and 0.14 for bfloat16.
    tolerance = max(torch.finfo(dtype).eps for dtype in dtypes) ** 0.4
    # Rounding can send a token to another expert, so single positions may lie far off.
    if not (distance := float(_distances(got, expected).median())) < tolerance:
        raise _Disproved(f"a row's output changes by {distance:.1%} when it shares a line")


class _WideProducts(TorchDispatchMode):
    """Multiplies 16-bit matrices in float32. Many CPUs are very slow at them, and models wait there for a GPU."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            return func(*(each.float() for each in args), **kwargs or {}).to(args[-1].dtype)
        return func(*args, **kwargs or {})


@contextmanager
def _trial(model: PreTrainedModel, verdict: str, advice: str) -> Iterator[None]:
    """Run a block on the model in evaluation mode, undo all that it did, and turn a failure into a ValueError."""
    device = model.device
    states = [(each, vars(each).copy()) for each in (model.config.get_text_config(), *model.modules())]
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
            _WideProducts() if device.type == "cpu" and model.dtype.itemsize == 2 else nullcontext(),
        ):
            # A call may leave hooks behind and rewrite buffers, so each module gets copies that can be dropped.
            for module in model.modules():
                state = vars(module)
                state.update({name: each.copy() for name, each in state.items() if isinstance(each, dict)})
                for name, buffer in module.named_buffers(recurse=False):
                    if buffer.is_floating_point():
                        setattr(module, name, buffer.clone())
                module.training = False
            if hasattr(model.config, "rescale_every"):
                model.config.rescale_every = 0  # or RWKV would divide its weights in place, as it does to evaluate
            yield
    except _Disproved as error:
        raise ValueError(f"{verdict}: {error}. {advice}") from error.__cause__
    except Exception as error:
        raise ValueError(f"{verdict}: a trial call raised {error!r}. {advice}") from error
    finally:
        for each, state in states:
            vars(each).clear()
            vars(each).update(state)
