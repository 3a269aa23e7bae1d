"""Turns parts of a resolved config into objects: the source, the DataModule, the Trainer and any model."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from hydra.utils import instantiate, to_absolute_path
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar

import batchloom
from batchloom._urls import is_url
from batchloom.cli.console import no_such_setting
from batchloom.cli.overrides import chosen, overridden
from batchloom.cli.stored import SHARDS
from batchloom.loaders.base import Streamed
from batchloom.sources.base import Source
from batchloom.sources.schema import Schema
from batchloom.tasks.reference import ReferenceTask

_ANNOTATIONS = {str: ("str", "Literal"), float: ("float",), int: ("int", "float", "bool", "Literal")}
_WANTED = {"bool": "true or false", "float": "a number", "int": "a whole number", "str": "a word"}
REFERENCE = "batchloom.ReferenceTask"
Factory = Callable[..., LightningModule]


def _build(key: str, config: Mapping[str, Any], **objects: Any) -> Any:
    # Passed to `instantiate` itself, dataclasses and containers would be rebuilt as configs.
    make = instantiate(config, _partial_=True, _convert_="all")
    _check_arguments(key, make.func, make.keywords)
    return make(**objects)


def _check_arguments(key: str, factory: Callable[..., Any], given: Iterable[str]) -> None:
    """Refuse a setting below `key` that `factory` has no argument for."""
    parameters = inspect.signature(factory).parameters
    if _takes_any(parameters):
        return
    for name in given:
        if name not in parameters:
            known = [f"{key}.{known}" for known in parameters]
            raise no_such_setting(f"{key}.{name}", known, f"{factory.__name__} has no such argument.")


def build_source(data: Mapping[str, Any]) -> Source:
    if not data.get("source"):
        raise ValueError("No data was chosen. Add an experiment, such as experiment=tabular, or data/source=table.")
    return _build("data.source", data["source"])


def schema_if_any(source: Source) -> Schema | None:
    """A user's own model may read columns that no schema describes, such as token ids without a target."""
    with suppress(ValueError, OSError):
        return source.schema()
    return None


def build_datamodule(data: Mapping[str, Any], source: Source) -> Any:
    """Build any of the DataModules over the splits of `source`."""
    options = {name: value for name, value in data.items() if name != "source"}
    kind = options["_target_"]
    if isinstance(name := options.get("transform"), str):
        raise TypeError(f"To name a function, write 'data.transform={{_target_: {name}, _partial_: true}}'.")
    if kind not in ("batchloom.TensorDataModule", "batchloom.DatasetDataModule"):
        return _build("data", options, source=source)
    given = source.splits()
    if kind == "batchloom.DatasetDataModule":
        if any(isinstance(columns, Streamed) for columns in given.values()):
            raise ValueError("Shards are read a window at a time, and not by row. Use data=source or data=tensor.")
        given = {name: batchloom.Rows(columns) for name, columns in given.items()}
    if options.get("weights") == "balanced":
        given = {**given, "weights": batchloom.balanced_weights(source.classes())}
    return _build("data", options, **given)


def build_trainer(config: Mapping[str, Any], **objects: Any) -> Trainer:
    """Build the Trainer, with the callbacks and plugins of `config` before the given ones, and one progress bar."""
    _check_trainer(config)
    make = instantiate(config, _partial_=True, _convert_="all")
    _check_arguments("trainer", make.func, make.keywords)
    for name in ("callbacks", "plugins"):
        own = make.keywords.get(name) or []
        objects[name] = [*(own if isinstance(own, list) else [own]), *objects.get(name, [])]
    if config.get("enable_progress_bar", True) and not any(isinstance(c, ProgressBar) for c in objects["callbacks"]):
        objects["callbacks"] += (bars := progress_bars())
        objects["enable_progress_bar"] = bool(bars)
    if config.get("accelerator") == "auto" and "ddp" in str(config.get("strategy")) and MPSAccelerator.is_available():
        objects["accelerator"] = "cpu"  # Lightning would choose a Mac's GPU, and then refuse DDP on it.
    return make(**objects)


def progress_bars() -> list[Callback]:
    """Return a bar for a terminal. In a log file, each of its redraws would stay."""
    # Drawing the bar at every step would cost as much as a step of a small model.
    return [TQDMProgressBar(refresh_rate=20)] if sys.stdout.isatty() else []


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
    are_shards = source.get("_target_") == SHARDS
    return {
        name: _absolute(value) if is_place(source, name) and (are_shards or isinstance(value, str)) else value
        for name, value in source.items()
    }


def _absolute(paths: Any) -> Any:
    if isinstance(paths, Mapping):
        return {_absolute(path): count for path, count in paths.items()}
    if isinstance(paths, list):
        return list(map(_absolute, paths))
    return paths if paths is None or is_url(paths) else to_absolute_path(os.path.expanduser(str(paths)))


def is_path(name: str) -> bool:
    return name == "path" or name.endswith("_path")


def is_place(source: Mapping[str, Any], name: str) -> bool:
    """Whether a source's setting only says where something lies."""
    return is_path(name) or (name == "cache" and source.get("_target_") == SHARDS)


def find_model(name: str) -> Factory:
    return instantiate({"_target_": name}, _partial_=True).func


def takes_schema(factory: Factory) -> bool:
    """Say whether the model names `schema`, or hands `**kwargs` on to a base class that does."""
    for each in factory.__mro__ if isinstance(factory, type) else [factory]:
        parameters = inspect.signature(each).parameters
        if "schema" in parameters or not _takes_any(parameters):
            return "schema" in parameters
    return False


def build_model(settings: Mapping[str, Any], factory: Factory, source: Source) -> LightningModule:
    # Hydra builds the arguments only: a class from Python may have no name that it could import.
    arguments = instantiate({**settings, "_target_": "builtins.dict"}, _partial_=True, _convert_="all")
    _check_arguments("model", factory, arguments.keywords)
    schema = {"schema": source.schema()} if takes_schema(factory) else {}
    model = factory(*arguments.args, **arguments.keywords | schema)
    if not isinstance(model, LightningModule):
        raise TypeError(f"The model is a {type(model).__name__}. Give a subclass of lightning.LightningModule.")
    return model


def without_reference_settings(settings: Mapping[str, Any], factory: Factory) -> dict[str, Any]:
    """Where only `model._target_` was changed, drop the reference model's settings, unless the class is like it."""
    parameters = inspect.signature(factory).parameters
    if chosen("model") != "reference" or _takes_any(parameters):
        return dict(settings)
    like_reference = {"width", "layers", "dropout", "lr", "lr_half_life", "weight_decay"} <= parameters.keys()
    unwanted = inspect.signature(ReferenceTask).parameters.keys() - (parameters.keys() if like_reference else set())
    return {name: value for name, value in settings.items() if name not in unwanted or overridden(f"model.{name}")}


def _takes_any(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
