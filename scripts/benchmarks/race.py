"""How contenders are checked, timed and weighed."""

import ctypes
import gc
import re
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

# A contender that has used this many seconds stops after three rounds.
PATIENCE = 4.0


@dataclass(frozen=True)
class Settings:
    device: torch.device
    rounds: int
    scale: float

    def rows(self, count: int) -> int:
        return max(300, int(count * self.scale))


@dataclass
class Race:
    """Each contender returns one epoch. `check` fails unless an epoch did the whole work; a `limit` does less."""

    peer: str
    contenders: dict[str, Callable[[], Iterable[Any]]]
    check: Callable[[Iterable[Any]], str | None]
    limit: Callable[[], Iterable[Any]] | None = None
    most_rounds: int = sys.maxsize  # for a peer that takes long


def lengths(count: int, mean: float) -> np.ndarray:
    return np.random.default_rng(0).lognormal(mean, 0.7, count).astype(np.int64).clip(1, 1024)


def require(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def each_once(rows: Iterable[Any], count: int) -> None:
    require(np.array_equal(np.sort(np.concatenate(list(rows))), np.arange(count)), "rows are missing or repeated")


def moved(epoch: Callable[[], Iterable[Any]], device: torch.device) -> Callable[[], Iterable[Any]]:
    """Let an epoch of tuples on the host end on the device."""
    if device.type == "cpu":
        return epoch
    return lambda: ([part.to(device, non_blocking=True) for part in batch] for batch in epoch())


def seconds(epoch: Callable[[], Iterable[Any]], device: torch.device) -> float:
    start = time.perf_counter()
    deque(epoch(), maxlen=0)
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def peak_megabytes(work: Callable[[], Any]) -> float:
    """Return how far the process's resident memory rises during the work. Only Linux can reset the peak."""
    if sys.platform != "linux":
        return float("nan")
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    work()
    return megabytes("VmHWM") - before


def run(name: str, race: Race, settings: Settings) -> dict[str, float]:
    """Print a table, and return each contender's speed as a ratio to the peer's."""
    notes = {}
    for who, epoch in race.contenders.items():
        try:
            notes[who] = race.check(epoch()) or ""
        except AssertionError as error:
            raise SystemExit(f"{name}: {who} does not give equivalent batches: {error}") from error
    everyone = race.contenders | ({"bare gather": race.limit} if race.limit else {})
    times: dict[str, list[float]] = {who: [] for who in everyone}
    gc.collect()
    gc.freeze()  # or a contender that makes many objects pays for walking all the others' data
    for number in range(min(settings.rounds, race.most_rounds)):
        for who in list(everyone)[:: -1 if number % 2 else 1]:
            if number < 3 or who == race.peer or sum(times[who]) < PATIENCE or len(everyone) == 2:
                times[who].append(seconds(everyone[who], settings.device))
    print(f"\n{name:<40}{'ms':>10}{'x peer':>9}{'quartiles':>20}{'peak MB':>9}")
    speeds = {}
    for who, epoch in everyone.items():
        ratios = [peer / own for peer, own in zip(times[race.peer], times[who], strict=False)]
        low, speeds[who], high = np.percentile(ratios, [25, 50, 75]).tolist()
        peak = peak_megabytes(lambda epoch=epoch: seconds(epoch, settings.device))
        spread = "peer" if who == race.peer else f"{low:.3g} to {high:.3g}"
        figures = f"{statistics.median(times[who]) * 1000:>10.1f}{speeds[who]:>9.3g}{spread:>20}{peak:>9.1f}"
        print(f"  {who:<38}{figures}  {notes.get(who, '')}".rstrip(), flush=True)
    gc.unfreeze()
    return speeds
