"""Settings that come from a run folder or a checkpoint. They may come from anyone, and from an earlier release."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import batchloom

SHARDS = "batchloom.ShardSource"
_PLAIN = (type(None), bool, int, float, str)
_HARMLESS = ("lightning.Trainer", "batchloom.collate_with_padding")


def check_stored(config: Any, origin: object, allowed: Collection[str], how: str) -> None:
    """Refuse settings that would run code other than ours or the `allowed` names.

    `how` says how to allow one, with the fields {key} and {target}.
    """
    for key, target in foreign_targets(config):
        if target not in allowed:
            raise ValueError(
                f"{origin} asks to run {target!r}, which is not one of batchloom's classes. Stored settings run other "
                f"code only where you name it. If you trust it, add {how.format(key=key, target=target)}."
            )
    for _, value in _walk(config):
        if isinstance(value, str) and "${" in value:
            raise ValueError(f"{origin} holds the interpolation {value!r}, but stored settings must be plain values.")
        # We never store these, and some tell fsspec where to write.
        if isinstance(value, Mapping) and value.get("_target_") == SHARDS and value.get("storage_options"):
            raise ValueError(f"{origin} holds storage_options, which stored settings must not. Set them to null.")


def foreign_targets(config: Any) -> list[tuple[str, str]]:
    """Return the dotted key and the value of each `_target_` that is not ours."""
    targets = [(".".join(path), str(value)) for path, value in _walk(config) if path[-1:] == ("_target_",)]
    return [(key, name) for key, name in targets if name not in _HARMLESS and _our_class(name) is None]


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


def _walk(config: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    yield path, config
    if isinstance(config, Mapping | list | tuple):
        for name, value in config.items() if isinstance(config, Mapping) else enumerate(config):
            yield from _walk(value, (*path, str(name)))


def _our_class(target: str) -> type | None:
    package, _, name = target.partition(".")
    found = getattr(batchloom, name) if package == "batchloom" and name in batchloom.__all__ else None
    return found if isinstance(found, type) else None
