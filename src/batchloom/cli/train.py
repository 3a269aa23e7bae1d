"""batchloom-train."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning import Trainer, seed_everything
from lightning.pytorch.callbacks import TQDMProgressBar
from omegaconf import DictConfig

from batchloom import SeedEachStep, SyntheticGraphs
from batchloom._checks import integer
from batchloom._files import write_json
from batchloom.cli import restart
from batchloom.cli.build import build, build_datamodule, build_source, build_trainer, with_absolute_paths
from batchloom.cli.checkpoints import CheckpointFiles, read_checkpoint
from batchloom.cli.console import is_first_rank, plain_output, say, say_metrics
from batchloom.cli.overrides import Config, overridden, resolved, run_with_overrides
from batchloom.cli.recorder import Recorder
from batchloom.cli.reference_checks import check_collate
from batchloom.cli.run_folder import RunFolder
from batchloom.sources.base import Source

_KEYS = {"data", "model", "trainer", "seed", "checkpoint_every", "ckpt_path", "repeat"}


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    with plain_output():
        run_with_overrides(_job, restart.choose_config(arguments), arguments)


def _job(config: DictConfig, path: Path) -> None:
    try:
        _train(resolved(config, _KEYS), RunFolder(path))
    finally:
        # Hydra makes the folder first, and each typo would leave an empty one behind.
        if not overridden("hydra.run.dir") and not any(path.iterdir()):
            path.rmdir()


def _train(config: Config, folder: RunFolder) -> None:
    seed_everything(integer("seed", config["seed"], minimum=0), verbose=False)
    resume, repeat = (_path(config[name]) for name in ("ckpt_path", "repeat"))
    continues = resume is not None and resume.resolve() == folder.last.resolve()
    if not continues:
        folder.check_free()

    source = _source(config, resume, continues)
    check_collate(config, source.schema())
    datamodule = build_datamodule(config["data"], source)
    model = build(config["model"], schema=source.schema())
    record: Config = {"config": config, "data_hash": source.data_hash(), "source": source.state_dict()}
    trainer = _trainer(config, folder, record)
    if repeat:
        restart.say_what_changed(RunFolder(repeat), record["data_hash"])
    _introduce(source)

    if is_first_rank() and not continues:
        folder.claim()
    say(f"Recording in {folder.path}")
    try:
        trainer.fit(model, datamodule=datamodule, ckpt_path=resume, weights_only=True)
    finally:
        if is_first_rank():
            folder.release()

    metrics: dict[str, float] = {}
    for split, evaluate in (("val", trainer.validate), ("test", trainer.test)):
        if split in source.splits():
            for scores in evaluate(model, datamodule=datamodule, verbose=False):
                metrics |= scores
    if is_first_rank():
        write_json(folder.metrics, metrics)
    say_metrics(metrics)
    if repeat and repeat.resolve() != folder.path.resolve():
        restart.say_if_identical(RunFolder(repeat), metrics)
    say(f"The run is in {folder.path}")


def _path(value: Any) -> Path | None:
    return None if value is None else Path(str(value)).expanduser().absolute()


def _source(config: Config, resume: Path | None, continues: bool) -> Source:
    data = config["data"]
    data["source"] = with_absolute_paths(data.get("source") or {})
    source = build_source(data)
    if resume:
        checkpoint = read_checkpoint(resume)
        restart.check_resumable(checkpoint, config, resume)
        restart.check_batching(checkpoint, config, continues)
        source.load_state_dict(checkpoint["batchloom"]["source"])
        restart.check_same_data(checkpoint, source.data_hash(), resume)
    return source


def _trainer(config: Config, folder: RunFolder, record: dict[str, Any]) -> Trainer:
    callbacks = [SeedEachStep(), Recorder(folder, config, record["data_hash"])]
    if config["trainer"].get("enable_progress_bar", True):
        # Drawing the bar costs as much as a step of these small models.
        callbacks.append(TQDMProgressBar(refresh_rate=20))
    return build_trainer(
        config["trainer"], default_root_dir=folder.path, callbacks=callbacks, plugins=[CheckpointFiles(record)]
    )


def _introduce(source: Source) -> None:
    schema = source.schema()
    splits = source.splits()
    rows = ", ".join(f"{len(splits[name]['target']):,} {name}" for name in splits if name != "predict")
    classes = f" with {len(schema.labels)} labels" if schema.labels else ""
    synthetic = " of synthetic data" if isinstance(source, SyntheticGraphs) else ""
    say(f"{schema.task.capitalize()}{synthetic}{classes}. Rows: {rows}.")
