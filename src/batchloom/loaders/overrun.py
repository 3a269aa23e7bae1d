"""The warning that a budget under the default key counts one field or axis, while another breaks it."""

import warnings
from collections.abc import Callable

import numpy as np

from batchloom._spans import round_up
from batchloom.collate.fields import Field
from batchloom.columns import tree
from batchloom.loaders.measures import Measure, Probe
from batchloom.sampling.plan import Plan


def warn_of_overrun(probe: Probe, measure: Measure, planned: Callable[[], Plan], budget: float) -> None:
    for path, field in probe.fields.items():
        if not field.is_array or (size := _largest_batch(probe, field, measure, planned)) <= budget:
            continue
        counted = next(iter(measure.paths), None)
        if field.varying_axes not in ([], [0]) and len(field.axes) > 1:
            fix = "Each axis is padded on its own. Give key= a function that bounds a padded row, such as max(h, w)**2."
        elif path == counted or set(field.varying_axes) - set(field.axes):
            fix = "Name the axis that varies, as in Pad(axis=-1), or give key= a function of a sample."
        elif counted is not None and len(counted) == len(path) == 1:
            fix = f"To count both, give key={(*counted, *path)!r}. If only the first matters, give key={counted[0]!r}."
        else:
            fix = "To count several fields, give key= a tuple of their names, or of functions of a sample."
        name = "one field" if counted is None else tree.name(counted)
        warnings.warn(
            f"The budget of {budget:,} counts only the length of {name}, so a batch of {field.where} can take about "
            f"{size:,.0f} positions. {fix}",
            stacklevel=2,
        )
        return


def _largest_batch(probe: Probe, field: Field, measure: Measure, planned: Callable[[], Plan]) -> float:
    """Return the most positions that a field takes in a batch: of a ragged column exactly, else as the probe shows."""
    sizing = probe.sizing(field.path)

    def kept(lengths: np.ndarray) -> np.ndarray:
        return round_up(lengths.clip(max=sizing.max_length or lengths.max()), sizing.round_to)

    if (lengths := probe.column_lengths(field.path)) is not None:
        if lengths.min() == lengths.max() or field.path in measure.paths:
            return 0
        plan = planned()
        if sizing.padded is False:
            return np.add.reduceat(kept(lengths)[plan.order], plan.bounds[:-1]).max()
        return (plan.sizes * kept(plan.maxima(lengths))).max()
    if not (varying := field.varying_axes) or (field.path in measure.paths and varying == [*field.axes][:1]):
        return 0
    plan, shapes = planned(), field.shapes.copy()
    shapes[:, list(field.axes)] = kept(field.extents)
    places = np.flatnonzero(np.isin(plan.order, probe.rows, kind="table"))
    mates = np.zeros(len(probe.rows))
    mates[np.searchsorted(probe.rows, plan.order[places])] = plan.sizes[plan.bounds.searchsorted(places, "right") - 1]
    if sizing.padded is False:
        return float((mates * shapes[:, varying].prod(1)).mean())
    # A row that is not alone may share its batch with those of a smaller key.
    by_key = np.argsort(measure.values[probe.rows], kind="stable")
    mates, shapes = mates[by_key], shapes[by_key][:, varying]
    return (mates * np.where(mates[:, None] > 1, np.maximum.accumulate(shapes), shapes).prod(1)).max()
