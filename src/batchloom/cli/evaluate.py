"""batchloom-eval."""

from collections.abc import Sequence
from pathlib import Path

from lightning.pytorch.utilities.model_helpers import is_overridden

from batchloom._files import write_metrics
from batchloom.cli.console import plain_output, say, say_metrics
from batchloom.cli.trained import make_parser, open_run

DESCRIPTION = """\
Measure a model that batchloom-train saved, on the run's test split or on a new file with the same columns.

examples:
  batchloom-eval runs/NAME
  batchloom-eval runs/NAME --model mine.Net
  batchloom-eval runs/NAME/checkpoints/last.ckpt new.csv --output scores.json
"""


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser("batchloom-eval", DESCRIPTION, "rows with their target (default: the run's test split)")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="also write the metrics here, as JSON")
    options = parser.parse_intermixed_args(arguments)
    with plain_output():
        run = open_run(options)
        if options.output:
            run.check_output(options.output, options.file)
        if options.file:
            source = run.source.for_file(options.file, "test")
        else:
            source = run.source
            if "test" not in source.splits():
                raise ValueError("This run has no test split. Give a file to evaluate on.")
            run.warn_if_rows_changed()
        datamodule, trainer = run.datamodule(source, "test", options.batch_size), run.trainer(options.accelerator)
        if is_overridden("test_step", run.model):
            measure = trainer.test
        elif is_overridden("validation_step", run.model):
            say("The model has no test_step, so its validation_step measures the test rows.")
            measure, datamodule.val = trainer.validate, datamodule.test
        else:
            raise ValueError(f"{type(run.model).__name__} has no test_step or validation_step. Add one that logs.")
        results = measure(run.model, datamodule=datamodule, verbose=False)
        metrics = {name: value for scores in results for name, value in scores.items()}
        say_metrics(metrics)
        if options.output:
            write_metrics(options.output, metrics)
