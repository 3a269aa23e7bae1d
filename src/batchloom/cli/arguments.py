"""The arguments that batchloom-eval and batchloom-predict share."""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from pathlib import Path
from typing import Any

from batchloom.cli.console import say
from batchloom.cli.trained import TrainedRun
from batchloom.sources.table.written import FORMATS

_TRUTHS = {"true": True, "false": False}
# How a table is written, with the defaults that need no mention.
_WRITTEN = {"encoding": "utf-8", "header": True, "format": None}


def make_parser(name: str, description: str, file_help: str) -> ArgumentParser:
    parser = ArgumentParser(name, description=description, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="a run folder (its best checkpoint is used) or a checkpoint file")
    parser.add_argument("file", type=Path, nargs="?", help=file_help)
    parser.add_argument("--model", metavar="NAME", help="the class of your own model, such as mine.Net")
    parser.add_argument(
        "--allow",
        metavar="NAME",
        action="append",
        default=[],
        help="other code of yours that the run's settings name, such as a source or a transform; once for each",
    )
    parser.add_argument("--batch-size", type=int, metavar="ROWS", help="lower it if memory runs out")
    parser.add_argument("--accelerator", choices=("cpu", "gpu"), default="cpu", help="where to compute (default: cpu)")
    written = parser.add_argument_group("how a new table is written, where that differs from the training file")
    written.add_argument("--encoding", metavar="NAME", help="such as utf-8 or cp1252")
    written.add_argument("--decimal-comma", choices=_TRUTHS, help="true for 1.234,5 and false for 1,234.5")
    written.add_argument("--quoted", choices=_TRUTHS, help="false where quotes are ordinary text")
    written.add_argument("--header", metavar="true|false|NAME,NAME", help="whether it has one, or its columns' names")
    written.add_argument("--format", choices=FORMATS, help="whatever its ending")
    return parser


def open_run(options: Namespace) -> TrainedRun:
    written: dict[str, Any] = {}
    for name in ("encoding", "decimal_comma", "quoted", "header", "format"):
        if (value := getattr(options, name)) is not None:
            written[name] = _TRUTHS.get(value, value.split(",") if name == "header" else value)
    run = TrainedRun(options.run, options.model, options.allow, written if options.file else {})
    source = run.data["source"]
    if written and (options.file is None or source["_target_"] != "batchloom.TableSource"):
        raise ValueError(f"--{min(written).replace('_', '-')} is for a new table file. Give one, or leave it out.")
    for name, usual in _WRITTEN.items():
        if options.file and name not in written and source.get(name, usual) != usual:
            how = f"with header={source[name]}" if name == "header" else f"as {source[name]}"
            say(f"Reading {options.file} {how}, as in training. If that is wrong, add --{name}.")
    return run
