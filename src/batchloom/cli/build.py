"""Turns parts of a resolved config into objects."""

import inspect
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from hydra.utils import instantiate, to_absolute_path
from lightning import Trainer
from lightning.pytorch.accelerators import MPSAccelerator

import batchloom
from batchloom.sources.base import Source

_ANNOTATIONS = {str: ("str", "Literal"), float: ("float",), int: ("int", "float", "bool", "Literal")}
_WANTED = {"bool": "true or false", "float": "a number", "int": "a whole number", "str": "a word"}


def build(config: Mapping[str, Any], **objects: Any) -> Any:
    # Passed to `instantiate` itself, dataclasses and containers would be rebuilt as configs.
    return instantiate(config, _partial_=True, _convert_="all")(**objects)


def build_source(data: Mapping[str, Any]) -> Source:
    if not data.get("source"):
        raise ValueError("No data was chosen. Add an experiment, such as experiment=tabular, or data/source=table.")
    return build(data["source"])


def build_datamodule(data: Mapping[str, Any], source: Source) -> Any:
    """Build any of the DataModules over the splits of `source`."""
    options = {name: value for name, value in data.items() if name != "source"}
    kind = options["_target_"]
    if kind not in ("batchloom.TensorDataModule", "batchloom.DatasetDataModule"):
        return build(options, source=source)
    given = source.splits()
    if kind == "batchloom.DatasetDataModule":
        given = {name: batchloom.Rows(columns) for name, columns in given.items()}
    if options.get("weights") == "balanced":
        given = {**given, "weights": batchloom.balanced_weights(source.classes())}
    return build(options, **given)


def build_trainer(config: Mapping[str, Any], **objects: Any) -> Trainer:
    """Build the Trainer, with the callbacks and plugins of `config` before the given ones."""
    _check_trainer(config)
    make = instantiate(config, _partial_=True, _convert_="all")
    for name in ("callbacks", "plugins"):
        own = make.keywords.get(name) or []
        objects[name] = [*(own if isinstance(own, list) else [own]), *objects.get(name, [])]
    if config.get("accelerator") == "auto" and "ddp" in str(config.get("strategy")) and MPSAccelerator.is_available():
        objects["accelerator"] = "cpu"  # Lightning would choose a Mac's GPU, and then refuse DDP on it.
    return make(**objects)


def _check_trainer(config: Mapping[str, Any]) -> None:
    """Refuse what the Trainer would misread ("no" as True), or fail on without naming the option."""
    parameters = inspect.signature(Trainer.__init__).parameters
    for name in config.keys() & parameters.keys():
        value, allowed = config[name], str(parameters[name].annotation)
        kinds = _ANNOTATIONS.get(type(value), ())
        if kinds and not any(re.search(rf"\b{kind}\b", allowed) for kind in kinds):
            wanted = next((words for kind, words in _WANTED.items() if re.search(rf"\b{kind}\b", allowed)), "a config")
            raise TypeError(f"trainer.{name} must be {wanted}, but got {value!r}.")
    for name in ("max_epochs", "max_steps", "limit_train_batches"):
        if config.get(name) == 0:
            raise ValueError(f"With trainer.{name}=0 nothing would be trained. To test a model, use batchloom-eval.")
    for name in ("accumulate_grad_batches", "val_check_interval", "check_val_every_n_epoch"):
        if isinstance(value := config.get(name), int | float) and value <= 0:
            raise ValueError(f"trainer.{name} must be above 0, but got {value}.")
    if "default_root_dir" in config:
        raise ValueError("trainer.default_root_dir is the run folder. Set it with hydra.run.dir=FOLDER.")


def with_absolute_paths(source: Mapping[str, Any]) -> dict[str, Any]:
    """Return a source's settings as they must be recorded to work from another folder."""
    return {
        name: to_absolute_path(os.path.expanduser(value)) if is_path(name) and isinstance(value, str) else value
        for name, value in source.items()
    }


def is_path(name: str) -> bool:
    return name == "path" or name.endswith("_path")


def check_stored(config: Any, origin: object, allowed: Collection[str] = ()) -> None:
    """Refuse stored settings that would run code other than our classes: they may come from anyone."""
    if isinstance(config, Mapping):
        target = config.get("_target_", "lightning.Trainer")
        if target != "lightning.Trainer" and not _is_our_class(target) and str(target) not in allowed:
            raise ValueError(
                f"{origin} asks to run {target!r}, which is not one of batchloom's classes. The commands run other"
                " code only where batchloom-train's own command line names it, as KEY._target_=NAME."
            )
        config = list(config.values())
    if isinstance(config, list | tuple):
        for value in config:
            check_stored(value, origin, allowed)
    elif isinstance(config, str) and "${" in config:
        raise ValueError(f"{origin} holds the interpolation {config!r}, but stored settings must be plain values.")


def _is_our_class(target: Any) -> bool:
    package, _, name = str(target).partition(".")
    return package == "batchloom" and name in batchloom.__all__ and isinstance(getattr(batchloom, name), type)
