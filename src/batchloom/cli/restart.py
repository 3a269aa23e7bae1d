"""Starts a run from an earlier one: repeats it from its folder, or resumes it from a checkpoint."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser

from batchloom._options import differences
from batchloom.cli.build import check_stored, is_path
from batchloom.cli.console import say
from batchloom.cli.run_folder import RunFolder, environment

_SETTINGS = ("data", "model", "trainer", "seed", "checkpoint_every")


def choose_config(arguments: Sequence[str]) -> str:
    """Return the name of the config that the overrides apply to: ours, or with `repeat=FOLDER` that run's."""
    words = [word for word in arguments if word.lstrip("+").startswith("repeat=") and not word.endswith("=null")]
    if not words:
        return "train"
    override = OverridesParser.create().parse_override(words[-1])
    if override.is_sweep_override():
        raise ValueError("repeat takes one run folder. Quote a name that holds a comma: \"repeat='a,b'\".")
    folder = RunFolder(Path(str(override.value())).expanduser())
    folder.read_record()
    stored = folder.read_config()
    if missing := [name for name in _SETTINGS if name not in stored]:
        raise ValueError(f"{folder.config} is damaged: it lacks {missing[0]}.")
    for word in arguments:
        key = word.partition("=")[0]
        if key in ("experiment", "data", "model", "trainer") or key.startswith("data/"):
            raise ValueError(
                f"With repeat, the run's config.yaml stands in for the config groups, so {word} cannot apply."
                " Change single settings, as in trainer.accelerator=gpu, or leave repeat out."
            )
    settings = {name: stored[name] for name in _SETTINGS}
    check_stored(settings, folder.config, [word.partition("._target_=")[2] for word in arguments])
    node = {"defaults": ["command", "_self_"], **settings, "ckpt_path": None, "repeat": None}
    ConfigStore.instance().store("batchloom_repeat", node)
    return "batchloom_repeat"


def say_what_changed(earlier: RunFolder, data_hash: str) -> None:
    then, now = earlier.read_record(), environment()
    if then.get("data_hash") != data_hash:
        say(f"The data has changed since {earlier.path} was run, so the metrics may differ.")
    before = {**then.get("versions", {}), "threads": then.get("threads")}
    changes = _changes(before, {**now["versions"], "threads": now["threads"]})
    if changes:
        say(f"The set-up has changed, so the metrics may differ: {changes}.")


def say_if_identical(earlier: RunFolder, metrics: Mapping[str, float]) -> None:
    if earlier.metrics.exists():
        changes = _changes(earlier.read_metrics(), metrics)
        say(f"The metrics differ from the earlier run's: {changes}." if changes else "The metrics are identical.")


def check_resumable(checkpoint: Mapping[str, Any], config: Mapping[str, Any], path: Path) -> None:
    """Refuse settings that the checkpoint's weights, optimizer and preprocessing would silently overrule."""
    if "optimizer_states" not in checkpoint:
        raise ValueError(f"{path} holds weights but no optimizer. Resume from last.ckpt.")
    if changes := _changes(_fixed(checkpoint["batchloom"]["config"]), _fixed(config)):
        raise ValueError(
            f"{path} cannot be resumed with other settings: {changes}. Give the run's own overrides again,"
            " or add repeat=RUN_FOLDER to take them from there."
        )


def check_batching(checkpoint: Mapping[str, Any], config: Mapping[str, Any], same_folder: bool) -> None:
    """Name a change of seed or batching. In the run's own folder, it would leave a record of a run that never was."""
    if not (changes := _changes(_batching(checkpoint["batchloom"]["config"]), _batching(config))):
        return
    if same_folder:
        raise ValueError(
            f"These settings would replace those that the run was trained with: {changes}. Add repeat=RUN_FOLDER to "
            "keep them, or leave hydra.run.dir out to go on in a new folder."
        )
    say(f"The settings differ from the checkpoint's: {changes}.")


def check_same_data(checkpoint: Mapping[str, Any], data_hash: str, path: Path) -> None:
    if checkpoint["batchloom"]["data_hash"] == data_hash:
        return
    if checkpoint["callbacks"]["Recorder"]["mid_epoch"]:
        raise ValueError(
            f"The data has changed since {path} was saved in mid-epoch. Finish that epoch on the earlier data,"
            " or start a new run."
        )
    say(f"The data has changed since {path} was saved. Training goes on with the preprocessing fitted then.")


def _fixed(config: Mapping[str, Any]) -> dict[str, Any]:
    source = {name: value for name, value in (config["data"].get("source") or {}).items() if not is_path(name)}
    parts = {"model": config["model"], "data.source": source}
    return {f"{part}.{name}": value for part, settings in parts.items() for name, value in settings.items()}


def _batching(config: Mapping[str, Any]) -> dict[str, Any]:
    found = {"seed": config["seed"]}
    for name in ("batch_size", "seed", "weights", "sampler", "collate"):
        value = config["data"].get(name)
        parts = {f".{key}": part for key, part in value.items()} if isinstance(value, Mapping) else {"": value}
        found |= {f"data.{name}{key}": part for key, part in parts.items()}
    return found


def _changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    return "; ".join(f"{name} was {old} and is {new}" for name, old, new in differences(then, now))
