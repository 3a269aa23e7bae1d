"""Data larger than memory, and how planning grows. These have no peer."""

import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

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


def growth(settings: Settings) -> None:
    print(f"\n{'growth: LengthBuckets(64), built anew':<40}{'ms':>10}{'ns a row':>10}{'peak bytes a row':>18}")
    for count in (1_000_000, 3_000_000, 10_000_000):
        sizes = lengths(settings.rows(count), 3.7)

        def plan(sizes: np.ndarray = sizes) -> list[object]:
            return [bl.PlanSampler(bl.LengthBuckets(64), sizes, shuffle=True).plan(0)]

        taken, rows = statistics.median(seconds(plan, settings.device) for _ in range(5)), len(sizes)
        print(f"  {rows:<38,}{taken * 1e3:>10.1f}{taken * 1e9 / rows:>10.1f}{peak_megabytes(plan) * 1e6 / rows:>18.1f}")
