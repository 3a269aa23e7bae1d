"""batchloom-train."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from lightning import LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.utilities.model_helpers import is_overridden
from omegaconf import DictConfig

from batchloom import SeedEachStep, SyntheticGraphs, TableSource
from batchloom._checks import integer
from batchloom._files import write_metrics
from batchloom._urls import without_secrets
from batchloom.cli import restart
from batchloom.cli.build import (
    REFERENCE,
    build_datamodule,
    build_model,
    build_source,
    build_trainer,
    find_model,
    is_path,
    takes_schema,
    with_absolute_paths,
    without_reference_settings,
)
from batchloom.cli.console import is_first_rank, plain_output, say, say_metrics, shown
from batchloom.cli.overrides import Config, overridden, resolved, run_with_overrides, sweeps
from batchloom.cli.recorder import Recorder, saying_how_to_resume
from batchloom.cli.reference_checks import check_collate, in_evaluation
from batchloom.cli.run_folder import CheckpointFiles, RunFolder, hash_training_rows, read_checkpoint
from batchloom.cli.stored import SHARDS
from batchloom.cli.summary import Job, summarise
from batchloom.columns.rows import count_rows
from batchloom.loaders.base import Streamed
from batchloom.sources.base import Source
from batchloom.sources.schema import Schema

_KEYS = {"data", "model", "trainer", "seed", "checkpoint_every", "monitor", "monitor_mode", "ckpt_path", "repeat"}
_STEPS = {"val": "validation_step", "test": "test_step"}


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    swept: list[Job] = []
    with plain_output():
        run_with_overrides(partial(_job, swept), restart.choose_config(arguments), arguments)
        if swept:
            say(f"\n{summarise(swept)}")


def _job(swept: list[Job], config: DictConfig, path: Path) -> None:
    try:
        metrics = _train(resolved(config, _KEYS), RunFolder(path))
        if sweeps():
            running = HydraConfig.get()
            swept.append(Job(running.job.num, list(map(shown, running.overrides.task)), metrics))
    finally:
        # Hydra makes the folder first, and each typo would leave an empty one behind.
        if not overridden("hydra.run.dir") and not any(path.iterdir()):
            path.rmdir()


def _train(config: Config, folder: RunFolder) -> dict[str, float]:
    seed_everything(integer("seed", config["seed"], minimum=0), verbose=False)
    start_or_resume = config["ckpt_path"] == "last"
    resume = restart.last_checkpoint(config) if start_or_resume else _path(config["ckpt_path"])
    repeat = _path(config["repeat"])
    continues = resume is not None and resume.resolve() == folder.last.resolve()
    if not continues:
        folder.check_free(may_be_begun=start_or_resume)

    factory = find_model(config["model"]["_target_"])
    config["model"] = without_reference_settings(config["model"], factory)
    source, facts = _source(config, resume, continues)
    if isinstance(source, TableSource) and source.roles.get("rest"):
        if repeat:
            source.fixed_rest = restart.earlier_rest(RunFolder(repeat), config)
        facts["rest"] = source.settled()["rest"]
    schema = source.schema() if takes_schema(factory) else None
    if schema and config["model"]["_target_"] == REFERENCE:
        check_collate(config["data"], schema)
        check_collate(in_evaluation(config["data"]), schema)
    datamodule = build_datamodule(config["data"], source)
    model = build_model(config["model"], factory, source)
    trainer = _trainer(config, folder, source, facts)
    if repeat:
        restart.say_what_changed(RunFolder(repeat), facts["data_hash"])
    _introduce(source, schema)

    if is_first_rank() and not continues:
        folder.claim(may_be_begun=start_or_resume)
    say(f"Resuming from {resume}, and recording in {folder.path}" if resume else f"Recording in {folder.path}")
    with saying_how_to_resume(folder, restart.to_resume(config, folder)):
        try:
            trainer.fit(model, datamodule=datamodule, ckpt_path=resume, weights_only=True)
        finally:
            if is_first_rank():
                folder.release()
        metrics = _evaluate(trainer, model, datamodule, source)
    if is_first_rank():
        write_metrics(folder.metrics, metrics)
    say_metrics(metrics)
    if repeat and repeat.resolve() != folder.path.resolve():
        restart.say_if_identical(RunFolder(repeat), metrics)
    say(f"The run is in {folder.path}")
    return metrics


def _path(value: Any) -> Path | None:
    return None if value is None else Path(str(value)).expanduser().absolute()


def _source(config: Config, resume: Path | None, continues: bool) -> tuple[Source, dict[str, Any]]:
    """Return the source, as the checkpoint fitted it if there is one, and the facts to record of it and the resume."""
    data = config["data"]
    data["source"] = with_absolute_paths(data.get("source") or {})
    whole, data["source"] = data["source"], _to_record(data["source"])
    source = build_source({"source": whole})
    if resume is None:
        return source, {"data_hash": source.data_hash()}
    checkpoint = read_checkpoint(resume)
    restart.keep_model_as_trained(checkpoint, config)
    restart.check_resumable(checkpoint, config, resume)
    changes = restart.check_batching(checkpoint, config, continues)
    source.load_state_dict(checkpoint["batchloom"]["source"])
    data_hash = source.data_hash()
    restart.check_same_data(checkpoint, data_hash, resume)
    return source, {"data_hash": data_hash} | ({"resumed_with": changes} if changes else {})


def _to_record(settings: Config) -> Config:
    """Return a source's settings without their secrets."""
    if settings.get("_target_") != SHARDS:
        return settings
    kept = {name: without_secrets(value) if is_path(name) else value for name, value in settings.items()}
    kept |= {"storage_options": None} if settings.get("storage_options") else {}
    if hidden := [f"data.source.{name}" for name in settings if kept[name] != settings[name]]:
        if sweeps():  # Hydra has written the command line there
            Path(HydraConfig.get().sweep.dir, "multirun.yaml").unlink(missing_ok=True)
        say(
            "A run records no storage_options, and no login or query of a URL. To resume or repeat this one, give "
            f"{' and '.join(hidden)} again."
        )
    return kept


def _trainer(config: Config, folder: RunFolder, source: Source, facts: dict[str, Any]) -> Trainer:
    if "train" not in source.splits():
        raise ValueError(f'{type(source).__name__} has no split called "train". It has {list(source.splits())}.')
    record = {"config": config, "source": source.state_dict(), "training_rows": hash_training_rows(source), **facts}
    return build_trainer(
        config["trainer"],
        default_root_dir=folder.path,
        callbacks=[SeedEachStep(), Recorder(folder, config, facts)],
        plugins=[CheckpointFiles(record)],
    )


def _introduce(source: Source, schema: Schema | None) -> None:
    rows = ", ".join(
        f"{len(columns) if isinstance(columns, Streamed) else count_rows(columns):,} {name}"
        for name, columns in source.splits().items()
        if name != "predict"
    )
    task = schema.task.capitalize() if schema else "Training"
    classes = f" with {len(schema.labels)} labels" if schema and schema.labels else ""
    synthetic = " of synthetic data" if isinstance(source, SyntheticGraphs) else ""
    say(f"{task}{synthetic}{classes}. Rows: {rows}.")
    if schema is None and isinstance(columns := source.splits()["train"], Mapping):
        say(f"The batches are made from a dict of the columns {list(columns)}.")


def _evaluate(
    trainer: Trainer, model: LightningModule, datamodule: LightningDataModule, source: Source
) -> dict[str, float]:
    """Return what the model logs for the val and test splits or, failing that, what it last logged in training."""
    in_training = {name: float(value) for name, value in trainer.callback_metrics.items()}
    logged: dict[str, dict[str, float]] = {"val": {}, "test": {}}
    for split, evaluate in (("val", trainer.validate), ("test", trainer.test)):
        if split not in source.splits():
            continue
        if not is_overridden(_STEPS[split], model):
            say(f"The model has no {_STEPS[split]}, so the {split} split is not measured.")
            continue
        for scores in evaluate(model, datamodule=datamodule, verbose=False):
            logged[split] |= scores
    shared = logged["val"].keys() & logged["test"].keys()
    metrics = {
        f"{split}/{name}" if name in shared else name: value
        for split, scores in logged.items()
        for name, value in scores.items()
    }
    return metrics or in_training
