"""Data larger than memory, and how planning grows. These have no peer."""

import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from race import Settings, lengths, megabytes, peak_megabytes, require, seconds

import batchloom as bl


def _private_peak(work: Callable[[], None]) -> float:
    """Return the most private memory that the process held. The kernel keeps no such peak, so it is sampled."""
    samples, finished = [megabytes("RssAnon")], threading.Event()

    def watch() -> None:
        while not finished.wait(0.005):
            samples.append(megabytes("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    work()
    finished.set()
    return max(samples)


def store(settings: Settings) -> None:
    sizes, pieces = lengths(settings.rows(200_000), 3.7), 50
    offsets, rows = np.append(0, sizes.cumsum()), pieces * len(sizes)
    tokens = bl.Ragged(np.ones(offsets[-1], dtype=np.int64), offsets)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / "columns"
        bl.save_columns(
            folder, ((tokens, np.arange(first, first + len(sizes))) for first in range(0, rows, len(sizes)))
        )
        del tokens

        def epoch() -> None:
            seen, total = np.zeros(rows, dtype=bool), 0
            for values, labels in bl.TensorLoader(bl.load_columns(folder), bl.LengthBuckets(64), shuffle=True):
                seen[labels.numpy()] = True
                total += values.numpy().sum()
            require(seen.all() and total == pieces * offsets[-1], "rows are missing or repeated")

        before, start = megabytes("RssAnon"), time.perf_counter()
        peak, stored = _private_peak(epoch), sum(file.stat().st_size for file in folder.iterdir()) / 1e6
    print(f"\nstore: an epoch over {stored:,.0f} MB in {rows:,} rows took {time.perf_counter() - start:.1f} s")
    print(f"  private memory of the process: {before:,.0f} MB before, and at most {peak:,.0f} MB ({peak / stored:.0%})")


def _planning(strategy: bl.Strategy, keys: np.ndarray, **options: Any) -> Callable[[], list[object]]:
    """Return the work up to a rank's first batch: a new sampler, the plan for all ranks, and that rank's share."""
    return lambda: [next(iter(bl.PlanSampler(strategy, keys, shuffle=True, **options)))]


def _table(title: str, rows: int, works: dict[str, Callable[[], list[object]]], settings: Settings, most: int) -> None:
    """Print each work's time, also as a multiple of the first one's, and its memory."""
    print(f"\n{f'{title}: {rows:,} int32 lengths':<48}{'ms':>10}{'x first':>9}{'peak bytes a row':>18}")
    first = 0.0
    for name, work in works.items():
        peak, times = 0.0, list[float]()
        for _ in range(min(settings.rounds, most)):
            peak = max(peak, peak_megabytes(lambda: times.append(seconds(work, settings.device))))  # noqa: B023
        taken = statistics.median(times)
        first = first or taken
        print(f"  {name:<46}{taken * 1e3:>10,.0f}{taken / first:>9.2f}{peak * 1e6 / rows:>18.1f}", flush=True)


def growth(settings: Settings) -> None:
    sizes = lengths(settings.rows(10_000_000), 3.7).astype(np.int32)
    weights, ranks = np.random.default_rng(1).random(len(sizes)), min(1024, len(sizes) // 100)
    standard, buckets, packing = bl.StandardBatches(64), bl.LengthBuckets(64), bl.Packing(2048, batch_size=4)
    works = {
        "StandardBatches(64), a plain shuffle": _planning(standard, sizes),
        "LengthBuckets(64)": _planning(buckets, sizes),
        "TokenBudget(4096), 8 ranks": _planning(bl.TokenBudget(4096), sizes, world_size=8),
        "GlobalBatches(512, accumulate=2), 8 ranks": _planning(
            bl.GlobalBatches(512, accumulate=2), sizes, world_size=8
        ),
        "StandardBatches(64), weighted": _planning(standard, sizes, weights=weights),
        "LengthBuckets(64), weighted": _planning(buckets, sizes, weights=weights),
        "The same, without replacement": _planning(buckets, sizes, weights=weights, replacement=False),
    }
    _table("growth", len(sizes), works, settings, most=3)
    works = {f"Packing(2048, batch_size=4), {n:,} rank(s)": _planning(packing, sizes, world_size=n) for n in (1, ranks)}
    _table("growth", len(sizes), works, settings, most=5)


def huge(settings: Settings) -> None:
    """This needs 3 GB of memory."""
    sizes = lengths(settings.rows(100_000_000), 3.7).astype(np.int32)
    strategies = {
        "StandardBatches(64)": bl.StandardBatches(64),
        "LengthBuckets(64)": bl.LengthBuckets(64),
        "TokenBudget(4096)": bl.TokenBudget(4096),
        "Packing(2048, batch_size=4)": bl.Packing(2048, batch_size=4),
        "GlobalBatches(512, accumulate=2)": bl.GlobalBatches(512, accumulate=2),
    }
    works = {f"{name}, 8 ranks": _planning(strategy, sizes, world_size=8) for name, strategy in strategies.items()}
    _table("huge", len(sizes), works, settings, most=1)
