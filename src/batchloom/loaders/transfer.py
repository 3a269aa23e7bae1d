"""Moving batches to a device, and pinning them, whatever containers they come in."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from batchloom.columns import tree
from batchloom.columns.arrays import copies_without_waiting

_PLAIN = {str, bytes, int, float, bool}


def to_device(batch: Any, device: torch.device) -> Any:
    non_blocking = copies_without_waiting(device)

    def move(item: Any) -> Any:
        kind: type = type(item)
        moved = item.to(device, non_blocking=True) if non_blocking and _can_overlap(kind) else item.to(device)
        return item if moved is None else moved

    return _convert(batch, "to", move)


def pin(batch: Any) -> Any:
    return _convert(
        batch, "pin_memory", lambda item: item if isinstance(item, Tensor) and not item.is_cpu else item.pin_memory()
    )


def used_on(batch: Any, stream: torch.cuda.Stream) -> None:
    """Keep a batch's memory, which another stream filled, from being reused before `stream` is done with it."""

    def record(tensor: Any) -> Any:
        if tensor.is_cuda:
            for part in (tensor.values(), tensor.offsets()) if tensor.is_nested else (tensor,):
                part.record_stream(stream)
        return tensor

    _convert(batch, "record_stream", record)


def can_pin() -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":
        warnings.warn("pin_memory is on, but no accelerator here can use pinned memory. Turn it off.", stacklevel=4)
        return False
    return True


def _convert(batch: Any, method: str, convert: Callable[[Any], Any]) -> Any:
    """Convert each part that has `method`. Such a part, a PackedSequence say, knows best how, so it stays whole."""

    def is_leaf(items: Sequence[Any]) -> bool:
        item = items[0]
        if hasattr(type(item), method):
            return True
        return set(map(type, item)) <= _PLAIN if type(item) is list else tree.fields(item) is None

    def leaf(items: Sequence[Any], path: tree.Path) -> Any:
        return convert(items[0]) if callable(getattr(type(items[0]), method, None)) else items[0]

    def join(node: Any, children: dict[Any, Any]) -> Any:
        before = tree.fields(node) or {}
        return node if all(child is before[key] for key, child in children.items()) else tree.rebuild(node, children)

    return tree.fold_many([batch], leaf, is_leaf, join)


@cache
def _can_overlap(kind: Any) -> bool:
    if issubclass(kind, Tensor | torch.nn.utils.rnn.PackedSequence):
        return True
    return inspect.isfunction(kind.to) and "non_blocking" in inspect.signature(kind.to).parameters
