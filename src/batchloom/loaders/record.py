"""The record of what a loader's batches depend on. This module alone makes it, migrates it and compares it."""

import ast
from collections.abc import Mapping
from typing import Any, NamedTuple

from batchloom._options import Options, Structure, differences, parameters, structure, take_apart
from batchloom.collate.base import Collate
from batchloom.loaders.fingerprint import describe_columns, quick_hash
from batchloom.loaders.shapes import Shapes
from batchloom.sampling.keys import digest
from batchloom.sampling.plan import Plan
from batchloom.sampling.plan_sampler import PlanSampler

VERSION = 2

Record = dict[str, Any]
Change = tuple[str, Any, Any]

_DEFAULTS = {"replacement": True, "transform": None}  # of entries that earlier records lack
_FLAT_IN_VERSION_1 = {"rows", "keys", "weights", "shuffle", "seed", "world_size", "shapes", "dtypes", "subset"}


class Subject(NamedTuple):
    """The parts of a loader that its batches depend on."""

    sampler: PlanSampler
    dataset: Any
    shapes: Shapes
    collate: Collate
    transform: Any
    resizable: tuple[str, ...]  # the strategy's options that may change in mid-epoch


def make_record(subject: Subject) -> Record:
    """Return everything but the epoch and the values that the batches depend on."""
    planner = subject.sampler.planner
    return {
        "version": VERSION,
        "rows": planner.rows,
        **planner.digests,
        "replacement": planner.replacement,
        "shuffle": planner.shuffle,
        "seed": planner.job.seed,
        "world_size": planner.job.world_size,
        **{name: structure(value) for name, value in _objects(subject).items()},
        **describe_columns(subject.dataset),
    }


def with_contents(record: Record, subject: Subject, plan: Plan) -> Record:
    """Add what only matters in mid-epoch. The values are hashed anew each time, as they may have been edited."""
    return {**record, "values": quick_hash(subject.dataset), "order": order_hash(plan)}


def order_hash(plan: Plan) -> str:
    return digest(plan.order, plan.bounds)


def read_record(stored: Mapping[str, Any], subject: Subject) -> Record:
    """Return a stored record in today's form, with each option that it lacks at its default."""
    if stored.get("version", 1) > VERSION:
        raise ValueError(f"The state's record has version {stored['version']}, not {VERSION}. Upgrade batchloom.")
    record = _DEFAULTS | (dict(stored) if "version" in stored else _from_version_1(stored, subject))
    return record | {name: _completed(record[name], value) for name, value in _objects(subject).items()}


def compare(old: Record, new: Record) -> list[Change]:
    """List the entries that differ. A strategy's options count one by one, under their own names."""
    changes = []
    for name, was, now in differences(old, new):
        if name == "sampler" and was["kind"] == now["kind"]:
            changes += differences(was["options"], now["options"])
        else:
            changes.append((name, *((was["kind"], now["kind"]) if name == "sampler" else (was, now))))
    return [(name, _spelled(was), _spelled(now)) for name, was, now in changes]


def _objects(subject: Subject) -> dict[str, Any]:
    return {
        "sampler": subject.sampler.planner.strategy,
        "collate": subject.collate,
        "transform": subject.transform,
    }


def _completed(stored: Structure, value: Any) -> Structure:
    now = structure(value)
    if not (isinstance(stored, dict) and isinstance(now, dict) and stored["kind"] == now["kind"]):
        return stored
    if "options" not in stored:  # version 1 knew this object by its name alone
        return now
    value, options = take_apart(value)
    defaults = _defaults(type(value)) if isinstance(value, Options) else {}
    missing = {name: structure(defaults[name]) for name in options if name in defaults}
    given = {name: _completed(each, options.get(name)) for name, each in stored["options"].items()}
    return {"kind": stored["kind"], "options": missing | given}


def _defaults(kind: type) -> dict[str, Any]:
    return {name: each.default for name, each in parameters(kind).items() if each.default is not each.empty}


def _spelled(value: Structure) -> Any:
    if not isinstance(value, dict):
        return value
    options = ", ".join(f"{name}={_spelled(each)}" for name, each in value.get("options", {}).items())
    return f"{value['kind']}({options})" if options else value["kind"]


def _from_version_1(stored: Mapping[str, Any], subject: Subject) -> Record:
    """Version 1 spelled options as Python, and put the strategy's among the other entries."""
    record = {name: value for name, value in stored.items() if name in {*_FLAT_IN_VERSION_1, "values", "order"}}
    options = {name: _parsed(text) for name, text in stored.items() if name not in {*record, "sampler", "collate"}}
    collate = subject.collate
    # A user's subclass may spell itself in any way.
    as_before = stored["collate"] == repr(collate)
    return record | {
        "version": VERSION,
        "sampler": {"kind": stored["sampler"], "options": options},
        "collate": structure(collate) if as_before else _parsed(stored["collate"]),
    }


def _parsed(text: str) -> Structure:
    try:
        return _from_syntax(ast.parse(text.replace("<lambda>", "_lambda_"), mode="eval").body)
    except SyntaxError:
        return {"kind": text}


def _from_syntax(node: ast.expr) -> Structure:
    if isinstance(node, ast.Call):
        return {
            "kind": ast.unparse(node.func),
            "options": {each.arg: _from_syntax(each.value) for each in node.keywords},
        }
    if isinstance(node, ast.Dict):
        names = (str(_from_syntax(key)) for key in node.keys if key is not None)
        return {"kind": "dict", "options": dict(zip(names, map(_from_syntax, node.values), strict=False))}
    try:
        return structure(ast.literal_eval(node))
    except ValueError:
        return {"kind": ast.unparse(node).replace("_lambda_", "<lambda>")}
