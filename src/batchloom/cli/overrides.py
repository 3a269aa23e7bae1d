"""Runs a command under Hydra."""

import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import ConfigCompositionException
from hydra.types import RunMode
from hydra.utils import to_absolute_path
from omegaconf import DictConfig, OmegaConf

from batchloom.cli.console import exit_on_mistake, is_first_rank, no_such_setting, say, shown
from batchloom.cli.stored import foreign_targets

Config = dict[str, Any]

_GROUPS = ("experiment", "data", "model", "trainer", "data/source", "data/sampler", "data/collate")
_SCRATCH = "batchloom-rank-"
_SEE_HELP = "Run the command with --help to list the settings."


def run_with_overrides(job: Callable[[DictConfig, Path], None], config_name: str, arguments: Sequence[str]) -> None:
    """Call `job` with the config and the run folder, once or for each job of a multirun."""
    for word in arguments:
        if slip := re.fullmatch(r"\+*data\.(source|sampler|collate)=(?!null$)(\w+)", word):
            raise ValueError(f"A file of a group is chosen with a slash: write data/{slip[1]}={slip[2]}.")

    def run(config: DictConfig) -> None:
        # DDP starts its ranks with this command line and more overrides, which Hydra refuses after a flag.
        sys.argv[1:] = sorted(sys.argv[1:], key=_is_override)
        running = HydraConfig.get()
        if sweeps():
            say(f"\nJob {running.job.num}: {' '.join(map(shown, running.overrides.task))}")
        # Hydra would hold a mistake back until all jobs of a sweep have run.
        with exit_on_mistake():
            job(config, Path(running.runtime.output_dir))

    with ExitStack() as stack:
        stack.callback(_restore, sys.argv, os.environ.get("HYDRA_FULL_ERROR"))
        sys.argv = [sys.argv[0], *arguments]
        os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises errors, where it would print a traceback.
        if not is_first_rank():
            # Only the first rank writes. Left alone, Hydra would make each of the others a folder of its own.
            scratch = stack.enter_context(TemporaryDirectory(prefix=_SCRATCH))
            elsewhere = [f"hydra.run.dir='{scratch}'", f"hydra.sweep.dir='{scratch}'"]
            sys.argv[1:] = sorted(arguments, key=_is_override) + elsewhere
        try:
            hydra.main("pkg://batchloom.conf", config_name, version_base="1.3")(run)()
        except ConfigCompositionException:
            _refuse_unknown_settings(config_name, arguments)
            raise


def resolved(config: DictConfig, known: Collection[str]) -> Config:
    """Return the settings as plain values, refuse any that the command would ignore, and let own code be found."""
    if unknown := [name for name in config if name not in known]:
        raise no_such_setting(str(unknown[0]), _keys(OmegaConf.to_container(config), skip=unknown), _SEE_HELP)
    if missing := sorted(set(known) - set(config)):
        raise ValueError(f"The command needs the setting {missing[0]!r}, so it cannot be removed.")
    settings: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    if foreign_targets(settings):
        import_from_working_folder()
    return settings


def import_from_working_folder() -> None:
    """Let modules in the working folder be found, as `python -m` does. Call it only once the user has named code."""
    if (folder := to_absolute_path(".")) not in sys.path:
        sys.path.insert(0, folder)


def sweeps() -> bool:
    """Say whether the running job is one of a multirun."""
    return HydraConfig.get().mode == RunMode.MULTIRUN


def overridden(key: str) -> bool:
    """Say whether the command line of the running job sets `key`."""
    overrides = HydraConfig.get().overrides
    return any(word.lstrip("+").startswith(f"{key}=") for word in (*overrides.task, *overrides.hydra))


def chosen(group: str) -> str | None:
    """Return the name of the running job's file of a config group."""
    return HydraConfig.get().runtime.choices.get(group)


def chooses_a_file(word: str) -> bool:
    return word.partition("=")[0] in _GROUPS


def named_folder(config: Config) -> Path | None:
    """Return the job's folder if the command line names one. Unlike Hydra's own, this is the same on every rank."""
    running = HydraConfig.get()
    words = [word for word in running.overrides.hydra if _SCRATCH not in word]
    given = {each.key_or_group: each.value() for each in OverridesParser.create().parse_overrides(words)}
    folder = given.get("hydra.sweep.dir" if sweeps() and "hydra.sweep.dir" in given else "hydra.run.dir")
    if folder is None:
        return None
    path = Path(to_absolute_path(str(OmegaConf.create({**config, "folder": folder}).folder)))
    return path / str(running.sweep.subdir) if sweeps() else path


def _refuse_unknown_settings(config_name: str, arguments: Sequence[str]) -> None:
    """Name the first override of a key that the chosen files lack, and that no other override adds."""
    with hydra.initialize_config_module("batchloom.conf", version_base="1.3"):
        config = hydra.compose(config_name, list(filter(chooses_a_file, arguments)))
    known = [*_GROUPS, *_keys(OmegaConf.to_container(config))]
    words = {word.partition("=")[0]: word for word in filter(_is_override, arguments)}
    for key, word in words.items():
        if key.startswith(("+", "~", "hydra.", "hydra/")) or f"+{key}" in words:
            continue
        if not any(f"{other}.".startswith(f"{key}.") for other in known):
            advice = f"{_SEE_HELP} To add an argument of your model or of the Trainer, write +{word}."
            raise no_such_setting(key, known, advice) from None


def _keys(config: Any, skip: Collection[Any] = ()) -> Iterator[str]:
    for name, value in config.items():
        if name not in skip:
            yield from (f"{name}.{key}" for key in _keys(value)) if isinstance(value, Mapping) else [name]


def _is_override(word: str) -> bool:
    return word.startswith("~") or ("=" in word and not word.startswith("-"))


def _restore(argv: list[str], full_error: str | None) -> None:
    sys.argv = argv
    if full_error is None:
        del os.environ["HYDRA_FULL_ERROR"]
    else:
        os.environ["HYDRA_FULL_ERROR"] = full_error
