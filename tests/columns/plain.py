"""Test data, and the plain loops that the fast paths are compared with."""

import dataclasses
import io
from collections.abc import Mapping

import numpy as np
import pytest
import torch

from batchloom import Ragged

_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
DTYPES = [pytest.param(getattr(torch, name), id=name) for name in [*_NAMES.split(), "float8_e4m3fn"]]


def _every_other(values):
    return torch.stack([values, values], 1)[:, 0]


def _read_only(values):
    array = values.numpy()
    array.flags.writeable = False
    return array


# The same float32 values, held in each way that takes another path through a gather.
HOLDERS = {
    "tensor": lambda values: values,
    "strided": _every_other,
    "transposed": lambda values: values.movedim(0, -1).contiguous().movedim(-1, 0),
    "requires_grad": lambda values: values.clone().requires_grad_(),
    "strided_requires_grad": lambda values: _every_other(values.clone().requires_grad_()),
    "read_only_numpy": _read_only,
    "reversed_numpy": lambda values: values.flip(0).numpy()[::-1],
    "big_endian_numpy": lambda values: values.numpy().astype(">f4"),
}


def numbers(*shape, dtype=torch.float32, seed=0):
    """Small whole numbers that, but for bool, are never the default padding."""
    drawn = torch.randint(1, 100, shape, generator=torch.Generator().manual_seed(seed))
    return drawn % 4 > 0 if dtype == torch.bool else drawn.to(dtype)


def ragged(values, lengths):
    return Ragged(values, np.append(0, np.cumsum(lengths)))


def sequences(lengths, *features, dtype=torch.int64, seed=0):
    return list(numbers(int(sum(lengths)), *features, dtype=dtype, seed=seed).split([int(n) for n in lengths]))


def token_lengths(rows, seed=0):
    return np.random.default_rng(seed).lognormal(3.7, 0.7, rows).astype(np.int64).clip(1, 1024)


def padded(rows, val=0, round_to=1, side="right", max_length=None):
    rows = [row[:max_length] for row in rows]
    width = -(-max(map(len, rows)) // round_to) * round_to
    lines = []
    for row in rows:
        blank = torch.full((width - len(row), *row.shape[1:]), val).to(row.dtype)
        lines.append(torch.cat([row, blank] if side == "right" else [blank, row]))
    return torch.stack(lines)


def _children(node):
    if dataclasses.is_dataclass(node):
        return vars(node)
    if isinstance(node, tuple | list):
        return dict(enumerate(node))
    return node if isinstance(node, Mapping) else None


def tensors_in(batch):
    if isinstance(batch, torch.Tensor):
        return [batch.values(), batch.offsets()] if batch.is_nested else [batch]
    return [tensor for child in (_children(batch) or {}).values() for tensor in tensors_in(child)]


def assert_same(got, want):
    """Containers, field order, dtypes, shapes and values all count."""
    assert type(got) is type(want)
    if isinstance(want, torch.Tensor):
        for ours, theirs in zip(tensors_in(got), tensors_in(want), strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            assert ours.tolist() == theirs.tolist()
    elif (children := _children(want)) is None:
        assert got == want
    else:
        assert list(_children(got)) == list(children)
        for key, child in children.items():
            assert_same(_children(got)[key], child)


def saved_bytes(tensor):
    """The size of the storage that `torch.save` writes."""
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return torch.load(file, weights_only=True).untyped_storage().nbytes()


def assert_own_tensors(make_batches):
    """Editing one tensor changes no other, nor its version, nor the data from which the next pass is made."""
    tensors = [tensor.detach() for tensor in tensors_in(list(make_batches()))]
    before = [(tensor.clone(), tensor._version) for tensor in tensors]
    assert len(tensors) > 1
    for tensor, (values, version) in zip(tensors, before, strict=True):
        assert tensor.is_contiguous()
        assert saved_bytes(tensor) == tensor.nbytes
        assert tensor._version == version
        assert_same(tensor, values)
        tensor.copy_(torch.zeros(()) if tensor.dtype == torch.bool else torch.tensor(111))
    assert_same([tensor.detach() for tensor in tensors_in(list(make_batches()))], [values for values, _ in before])
