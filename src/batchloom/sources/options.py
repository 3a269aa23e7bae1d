"""Checks of the options and stored state that several sources share."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from batchloom._options import differences

Names = str | int | Iterable[str | int] | None

STATE_VERSION = 1
TASKS = ("classification", "regression", "tagging")


def names(option: str, value: Any) -> list[str]:
    """Return one name or several as a list. A command line gives the name 2020 as an int."""
    if value is None:
        return []
    if isinstance(value, set | frozenset):
        raise TypeError(f"{option} is a set, whose order changes from one process to the next. Give sorted(names).")
    given = list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) else [value]
    if not all(isinstance(name, str | Integral) and not isinstance(name, bool) for name in given):
        arrow = type(given[0]).__module__.startswith("pyarrow")
        fix = "Give the table's column_names." if arrow else "Put each name in quotes."
        raise TypeError(f"{option} must be a name or a list of names, but got {value!r:.200}. {fix}")
    found = [str(name) for name in given]
    if len(set(found)) < len(found):
        twice = Counter(found).most_common(1)[0][0]
        raise ValueError(f"{option} holds a name twice: {twice!r}. Give each name once.")
    return found


def one_name(option: str, value: Any) -> str | None:
    found = names(option, value)
    if len(found) > 1:
        raise ValueError(f"{option} must be one name, but got {found}. Choose one of them.")
    return found[0] if found else None


def choice(option: str, value: Any, allowed: Sequence[str]) -> str:
    if value not in allowed:
        raise ValueError(f"{option} must be one of {', '.join(allowed)}, but got {value!r}.")
    return str(value)


def optional_task(value: Any, allowed: Sequence[str] = TASKS) -> str | None:
    return None if value is None else choice("task", value, allowed)


def fraction(option: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{option} must be a number such as 0.1, but got {value!r}.")
    if not 0 <= float(value) < 1:
        raise ValueError(f"{option} must be at least 0 and below 1, but got {value}. A tenth of the rows is 0.1.")
    return float(value)


def target_as_input(name: str) -> ValueError:
    return ValueError(f"The column {name!r} is the target, so it cannot be an input too. Remove it from the inputs.")


def check_state(state: Mapping[str, Any], roles: Mapping[str, Any], task: str | None) -> None:
    """Refuse a state of another version, or one that was fitted for other roles or another task."""
    if state.get("version") != STATE_VERSION:
        raise ValueError(
            f"The stored preprocessing has version {state.get('version')!r}, but this batchloom reads version "
            f"{STATE_VERSION}. Use the source and the batchloom version that wrote it, or train again."
        )
    stored, wanted = {**state["roles"], "task": state["task"]}, {**roles, "task": task or state["task"]}
    if changed := [name for name, _, _ in differences(stored, wanted)]:
        before, now = (", ".join(f"{name}={side.get(name)!r}" for name in changed) for side in (stored, wanted))
        raise ValueError(
            f"The stored preprocessing was fitted for {before}, but this source has {now}. "
            "Restore those settings, or train again."
        )
