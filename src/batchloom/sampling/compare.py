"""Compares strategies on one set of keys, without reading or training anything."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchloom.sampling.keys import as_keys, codes_of
from batchloom.sampling.layout import Buckets
from batchloom.sampling.packing import Packing
from batchloom.sampling.plan import Plan
from batchloom.sampling.plan_sampler import PlanSampler
from batchloom.sampling.report import PlanReport
from batchloom.sampling.strategies import KeyBuckets, LengthBuckets, StandardBatches, Strategy, TokenBudget

# Shares of the work, or of the batches, that are too small to act on.
_WASTE_MARGIN = 0.15
_SKEW_MARGIN = 0.15


@dataclass(frozen=True, eq=False)
class Comparison:
    """The first training epoch under each strategy. Printing it gives a table and the warnings."""

    strategies: dict[str, Strategy]
    reports: dict[str, PlanReport]
    recommended: str
    warnings: tuple[str, ...]
    lengths: np.ndarray | None  # None where the keys are not lengths
    edges: tuple[float, ...]  # the longest row of each bucket of "length_buckets"
    world_size: int

    def __str__(self) -> str:
        idle = f"idle at {self.world_size} rank{'s' * (self.world_size > 1)}"
        lines = [("sampler", "steps", "rows min/mean/max", "largest batch", "padding", idle, "dropped", "repeated")]
        for name, report in self.reports.items():
            sizes = f"{report.smallest_batch}/{report.mean_batch:.1f}/{report.largest_batch}"
            padding = "-" if report.padding is None else f"{report.padding:.1%}"
            steps, largest, dropped, repeated = (
                f"{count:,.0f}" for count in (report.steps, report.largest_cost, report.dropped, report.repeated)
            )
            lines.append((name, steps, sizes, largest, padding, f"{report.idle:.1%}", dropped, repeated))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = ["  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in lines]
        return "\n".join([*table, *(f"Warning: {warning}" for warning in self.warnings)])


def compare_strategies(
    keys: Any,
    batch_size: int = 64,
    *,
    strategies: Mapping[str, Strategy | None] | None = None,
    labels: Any = None,
    weights: Any = None,
    seed: int | None = None,
    world_size: int = 1,
) -> Comparison:
    """Plan an epoch with each strategy that suits the keys, at about `batch_size` rows a batch.

    `keys` is as for `PlanSampler`. `strategies` adds others by name, replaces those of the same name or, with None,
    leaves one out. With one of `labels` per row, it warns of strategies that keep a label out of many batches. It
    recommends the simplest strategy whose padding and idle time are near the least, among those that take at most
    twice the steps of standard batches.

    >>> comparison = compare_strategies([2, 50] * 100, batch_size=10)
    >>> comparison.recommended, round(comparison.reports["standard"].padding, 2)
    ('length_buckets', 0.48)
    """

    def sampler_of(strategy: Strategy) -> PlanSampler:
        if not isinstance(strategy, Strategy):
            raise TypeError(f"strategies holds {strategy!r:.40}. Give strategies, such as LengthBuckets(64).")
        return PlanSampler(strategy, keys, shuffle=True, seed=seed, world_size=world_size, weights=weights)

    standard = sampler_of(StandardBatches(batch_size))
    lengths = standard._lengths
    labels = None if labels is None else as_keys(labels)
    if labels is not None and len(labels) != standard._rows:
        raise ValueError(f"labels has {len(labels)} values, but there are {standard._rows} rows. Give one per row.")
    named = {**_usual(standard._keys, lengths, batch_size), **(strategies or {})}
    chosen = {name: strategy for name, strategy in named.items() if strategy is not None}
    if "standard" not in chosen:
        raise ValueError("The others are measured against standard batches, so 'standard' cannot be left out.")
    reports, warnings = {}, []
    edges: tuple[float, ...] = ()
    for name, strategy in chosen.items():
        sampler = sampler_of(strategy)
        reports[name] = sampler.report()
        if labels is not None and (skew := _label_skew(sampler.plan(), labels)):
            warnings.append(f"{name} skews the labels: {skew}.")
        layout = sampler._layout
        if name == "length_buckets" and lengths is not None and isinstance(layout, Buckets):
            edges = tuple(np.maximum.reduceat(lengths[layout._members()], layout.offsets[:-1]).tolist())
    return Comparison(chosen, reports, _recommend(reports), tuple(warnings), lengths, edges, world_size)


def _usual(keys: np.ndarray | None, lengths: np.ndarray | None, batch_size: int) -> dict[str, Strategy]:
    """Return the strategies that take these keys, the simplest first."""
    usual: dict[str, Strategy] = {"standard": StandardBatches(batch_size)}
    if lengths is None:
        return usual if keys is None else usual | {"key_buckets": KeyBuckets(batch_size)}
    usual["length_buckets"] = LengthBuckets(batch_size)
    if lengths.dtype.kind == "f":
        return usual
    longest = max(int(lengths.max()), 1)
    tokens = max(math.ceil(batch_size * lengths.mean()), longest)
    pack_length = 1 << (longest - 1).bit_length()
    return usual | {
        "token_budget": TokenBudget(tokens),
        "key_buckets": KeyBuckets(batch_size),
        "packing": Packing(pack_length, batch_size=max(round(tokens / pack_length), 1)),
    }


def _recommend(reports: Mapping[str, PlanReport]) -> str:
    # Tiny batches have no padding either, but each step has a cost of its own.
    useful = {
        name: (1 - (report.padding or 0)) * (1 - report.idle)
        for name, report in reports.items()
        if report.steps <= 2 * reports["standard"].steps
    }
    return next(name for name, share in useful.items() if share >= max(useful.values()) - _WASTE_MARGIN)


def _label_skew(plan: Plan, labels: np.ndarray) -> str | None:
    """Describe the label that batches lack most, beyond what random batches of the same sizes would."""
    codes = codes_of(labels)
    drawn, classes = codes[plan.order], int(codes.max()) + 1
    met = np.unique(np.arange(len(plan)).repeat(plan.sizes) * classes + drawn) % classes
    lacking = 1 - np.bincount(met, minlength=classes) / len(plan)
    sizes, counts = np.unique(plan.sizes, return_counts=True)
    others = 1 - np.bincount(drawn, minlength=classes) / len(drawn)
    by_chance = others[:, None] ** sizes @ counts / len(plan)
    # With few batches, chance alone opens wide gaps.
    noise = 4 * np.sqrt(by_chance * (1 - by_chance) / len(plan))
    excess = lacking - by_chance - np.maximum(noise, _SKEW_MARGIN)
    worst = excess.argmax()
    if excess[worst] <= 0:
        return None
    label = labels[codes == worst][:1].tolist()[0]
    return f"{lacking[worst]:.0%} of its batches hold no {label!r}, against {by_chance[worst]:.0%} of random ones"
