"""A loader's place as plain values, and the place that such values mean for a loader of now."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchloom.columns.rows import SomeRows
from batchloom.loaders.fingerprint import describe_columns, quick_hash
from batchloom.loaders.record import (
    Change,
    Record,
    Subject,
    compare,
    make_record,
    order_hash,
    read_record,
    with_contents,
)
from batchloom.loaders.shapes import sizing_of
from batchloom.sampling.cursor import Place
from batchloom.sampling.keys import digest
from batchloom.sampling.planner import Leg

STATE_VERSION = 1

State = Mapping[str, Any]


def state_at(subject: Subject, place: Place) -> dict[str, Any]:
    sampler, (epoch, done, legs) = subject.sampler, place
    state: dict[str, Any] = {
        "version": STATE_VERSION,
        "epoch": epoch,
        "done": done,
        "batches": sampler.steps(epoch),
        "epoch_is_set": sampler.cursor.pinned,
    }
    if legs and done < state["batches"]:
        state |= {"legs": list(map(_stored, legs)), "first_step": sampler.first_step(epoch, legs)}
    record = make_record(subject)
    if _in_mid_epoch(state):
        record = with_contents(record, subject, sampler.planner.plan(epoch, legs))
    return {**state, "record": record}


def place_of(state: State, subject: Subject) -> Place:
    """Return where to go on. In mid-epoch, other ranks or sizes get a new plan, and any other change is refused."""
    check_version(state)
    if "epoch" not in state:
        raise ValueError("The state holds no place in training. Give that of a loader, or of a DataModule that trains.")
    sampler, epoch = subject.sampler, state["epoch"]
    if not _in_mid_epoch(state):
        return Place(epoch, sampler.steps(epoch) if state["done"] else 0)
    saved, planner = read_record(state["record"], subject), sampler.planner
    if isinstance(subject.dataset, SomeRows) and saved.get("shapes") != describe_columns(subject.dataset)["shapes"]:
        subject = subject._replace(dataset=subject.dataset.whole)  # batchloom 0.1 recorded unread columns too
    order, now = saved.pop("order"), make_record(subject) | {"values": quick_hash(subject.dataset, saved["values"])}
    resizable = {"world_size", *subject.resizable, *_following_sizes(saved, now)}
    same_key = _former_key(saved["keys"], subject) if saved["keys"] != now["keys"] else None
    changes = compare(saved, now)
    if refused := [
        change for change in changes if change[0] not in resizable and (change[0] != "keys" or same_key is None)
    ]:
        raise _refusal(state, refused)

    legs = tuple(Leg(**leg) for leg in state.get("legs", ()))
    sizes = {name: value for name, value in saved["sampler"]["options"].items() if name in planner.strategy.sizes}
    last = Leg(saved["world_size"], sizes, state["done"] - state.get("first_step", 0))
    resized = any(name != "keys" for name, _, _ in changes)
    order_now = order_hash((planner.resized(last) if resized else planner).plan(epoch, legs))
    if order == order_now and not resized:
        return Place(epoch, state["done"], legs)
    if order != order_now:  # an earlier release may have planned it, by rules that were since corrected
        *former, last = (leg._replace(cuts_freely=True, same_key=same_key) for leg in (*legs, last))
        if order != order_hash(planner.resized(last).plan(epoch, legs := tuple(former))):
            raise _refusal(state, [("the order of batches", order, order_now)])
        changes.append(("the rule for keys or for evening ranks", "that of batchloom 0.1", "corrected"))
    legs = (*legs, last)
    first = sampler.first_step(epoch, legs)
    warnings.warn(
        f"Resuming in epoch {epoch} with other batches: {_listed(changes)}. The rows not yet seen are planned anew, in "
        f"{sampler.steps(epoch) - first} batches on this rank. A schedule that counts steps is not adjusted.",
        stacklevel=3,
    )
    return Place(epoch, first, legs)


def _stored(leg: Leg) -> dict[str, Any]:
    return {name: value for name, value in leg._asdict().items() if value is not Leg._field_defaults.get(name, leg)}


def _former_key(stored: str | None, subject: Subject) -> int | None:
    """Return the one key that batchloom 0.1 gave to all rows, if that is what a record's digest is of."""
    if subject.shapes.default is None:
        return None
    for path, shape in subject.shapes.fields.items():
        length = int(shape.lengths[0])
        for key in {length, min(length, sizing_of(subject.collate, path).max_length or length)}:
            if shape.sizes and not shape.length_varies and digest(np.full(len(subject.dataset), key)) == stored:
                return key
    return None


def check_version(state: State) -> None:
    if (version := state.get("version")) != STATE_VERSION:
        fix = "and upgrade batchloom if a newer one wrote it" if version else "with super().state_dict() in overrides"
        raise ValueError(
            f"The state has version {version!r}, but this batchloom reads version {STATE_VERSION}. "
            f"Give what state_dict() returned, {fix}."
        )


def _in_mid_epoch(state: State) -> bool:
    return bool(state["done"] or state.get("legs")) and state["done"] < state["batches"]


def _following_sizes(saved: Record, now: Record) -> list[str]:
    """Name the collate if it differs only in the length of packs, which it takes from the strategy."""
    old, new = (record["sampler"]["options"].get("pack_length") for record in (saved, now))

    def repacked(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        return {name: new if (name, value) == ("length", old) else repacked(value) for name, value in part.items()}

    return ["collate"] if old != new and repacked(saved["collate"]) == now["collate"] else []


def _listed(changes: list[Change]) -> str:
    return "; ".join(f"{name} was {old}, is {new}" for name, old, new in changes)


def _refusal(state: State, changes: list[Change]) -> ValueError:
    return ValueError(
        f"Cannot resume after batch {state['done']} of {state['batches']} in epoch {state['epoch']}, "
        f"because the data or its options changed: {_listed(changes)}. "
        "Undo the change, resume from a checkpoint taken at the end of an epoch, or load the weights alone "
        "and start a new run."
    )
