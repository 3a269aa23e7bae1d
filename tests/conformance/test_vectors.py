"""Calls recorded from delu 0.0.26, paddlepaddle 3.3.1, declearn 2.9.1 and mxnet 2.0.0b1, with what they returned."""

import dataclasses
import functools
import json
from collections import OrderedDict, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch

import batchloom

CASES = {
    f"{file.stem}/{case['name']}": case
    for file in sorted(Path(__file__).parent.glob("*.json"))
    for case in json.loads(file.read_text(encoding="utf-8"))
}


class OnlyALength:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length


@functools.cache
def record_class(make, names):
    return make("Record", names)


def build(node):
    match node:
        case list():
            return [build(item) for item in node]
        case {"fn": name}:
            return getattr(batchloom, name)(*build(node.get("args", [])), **build_each(node.get("kwargs", {})))
        case {"ndarray": values, "dtype": dtype, "shape": shape}:
            return np.array(values, dtype).reshape(shape)
        case {"tensor": values, "dtype": dtype, "shape": shape}:
            array = np.array(values, "float32" if dtype == "bfloat16" else dtype).reshape(shape)
            return torch.from_numpy(array).to(getattr(torch, dtype))
        case {"tuple": items}:
            return tuple(build(items))
        case {"dict": fields}:
            return build_each(fields)
        case {"ordereddict": fields}:
            return OrderedDict(build_each(fields))
        case {"namedtuple": fields}:
            return record_class(namedtuple, tuple(fields))(**build_each(fields))
        case {"dataclass": fields}:
            return record_class(dataclasses.make_dataclass, tuple(fields))(**build_each(fields))
        case {"range": bounds}:
            return range(*bounds)
        case {"iterator": items}:
            return iter(items)
        case {"sized": length}:
            return OnlyALength(length)
        case {"generator": seed}:
            return torch.Generator().manual_seed(seed)
        case {"float": text}:
            return float(text)
    assert not isinstance(node, dict)
    return node


def build_each(fields):
    return {name: build(value) for name, value in fields.items()}


def call(case):
    args, kwargs = build(case.get("args", [])), build_each(case.get("kwargs", {}))
    torch.manual_seed(case.get("manual_seed", 0))
    match case["call"]:
        case "batchify":
            return args[0](args[1])
        case "iter_batches":
            return [batch for _ in range(case.get("epochs", 1)) for batch in batchloom.iter_batches(*args, **kwargs)]
        case "cat(iter_batches)":
            return batchloom.cat(batchloom.iter_batches(*args, **kwargs))
        case "iter(BatchSampler)":
            return list(iter(batchloom.BatchSampler(**kwargs)))
        case "BatchSampler":
            sampler = batchloom.BatchSampler(**kwargs)
            return {"len": len(sampler), "batches": list(sampler), "repeats": list(sampler) == list(sampler)}
        case "shuffled(BatchSampler)":
            sampler = batchloom.BatchSampler(**kwargs)
            batches = list(sampler)
            rows = [row for batch in batches for row in batch]
            return {
                "len": len(sampler),
                "sizes": list(map(len, batches)),
                "distinct": len({row for row in rows if 0 <= row < len(kwargs["dataset"])}),
                "in_order": rows == sorted(rows),
                "repeats": list(sampler) == batches,
            }
    return getattr(batchloom, case["call"])(*args, **kwargs)


def spell(node, dtypes):
    """Plain values that are equal only if types, order, shapes and values are. As text, NaN equals NaN."""
    if isinstance(node, torch.Tensor):
        return node.shape, node.dtype if dtypes else None, repr((node if dtypes else node.double()).tolist())
    if dataclasses.is_dataclass(node):
        return type(node), spell(vars(node), dtypes)
    if isinstance(node, dict):
        return type(node), [(name, spell(value, dtypes)) for name, value in node.items()]
    return type(node), [spell(item, dtypes) for item in node] if isinstance(node, tuple | list) else node


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_recorded_call(case):
    if case["expect"] == {"raises": True}:
        with pytest.raises((ValueError, TypeError)):
            call(case)
    else:
        dtypes = case.get("check_dtype", True)
        assert spell(call(case), dtypes) == spell(build(case["expect"]), dtypes)
