"""A loader's place as plain values, and the place that such values mean for a loader of now."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from batchloom.loaders.fingerprint import quick_hash
from batchloom.loaders.record import Change, Record, compare, make_record, order_hash, read_record, with_contents
from batchloom.sampling.cursor import Place
from batchloom.sampling.planner import Leg

if TYPE_CHECKING:
    from batchloom.loaders.base import Loader

STATE_VERSION = 1

State = Mapping[str, Any]


def state_at(loader: "Loader", place: Place) -> dict[str, Any]:
    sampler, (epoch, done, legs) = loader.sampler, place
    state: dict[str, Any] = {
        "version": STATE_VERSION,
        "epoch": epoch,
        "done": done,
        "batches": sampler.steps(epoch),
        "epoch_is_set": sampler.cursor.pinned,
    }
    if legs and done < state["batches"]:
        state |= {"legs": [leg._asdict() for leg in legs], "first_step": sampler.first_step(epoch, legs)}
    record = make_record(loader)
    if _in_mid_epoch(state):
        record = with_contents(record, loader, sampler.planner.plan(epoch, legs))
    return {**state, "record": record}


def place_of(state: State, loader: "Loader") -> Place:
    """Return where to go on. In mid-epoch, other ranks or sizes get a new plan, and any other change is refused."""
    check_version(state)
    sampler, epoch = loader.sampler, state["epoch"]
    if not _in_mid_epoch(state):
        return Place(epoch, sampler.steps(epoch) if state["done"] else 0)
    saved, planner = read_record(state["record"], loader), sampler.planner
    order, now = saved.pop("order"), make_record(loader) | {"values": quick_hash(loader.dataset, saved["values"])}
    resizable = {"world_size", *planner.strategy.sizes, *_following_sizes(saved, now)}
    if loader.fitting.splits_rows:  # other packs make other rows
        resizable.discard("pack_length")
    changes = compare(saved, now)
    if refused := [change for change in changes if change[0] not in resizable]:
        raise _refusal(state, refused)

    legs = tuple(Leg(**leg) for leg in state.get("legs", ()))
    sizes = {name: value for name, value in saved["sampler"]["options"].items() if name in planner.strategy.sizes}
    last = Leg(saved["world_size"], sizes, state["done"] - state.get("first_step", 0))
    order_now = order_hash((planner.resized(last) if changes else planner).plan(epoch, legs))
    if order != order_now:
        raise _refusal(state, [("the order of batches", order, order_now)])
    if not changes:
        return Place(epoch, state["done"], legs)
    legs = (*legs, last)
    first = sampler.first_step(epoch, legs)
    warnings.warn(
        f"Resuming in epoch {epoch} with other batches: {_listed(changes)}. The rows not yet seen are planned anew, in "
        f"{sampler.steps(epoch) - first} batches on this rank. A schedule that counts steps is not adjusted.",
        stacklevel=3,
    )
    return Place(epoch, first, legs)


def check_version(state: State) -> None:
    if state.get("version") != STATE_VERSION:
        raise ValueError(
            f"The state has version {state.get('version')!r}, but this batchloom reads version {STATE_VERSION}. "
            "Give what state_dict() returned, and upgrade batchloom if a newer one wrote it."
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
