"""batchloom-predict."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from batchloom.cli.console import plain_output, say
from batchloom.cli.tables import choose_writer
from batchloom.cli.trained import TrainedRun, make_parser
from batchloom.sources.schema import Schema

DESCRIPTION = """\
Apply a model that batchloom-train saved to a file with the same input columns. The target may be absent.

The output has one row per input row (or group), in input order: its row number (or group_by values), the
prediction, and for classification its probability.

examples:
  batchloom-predict runs/NAME new.csv
  batchloom-predict runs/NAME/checkpoints/last.ckpt new.csv --output answers.parquet
"""


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser("batchloom-predict", DESCRIPTION, "the rows to predict (default: the run's whole data file)")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("predictions.csv"),
        metavar="FILE",
        help="a .csv or .parquet file (default: predictions.csv)",
    )
    options = parser.parse_intermixed_args(arguments)
    with plain_output():
        write = choose_writer(options.output)
        run = TrainedRun(options)
        run.check_output(options.output)
        source = run.source.for_file(options.file, "predict")
        datamodule = run.datamodule(source)
        predictions = datamodule.in_order(run.trainer().predict(run.model, datamodule=datamodule))
        answers = _answers(predictions, source.schema())
        rows = len(answers["prediction"])
        names: dict[str, Any] = source.row_names() or {"row": list(range(1, rows + 1))}
        names = {f"input_{name}" if name in answers else name: values for name, values in names.items()}
        write(options.output, names | answers)
        say(f"Wrote {rows:,} predictions to {options.output}")


def _answers(predictions: Any, schema: Schema) -> dict[str, list[Any]]:
    if schema.task == "tagging":
        return {"prediction": [[schema.labels[tag] for tag in tags] for tags in predictions]}
    answers = {name: values.tolist() for name, values in predictions.items()}
    if schema.task == "classification":
        answers["prediction"] = [schema.labels[label] for label in answers["prediction"]]
    return answers
