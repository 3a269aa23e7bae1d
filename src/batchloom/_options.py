"""The base of objects that are nothing but their options: strategies and collates."""

import copy
from collections.abc import Mapping
from typing import Any, Self


class Options:
    # Not a dataclass: Hydra would take an instance passed to `instantiate` for a config, and turn it into a dict.

    def __repr__(self) -> str:
        options = (f"{name}={describe(value)}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({', '.join(options)})"

    def replace(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed


def describe(option: Any) -> str:
    """Spell an option the same way in every process, so without memory addresses."""
    if option is None or isinstance(option, Options | str | int | float | complex):
        return repr(option)
    if isinstance(option, dict):
        return "{" + ", ".join(f"{name!r}: {describe(value)}" for name, value in option.items()) + "}"
    if type(option).__module__ == "torch" and not callable(option):
        return str(option)
    return getattr(option, "__name__", type(option).__name__)


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
    """Return the name, old value and new value of each entry that two records do not share."""
    return [(name, old.get(name), new.get(name)) for name in {**old, **new} if old.get(name) != new.get(name)]
