"""Builds the model, which may be any LightningModule of the user's."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from hydra.utils import instantiate
from lightning import LightningModule

from batchloom.cli.build import check_arguments
from batchloom.cli.overrides import chosen, overridden
from batchloom.sources.base import Source
from batchloom.tasks.reference import ReferenceTask

REFERENCE = "batchloom.ReferenceTask"
Factory = Callable[..., LightningModule]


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
    check_arguments("model", factory, arguments.keywords)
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
