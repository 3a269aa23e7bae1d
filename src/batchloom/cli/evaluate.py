"""batchloom-eval."""

from collections.abc import Sequence
from pathlib import Path

from batchloom._files import write_json
from batchloom.cli.console import plain_output, say_metrics
from batchloom.cli.trained import TrainedRun, make_parser

DESCRIPTION = """\
Measure a model that batchloom-train saved, on the run's test split or on a new file with the same columns.

examples:
  batchloom-eval runs/NAME
  batchloom-eval runs/NAME/checkpoints/last.ckpt new.csv --output scores.json
"""


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser("batchloom-eval", DESCRIPTION, "rows with their target (default: the run's test split)")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="also write the metrics here, as JSON")
    options = parser.parse_intermixed_args(arguments)
    with plain_output():
        run = TrainedRun(options)
        if options.output:
            run.check_output(options.output)
        if options.file:
            source = run.source.for_file(options.file, "test")
        else:
            source = run.source
            if "test" not in source.splits():
                raise ValueError("This run has no test split. Give a file to evaluate on.")
            run.say_if_data_changed()
        (metrics,) = run.trainer().test(run.model, datamodule=run.datamodule(source), verbose=False)
        say_metrics(metrics)
        if options.output:
            write_json(options.output, metrics)
