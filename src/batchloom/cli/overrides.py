"""Runs a command under Hydra."""

import os
import re
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from batchloom.cli.console import exit_on_mistake, is_first_rank, say

Config = dict[str, Any]


def run_with_overrides(job: Callable[[DictConfig, Path], None], config_name: str, arguments: Sequence[str]) -> None:
    """Call `job` with the config and the run folder, once or for each job of a multirun."""
    for word in arguments:
        if slip := re.fullmatch(r"\+*data\.(source|sampler|collate)=(?!null$)(\w+)", word):
            raise ValueError(f"A file of a group is chosen with a slash: write data/{slip[1]}={slip[2]}.")

    def run(config: DictConfig) -> None:
        # DDP starts its ranks with this command line and more overrides, which Hydra refuses after a flag.
        sys.argv[1:] = sorted(sys.argv[1:], key=_is_override)
        running = HydraConfig.get()
        if running.mode == RunMode.MULTIRUN:
            say(f"\nJob {running.job.num}: {' '.join(running.overrides.task)}")
        # Hydra would hold a mistake back until all jobs of a sweep have run.
        with exit_on_mistake():
            job(config, Path(running.runtime.output_dir))

    with ExitStack() as stack:
        stack.callback(_restore, sys.argv, os.environ.get("HYDRA_FULL_ERROR"))
        sys.argv = [sys.argv[0], *arguments]
        os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises errors, where it would print a traceback.
        if not is_first_rank():
            # Only the first rank writes. Left alone, Hydra would make each of the others a folder of its own.
            scratch = stack.enter_context(TemporaryDirectory())
            elsewhere = [f"hydra.run.dir='{scratch}'", f"hydra.sweep.dir='{scratch}'"]
            sys.argv[1:] = sorted(arguments, key=_is_override) + elsewhere
        hydra.main("pkg://batchloom.conf", config_name, version_base="1.3")(run)()


def resolved(config: DictConfig, known: Collection[str]) -> Config:
    """Return the settings as plain values, and refuse any that the command would ignore."""
    if unknown := [name for name in config if name not in known]:
        raise ValueError(f"There is no setting {unknown[0]!r}. Run the command with --help to list them.")
    if missing := sorted(set(known) - set(config)):
        raise ValueError(f"The command needs the setting {missing[0]!r}, so it cannot be removed.")
    settings: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return settings


def overridden(key: str) -> bool:
    """Say whether the command line of the running job sets `key`."""
    overrides = HydraConfig.get().overrides
    return any(word.lstrip("+").startswith(f"{key}=") for word in (*overrides.task, *overrides.hydra))


def _is_override(word: str) -> bool:
    return word.startswith("~") or ("=" in word and not word.startswith("-"))


def _restore(argv: list[str], full_error: str | None) -> None:
    sys.argv = argv
    if full_error is None:
        del os.environ["HYDRA_FULL_ERROR"]
    else:
        os.environ["HYDRA_FULL_ERROR"] = full_error
