"""Settings that come from a run folder or a checkpoint. They may come from anyone, and from an earlier release."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import batchloom

_PLAIN = (type(None), bool, int, float, str)


def check_stored(config: Any, origin: object, allowed: Collection[str], how: str) -> None:
    """Refuse settings that would run code other than ours or the `allowed` names. `how` to allow one has a {}."""
    for target in foreign_targets(config):
        if target not in allowed:
            raise ValueError(
                f"{origin} asks to run {target!r}, which is not one of batchloom's classes. Stored settings run other "
                f"code only where you name it. If you trust it, add {how.format(target)}."
            )
    for value in _walk(config):
        if isinstance(value, str) and "${" in value:
            raise ValueError(f"{origin} holds the interpolation {value!r}, but stored settings must be plain values.")


def foreign_targets(config: Any) -> list[str]:
    targets = [str(node["_target_"]) for node in _walk(config) if isinstance(node, Mapping) and "_target_" in node]
    harmless = ("lightning.Trainer", "batchloom.collate_with_padding")
    return [target for target in targets if target not in harmless and _our_class(target) is None]


def with_defaults(config: Any) -> Any:
    """Add the options that our classes have gained since `config` was stored. Their defaults keep its results."""
    if not isinstance(config, Mapping):
        return config
    filled = {name: with_defaults(value) for name, value in config.items()}
    if (ours := _our_class(str(config.get("_target_")))) is not None:
        for option in inspect.signature(ours).parameters.values():
            if option.kind is option.KEYWORD_ONLY and isinstance(option.default, _PLAIN):
                filled.setdefault(option.name, option.default)
    return filled


def _walk(config: Any) -> Iterator[Any]:
    yield config
    if isinstance(config, Mapping | list | tuple):
        for value in config.values() if isinstance(config, Mapping) else config:
            yield from _walk(value)


def _our_class(target: str) -> type | None:
    package, _, name = target.partition(".")
    found = getattr(batchloom, name) if package == "batchloom" and name in batchloom.__all__ else None
    return found if isinstance(found, type) else None
