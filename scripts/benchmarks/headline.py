"""Train small transformers models from a Hugging Face dataset under a Lightning Trainer, fed in several ways.

The tasks are a causal model on EWT text and an encoder on Banking77, read from the folder BATCHLOOM_TEST_DATA names.
`--task pretrained` downloads MiniLM, and fine-tunes it on Banking77.
A run is timed from the tokenized dataset to the end of its last step, and then scored on the test split.
"""

import argparse
import json
import logging
import multiprocessing
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import datasets
import lightning
import torch
import transformers
from headline_feeds import CONTENDERS, USUAL, Given, padding_collator, trl_packing
from headline_tasks import Recipe, Training, new_network, save_tokenized, score
from real import MissingDataError

from batchloom import fold_padding
from batchloom.columns.compiled import gather_form

# A GPU needs a larger model and batch than a core does, or all its time goes to starting kernels.
RECIPES = {
    "cpu": [Recipe("causal", 96, 2, 64, 1, 6e-3), Recipe("encoder", 96, 2, 64, 2, 2e-3)],
    "cuda": [Recipe("causal", 768, 4, 256, 2, 1e-3), Recipe("encoder", 768, 4, 256, 4, 4e-4)],
}
PRETRAINED = Recipe("pretrained", 384, 6, 64, 1, 3e-4)  # the model brings its own width and layers
QUALITY = {"causal": "Test perplexity", "encoder": "Test accuracy", "pretrained": "Test accuracy"}
_WARM_UP_STEPS = 3


class Run(NamedTuple):
    recipe: Recipe
    contender: str
    seed: int
    folder: Path
    device: torch.device
    workers: int


class Result(NamedTuple):
    seconds: float
    quality: float
    steps: int
    real: float  # the share of the positions computed by the model's layers that were tokens


def _be_quiet() -> None:
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in ("lightning.pytorch", "lightning.pytorch.utilities.rank_zero", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")


def _train(run: Run, max_steps: int = -1) -> tuple[float, Training, Given, int]:
    recipe, on_gpu = run.recipe, run.device.type == "cuda"
    lightning.seed_everything(run.seed, verbose=False)
    collator = padding_collator(recipe.task, transformers.PreTrainedTokenizerFast.from_pretrained(run.folder))
    given = Given(datasets.load_from_disk(run.folder / "train"), recipe, collator, on_gpu, run.workers, run.seed)
    with run.device:
        network = new_network(recipe)
    ended = []

    def stop_the_clock(*_: object) -> None:
        if on_gpu:
            torch.cuda.synchronize(run.device)
        ended.append(time.perf_counter())

    started = time.perf_counter()
    feed = CONTENDERS[recipe.task][run.contender](given)
    if feed.folds_model:
        fold_padding(network)
    trainer = lightning.Trainer(
        accelerator=run.device.type,
        devices=[run.device.index or 0] if on_gpu else 1,
        precision="bf16-mixed" if on_gpu else "32-true",
        max_epochs=recipe.epochs,
        max_steps=max_steps,
        accumulate_grad_batches=feed.accumulate,
        callbacks=[lightning.pytorch.callbacks.LambdaCallback(on_train_end=stop_the_clock)],
        barebones=True,
    )
    training = Training(network, recipe.learning_rate, feed.weight)
    trainer.fit(training, feed.batches)
    return ended[0] - started, training, given, trainer.global_step


@cache
def _warm_up(run: Run) -> None:
    """Take a few steps unmeasured, so that no contender pays for late imports or a device's start."""
    _train(run, _WARM_UP_STEPS)


def measure(run: Run) -> Result:
    _be_quiet()
    torch.set_num_threads(1)
    # cuDNN's attention plans anew for each shape, which would count against every contender that pads.
    torch.backends.cuda.enable_cudnn_sdp(False)
    _warm_up(run._replace(seed=0))
    seconds, training, given, steps = _train(run)
    test = datasets.load_from_disk(run.folder / "test")
    quality = score(run.recipe.task, training.network.to(run.device), test, given.collator)
    tokens = run.recipe.epochs * sum(map(len, given.dataset["input_ids"][:]))
    return Result(seconds, quality, steps, tokens / training.positions)


def measure_all(runs: list[Run], jobs: int) -> Iterator[Result]:
    if jobs == 1:
        yield from map(measure, runs)
        return
    # Further runs keep every core busy to the end. Otherwise the last would have memory and caches to themselves.
    with multiprocessing.get_context("spawn").Pool(jobs) as pool:
        yield from islice(pool.imap(measure, runs * jobs), len(runs))


def _spread(values: list[float], digits: int) -> str:
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{digits}f}{deviation}"


def print_table(recipe: Recipe, results: dict[str, list[Result]]) -> None:
    print(f"\n{recipe}\n")
    print(f"| Batches from | Seconds | Speed | {QUALITY[recipe.task]} | Steps | Real positions |")
    print("|---|--:|--:|--:|--:|--:|")
    first = statistics.mean(result.seconds for result in next(iter(results.values())))
    for name, runs in results.items():
        seconds = [run.seconds for run in runs]
        quality = _spread([run.quality for run in runs], 1 if recipe.task == "causal" else 4)
        real = statistics.mean(run.real for run in runs)
        speed = first / statistics.mean(seconds)
        print(f"| {name} | {_spread(seconds, 1)} | {speed:.2f}x | {quality} | {runs[0].steps} | {real:.0%} |")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=list(CONTENDERS), help="one of the tasks (default: causal and encoder)")
    parser.add_argument("--only", nargs="+", default=[""], help="the contenders whose names hold one of these words")
    parser.add_argument("--device", type=torch.device, default="cpu", help="cpu, with one thread a run, or cuda")
    parser.add_argument("--seeds", type=int, default=3, help="runs of each contender (default: 3)")
    parser.add_argument("--jobs", type=int, default=1, help="CPU runs side by side: each needs a core to itself")
    parser.add_argument("--workers", type=int, help="of the peers' DataLoaders (default: 0 on the CPU, 4 with a GPU)")
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the rows, to try the benchmark itself")
    parser.add_argument("--out", type=Path, help="a JSON file to write every run's figures to")
    for name in Recipe._fields[1:]:
        kind = Recipe.__annotations__[name]
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help="replaces that of the recipes")
    options = parser.parse_args()
    if options.device.type not in RECIPES:
        parser.error(f"--device is {options.device}. Give cpu or cuda.")
    if options.workers is None:
        options.workers = 4 if options.device.type == "cuda" else 0
    if options.jobs > 1 and (options.workers or options.device.type != "cpu"):
        parser.error("Runs side by side would share a GPU, or their cores with workers. Leave --jobs out.")
    return options


def _plan_runs(recipes: list[Recipe], folder: Path, options: argparse.Namespace) -> list[Run]:
    has_trl = find_spec("trl") is not None
    if not has_trl:
        print("TRL's packing is left out, because trl is not installed.")
    runs = [
        Run(recipe, name, seed, folder / recipe.task, options.device, options.workers)
        for recipe in recipes
        for seed in range(1, options.seeds + 1)
        for name, contender in CONTENDERS[recipe.task].items()
        if (has_trl or contender is not trl_packing) and any(word in name for word in options.only)
    ]
    # The longest start first. The rest go seed by seed, so that a change in the machine's load meets all contenders.
    return sorted(runs, key=lambda run: run.contender != USUAL)


def _setting(options: argparse.Namespace) -> dict[str, object]:
    packages = [name for name in ("torch", "lightning", "transformers", "datasets", "trl") if find_spec(name)]
    return {
        "device": torch.cuda.get_device_name(options.device) if options.device.type == "cuda" else "cpu",
        "gather": gather_form(),
        **{name: getattr(options, name) for name in ("jobs", "workers", "scale")},
        **{name: import_module(name).__version__ for name in packages},
    }


def main() -> None:
    options = _options()
    _be_quiet()
    changes = {name: value for name in Recipe._fields[1:] if (value := getattr(options, name)) is not None}
    recipes = [PRETRAINED] if options.task == "pretrained" else RECIPES[options.device.type]
    recipes = [each._replace(**changes) for each in recipes if options.task in (None, each.task)]
    setting = _setting(options)
    print(setting)
    with tempfile.TemporaryDirectory() as folder:
        try:
            for recipe in recipes:
                save_tokenized(recipe.task, Path(folder) / recipe.task, options.scale)
        except MissingDataError as reason:
            raise SystemExit(str(reason)) from None
        runs = _plan_runs(recipes, Path(folder), options)
        results = []
        for result, run in zip(measure_all(runs, options.jobs), runs, strict=True):
            print(f"{run.recipe.task}, {run.contender}, seed {run.seed}: {result}", flush=True)
            results.append(result)
    for recipe in recipes:
        by_contender: dict[str, list[Result]] = {}
        for run, result in zip(runs, results, strict=True):
            if run.recipe == recipe:
                by_contender.setdefault(run.contender, []).append(result)
        if by_contender:
            print_table(recipe, by_contender)
    if options.out:
        records = [
            {**run.recipe._asdict(), "contender": run.contender, "seed": run.seed, **result._asdict()}
            for run, result in zip(runs, results, strict=True)
        ]
        options.out.write_text(json.dumps({**setting, "runs": records}, indent=1))


if __name__ == "__main__":
    main()
