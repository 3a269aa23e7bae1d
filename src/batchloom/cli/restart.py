"""Starts a run from an earlier one: repeats it from its folder, or resumes it from a checkpoint."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser

from batchloom._options import differences
from batchloom.cli.build import is_path, is_place
from batchloom.cli.console import say
from batchloom.cli.overrides import Config, chooses_a_file, named_folder, overridden, sweeps
from batchloom.cli.run_folder import RunFolder, environment
from batchloom.cli.stored import check_stored, with_defaults

_SETTINGS = ("data", "model", "trainer", "seed", "checkpoint_every")
_LATER_SETTINGS = ("monitor", "monitor_mode")  # null where a run lacks them
_CUT = ("val_fraction", "test_fraction", "split_seed", "folds", "fold")
_TRAINER_SIZES = ("devices", "num_nodes", "accumulate_grad_batches")
_SIZES = (*_TRAINER_SIZES, "batch_size", "max_tokens", "pack_length", "length", "step_rows", "accumulate")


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
        if chooses_a_file(word):
            raise ValueError(
                f"With repeat, the run's config.yaml stands in for the config groups, so {word} cannot apply."
                " Change single settings, as in trainer.accelerator=gpu, or leave repeat out."
            )
    settings = {name: stored.get(name) for name in (*_SETTINGS, *_LATER_SETTINGS)}
    named = [word.partition("._target_=")[2] for word in arguments]
    check_stored(settings, folder.config, named, "{key}={target}")
    node = {"defaults": ["command", "_self_"], **with_defaults(settings), "ckpt_path": None, "repeat": None}
    ConfigStore.instance().store("batchloom_repeat", node)
    return "batchloom_repeat"


def last_checkpoint(config: Config) -> Path | None:
    """For ckpt_path=last, return the checkpoint in the job's own folder, or None if the run is still to start."""
    if (folder := named_folder(config)) is None:
        raise ValueError("ckpt_path=last resumes the run in its own folder. Name that with hydra.run.dir=FOLDER.")
    last = RunFolder(folder).last
    return last if last.exists() else None


def to_resume(config: Config, folder: RunFolder) -> list[str]:
    """Return the overrides that the running command needs to resume its own folder or, in a multirun, all of them."""
    overrides = [] if config["ckpt_path"] == "last" else ["ckpt_path=last"]
    if named_folder(config) is None:
        path = str(folder.path.parent if sweeps() else folder.path)
        overrides.append(
            f"hydra.run.dir={path}" if re.fullmatch(r"[\w./-]+", path, re.ASCII) else f'hydra.run.dir="{path}"'
        )
    return overrides


def say_what_changed(earlier: RunFolder, data_hash: str) -> None:
    then, now = earlier.read_record(), environment()
    if then.get("data_hash") != data_hash:
        say(f"The data has changed since {earlier.path} was run, so the metrics may differ.")
    if resized := then.get("resumed_with"):
        say(f"That run was resumed with other settings, so the metrics may differ: {'; '.join(resized)}.")
    before = {**then.get("versions", {}), "threads": then.get("threads")}
    changes = _changes(before, {**now["versions"], "threads": now["threads"]})
    if changes:
        say(f"The set-up has changed, so the metrics may differ: {changes}.")


def earlier_rest(earlier: RunFolder, config: Config) -> dict[str, list[str]] | None:
    """Return the columns that `rest` took then, unless the command line changes what it chooses from."""
    then, now = (with_defaults(settings)["data"]["source"] for settings in (earlier.read_config(), config))
    if any(not is_path(name) and name not in _CUT for name, _, _ in differences(then, now)):
        return None
    return earlier.read_record().get("rest")


def say_if_identical(earlier: RunFolder, metrics: Mapping[str, float]) -> None:
    if earlier.metrics.exists():
        changes = _changes(earlier.read_metrics(), metrics)
        say(f"The metrics differ from the earlier run's: {changes}." if changes else "The metrics are identical.")


def keep_model_as_trained(checkpoint: Mapping[str, Any], config: Config) -> None:
    """Drop the model's settings that the checkpoint is too old to have: our config's choices are for new runs."""
    stored = checkpoint["batchloom"]["config"]["model"]
    for name in with_defaults(stored).keys() - stored.keys():
        if not overridden(f"model.{name}"):
            config["model"].pop(name, None)


def check_resumable(checkpoint: Mapping[str, Any], config: Mapping[str, Any], path: Path) -> None:
    """Refuse settings that the checkpoint's weights, optimizer and preprocessing would silently overrule."""
    if "optimizer_states" not in checkpoint:
        raise ValueError(f"{path} holds weights but no optimizer. Resume from a last.ckpt, or start a new run.")
    if changes := _changes(_fixed(checkpoint["batchloom"]["config"]), _fixed(config)):
        raise ValueError(
            f"{path} cannot be resumed with other settings: {changes}. Give the run's own overrides again,"
            " or repeat=RUN_FOLDER in place of these, to take them from there."
        )


def check_batching(checkpoint: Mapping[str, Any], config: Mapping[str, Any], same_folder: bool) -> list[str]:
    """Name a change of seed, batching or devices, and return all that the run has had, for its record.

    In the run's own folder only sizes may change: other hardware needs that, while the rest would make it another run.
    """
    record = checkpoint["batchloom"]
    then, now = _batching(record["config"]), _batching(config)
    if same_folder and (refused := _changes(_without_sizes(then), _without_sizes(now))):
        raise ValueError(
            f"These settings would replace those that the run was trained with: {refused}. To keep those, give "
            "repeat=RUN_FOLDER in place of these. Or go on in a new folder: give ckpt_path the checkpoint's path, and "
            "leave hydra.run.dir out."
        )
    earlier = list(record.get("resumed_with", []))
    if not (changes := _changes(then, now)):
        return earlier
    say(f"The settings differ from the checkpoint's: {changes}.")
    return [*earlier, f"after step {checkpoint['global_step']}, {changes}"]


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
    config = with_defaults(config)
    given = config["data"].get("source") or {}
    source = {name: value for name, value in given.items() if not is_place(given, name)}
    parts = {"model": config["model"], "data.source": source}
    found = {f"{part}.{name}": value for part, settings in parts.items() for name, value in settings.items()}
    return found | {name: config.get(name) for name in _LATER_SETTINGS}


def _batching(config: Mapping[str, Any]) -> dict[str, Any]:
    found = {"seed": config["seed"]} | {f"trainer.{name}": config["trainer"].get(name) for name in _TRAINER_SIZES}
    data = with_defaults(config["data"])
    for name in ("batch_size", "seed", "weights", "replacement", "shuffle", "sampler", "collate", "transform"):
        value = data.get(name)
        parts = {f".{key}": part for key, part in value.items()} if isinstance(value, Mapping) else {"": value}
        found |= {f"data.{name}{key}": part for key, part in parts.items()}
    return found


def _without_sizes(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key.rpartition(".")[2] not in _SIZES}


def _changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    return "; ".join(f"{name} was {old} and is {new}" for name, old, new in differences(then, now))
