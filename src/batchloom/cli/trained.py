"""What batchloom-eval and batchloom-predict share: their arguments, and a run rebuilt from its checkpoint alone."""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import TQDMProgressBar

from batchloom import Group, LengthBuckets, Pad, ReferenceTask, SourceDataModule, StandardBatches
from batchloom._checks import integer
from batchloom.cli.build import build_source, check_stored, is_path
from batchloom.cli.checkpoints import find_checkpoint, read_checkpoint
from batchloom.cli.console import say
from batchloom.cli.reference_checks import collate_of
from batchloom.cli.run_folder import RunFolder
from batchloom.sources.base import Source


def make_parser(name: str, description: str, file_help: str) -> ArgumentParser:
    parser = ArgumentParser(name, description=description, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="a run folder (its best checkpoint is used) or a checkpoint file")
    parser.add_argument("file", type=Path, nargs="?", help=file_help)
    parser.add_argument("--batch-size", type=int, metavar="ROWS", help="lower it if memory runs out")
    parser.add_argument("--accelerator", choices=("cpu", "gpu"), default="cpu", help="where to compute (default: cpu)")
    spelling = parser.add_argument_group("how a new table is written, where that differs from the training file")
    spelling.add_argument("--encoding", metavar="NAME", help="such as utf-8 or cp1252")
    spelling.add_argument("--decimal-comma", choices=("true", "false"), help="true for 1.234,5 and false for 1,234.5")
    spelling.add_argument("--quoted", choices=("true", "false"), help="false where quotes are ordinary text")
    return parser


def _as_written(source: dict[str, Any], options: Namespace) -> dict[str, Any]:
    """Return the run's source settings, with the options that say how the new file is written."""
    flags = {name: getattr(options, name) == "true" for name in ("decimal_comma", "quoted") if getattr(options, name)}
    given = flags | ({"encoding": options.encoding} if options.encoding else {})
    if given and (options.file is None or source["_target_"] != "batchloom.TableSource"):
        raise ValueError(f"--{min(given).replace('_', '-')} is for a new table file. Give one, or leave it out.")
    if options.file and not options.encoding and source.get("encoding", "utf-8") != "utf-8":
        say(f"Reading {options.file} as {source['encoding']}, as in training. If it is not, add --encoding NAME.")
    return source | given


class TrainedRun:
    def __init__(self, options: Namespace) -> None:
        self.options = options
        self.path = find_checkpoint(options.run)
        checkpoint = read_checkpoint(self.path)
        self.record = checkpoint["batchloom"]
        config = self.record["config"]
        if (model := config["model"]["_target_"]) != "batchloom.ReferenceTask":
            raise ValueError(f"{self.path} holds a {model!r}. This command runs the reference model only.")
        self.data = config["data"]
        check_stored(self.data["source"], self.path)
        self.source = build_source({"source": _as_written(self.data["source"], options)})
        self.source.load_state_dict(self.record["source"])
        self.model = ReferenceTask(**checkpoint["hyper_parameters"])
        self.model.load_state_dict(checkpoint["state_dict"])
        self.precision = config["trainer"].get("precision")

    def check_output(self, output: Path) -> None:
        data_files = [value for name, value in self.data["source"].items() if is_path(name)]
        for kept in (self.options.file, self.path, *data_files, *RunFolder(self.path.absolute().parent.parent).files):
            if kept is not None and output.exists() and Path(kept).exists() and output.samefile(kept):
                raise ValueError(
                    f"Writing to {output} would replace a file of the run or its data. Choose another file."
                )

    def say_if_data_changed(self) -> None:
        if self.source.data_hash() != self.record["data_hash"]:
            say("The data has changed since this model was trained, so its test rows may have been training rows.")

    def datamodule(self, source: Source) -> Any:
        """Batch `source` in a way that takes any rows, which the run's token budget or packs might not."""
        rows = integer("--batch-size", 256 if self.options.batch_size is None else self.options.batch_size)
        schema = source.schema()
        ragged = [column.name for column in schema.inputs if column.ragged]
        if not ragged:
            return SourceDataModule(source, sampler=StandardBatches(rows))
        # Of all that a collate does, only truncation changes the model's answer. Predicted tags cover every token.
        if schema.task == "tagging":
            ragged = [] if "predict" in source.splits() else [*ragged, "target"]
        cuts = {name: Pad(max_length=collate_of(self.data.get("collate"), name).get("max_length")) for name in ragged}
        return SourceDataModule(source, sampler=LengthBuckets(rows), collate=Group(cuts) if cuts else None)

    def trainer(self) -> Trainer:
        return Trainer(
            accelerator=self.options.accelerator,
            devices=1,
            precision=self.precision,
            logger=False,
            enable_checkpointing=False,
            callbacks=[TQDMProgressBar(refresh_rate=20)],
        )
