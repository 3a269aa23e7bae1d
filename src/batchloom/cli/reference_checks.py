"""Refuses collates that the library can run but whose batches the reference model would misread."""

from collections.abc import Mapping
from typing import Any

from batchloom.sources.schema import Schema

_LISTS = ("Append", "AsList", "collate_with_padding")
_PLAIN_PAD = {"_target_": "batchloom.Pad"}


def in_evaluation(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the data's settings with the sampler and collate of every split but training."""
    return {**data, **{name: own for name in ("sampler", "collate") if (own := data.get(f"eval_{name}"))}}


def check_collate(data: Mapping[str, Any], schema: Schema) -> None:
    collate = data.get("collate") or _PLAIN_PAD
    ragged = [column.name for column in schema.inputs if column.ragged]
    graph = any(column.kind == "edges" for column in schema.inputs)
    if graph and "Packing" in _kind(data.get("sampler") or {}) and not data.get("collate"):
        raise ValueError("Nodes and edges cannot share packs. Add data/collate=graphs, or choose another sampler.")
    grouped = _kind(collate) == "Group"
    parts = [part for part in collate.values() if isinstance(part, Mapping)] if grouped else [collate]
    for part in parts:
        if _kind(part) in _LISTS:
            raise ValueError(
                f"The reference model needs a mapping of tensors, which {_kind(part)} does not give."
                " Use data/collate=pad, flat or jagged."
            )
        if _kind(part) == "Pack" and (grouped or part.get("segment_ids", "segment_ids") != "segment_ids"):
            raise ValueError("The reference model reads packs from data/collate=pack alone, with its segment_ids.")
        if part.get("blank_first"):
            raise ValueError("blank_first is for causal models: the reference model would lose each row's first item.")
        for option in ("mask", "lengths", "position_ids"):
            if part.get(option) in ("ptr", "segment_ids"):
                raise ValueError(f"The reference model would misread {option}={part[option]}. Choose another name.")
        if graph and part.get("max_length") is not None:
            raise ValueError("Truncated graphs would have edges to missing nodes. Leave max_length out.")
    if _kind(collate) == "Graphs" and not graph:
        raise ValueError("data/collate=graphs needs a source with edges. Use data/collate=pad, or experiment=graph.")

    for name in ragged:
        value = _collate_of(collate, name).get("val")
        if _kind(_collate_of(collate, name)) == "Pad" and isinstance(value, int | float) and value > 0:
            raise ValueError(
                f"The reference model would take the pad value {value} of {name!r} for data. Use 0 or less."
            )
    if schema.task == "tagging":
        for name in ragged:
            if _alignment(_collate_of(collate, name)) != _alignment(_collate_of(collate, "target")):
                raise ValueError(
                    f"Tags must line up with their tokens, but {name!r} and 'target' are collated differently."
                    " Give both the same collate, side, round_to and max_length."
                )


def padding_of(data: Mapping[str, Any], name: str) -> Mapping[str, Any] | None:
    """Return the settings by which a run pads the column `name`, or None if it does not pad it."""
    if not data.get("collate") and _kind(data.get("sampler") or {}) == "Packing":
        return None
    collate = _collate_of(data.get("collate"), name)
    return collate if _kind(collate) in ("Pad", "Stack") else None


def _collate_of(collate: Mapping[str, Any] | None, name: str) -> Mapping[str, Any]:
    """Return the settings of the collate that handles the column `name`."""
    return (collate.get(name) if collate and _kind(collate) == "Group" else collate) or _PLAIN_PAD


def _kind(collate: Mapping[str, Any]) -> str:
    return str(collate.get("_target_")).removeprefix("batchloom.")


def _alignment(collate: Mapping[str, Any]) -> tuple[Any, ...]:
    return _kind(collate), collate.get("side", "right"), collate.get("round_to"), collate.get("max_length")
