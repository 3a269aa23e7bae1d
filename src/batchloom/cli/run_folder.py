"""The files of a run. None names another by its path, so the folder can be moved."""

import csv
import io
import json
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import yaml

from batchloom._files import write_json, write_text
from batchloom.columns.compiled import gather_form

FORMAT = 1
PACKAGES = ("batchloom", "torch", "lightning", "torchmetrics", "numpy", "hydra-core", "duckdb")


def environment() -> dict[str, Any]:
    """Return what can change a result although the settings and the data are the same."""
    versions = {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}
    return {"versions": versions, "threads": torch.get_num_threads()}


def check_format(record: Any, path: Path) -> None:
    found = record.get("format") if isinstance(record, dict) else None
    if found != FORMAT:
        raise ValueError(
            f"{path} has format {found!r}, but this batchloom reads format {FORMAT}. Use the version that wrote it."
        )


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.record = path / "run.json"
        self.history = path / "history.csv"
        self.metrics = path / "metrics.json"
        self.checkpoints = path / "checkpoints"
        self.best = self.checkpoints / "best.ckpt"
        self.last = self.checkpoints / "last.ckpt"
        self.files = (self.record, self.config, self.history, self.metrics, self.best, self.last)

    def check_free(self, may_be_begun: bool = False) -> None:
        """With `may_be_begun`, a run that was killed before its first last.ckpt does not count."""
        for file in (self.metrics, self.last) if may_be_begun else (*self.files, self.checkpoints):
            if not file.exists():
                continue
            advice = "Choose another folder with hydra.run.dir=FOLDER"
            if self.last.exists():
                advice += ", or continue that run by adding ckpt_path=last"
            elif not self.metrics.exists():
                advice += ". That run saved nothing to resume from: if it has ended, ckpt_path=last starts it afresh"
            raise ValueError(f"{self.path} already holds {file.name}, and no run overwrites another. {advice}.")

    def claim(self, may_be_begun: bool) -> None:
        self.check_free(may_be_begun)
        # Of two runs that start at once, only one can make this.
        self.checkpoints.mkdir(exist_ok=may_be_begun)
        for file in self.files:
            file.unlink(missing_ok=True)

    def release(self) -> None:
        """Undo `claim` and `begin` if the run has saved nothing, so that a corrected command can use the folder."""
        if not any(self.checkpoints.iterdir()):
            for file in self.files:
                file.unlink(missing_ok=True)
            self.checkpoints.rmdir()

    def begin(self, config: Mapping[str, Any], **facts: Any) -> None:
        # A run that continues here has outgrown its earlier result.
        self.metrics.unlink(missing_ok=True)
        write_text(self.config, yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True))
        record = {"format": FORMAT, "seed": config["seed"], **environment(), "gather": gather_form(), **facts}
        write_json(self.record, record)

    def add_to_record(self, **facts: Any) -> None:
        write_json(self.record, self.read_record() | facts)

    def write_history(self, epochs: Sequence[Mapping[str, float]]) -> None:
        text = io.StringIO()
        names = list(dict.fromkeys(name for epoch in epochs for name in epoch))
        writer = csv.DictWriter(text, names, lineterminator="\n")
        writer.writeheader()
        writer.writerows(epochs)
        write_text(self.history, text.getvalue())

    def read_record(self) -> dict[str, Any]:
        record = self._read(self.record, json.loads)
        check_format(record, self.record)
        return record

    def read_config(self) -> dict[str, Any]:
        return self._read(self.config, yaml.safe_load)

    def read_metrics(self) -> dict[str, float]:
        return self._read(self.metrics, json.loads)

    def _read(self, file: Path, parse: Any) -> dict[str, Any]:
        if not file.is_file():
            raise ValueError(f"{self.path} has no {file.name}. Give a folder that batchloom-train wrote.")
        try:
            value = parse(file.read_text(encoding="utf-8"))
        except (ValueError, yaml.YAMLError) as error:
            raise ValueError(f"{file} is damaged: {error}") from None
        if not isinstance(value, dict):
            raise ValueError(f"{file} is damaged: it should hold names and values.")
        return value
