"""The table of metrics that ends a multirun."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

# Runs that differ only in these measure the same thing again.
_REPEATS = ("seed", "data.seed", "data.source.fold", "data.source.split_seed")


class Job(NamedTuple):
    number: int
    overrides: Sequence[str]
    metrics: Mapping[str, float]


def summarise(jobs: Sequence[Job]) -> str:
    """Give each job a line with the settings that vary, and each set of repeats their mean and standard deviation.

    >>> print(summarise([Job(0, ["seed=0", "a=1"], {"loss": 1.0}), Job(1, ["seed=1", "a=1"], {"loss": 2.0})]))
    job   seed  loss
    0     0     1.0000
    1     1     2.0000
    mean        1.5000 +- 0.7071
    """
    settings = [{word.partition("=")[0]: word.partition("=")[2] for word in job.overrides} for job in jobs]
    keys = [
        key
        for key in dict.fromkeys(key for own in settings for key in own)
        if len({own.get(key) for own in settings}) > 1
    ]
    names = list(dict.fromkeys(name for job in jobs for name in job.metrics))
    rows, repeats = [["job", *keys, *names]], defaultdict(list)
    for job, own in zip(jobs, settings, strict=True):
        rows.append([str(job.number), *(own.get(key, "") for key in keys), *(_figure([job], name) for name in names)])
        repeats[tuple("" if key.lstrip("+") in _REPEATS else own.get(key, "") for key in keys)].append(job)
    for shared, alike in repeats.items():
        if len(alike) > 1:
            rows.append(["mean", *shared, *(_figure(alike, name) for name in names)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _figure(jobs: Sequence[Job], name: str) -> str:
    if any(name not in job.metrics for job in jobs):
        return "-"
    values = np.array([job.metrics[name] for job in jobs])
    return f"{values.mean():.4f} +- {values.std(ddof=1):.4f}" if len(values) > 1 else f"{values[0]:.4f}"
