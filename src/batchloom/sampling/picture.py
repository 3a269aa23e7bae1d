"""Draws a comparison of strategies."""

from os import PathLike
from pathlib import Path

import numpy as np

from batchloom._files import replacing
from batchloom.sampling.compare import Comparison

_FORMATS = ("png", "svg", "pdf")
_PLAIN, _MARKED = "#9db4c8", "#c8553d"


def draw_comparison(comparison: Comparison, path: str | PathLike[str]) -> None:
    """Draw the lengths with their bucket edges, and each strategy's padding, to a .png, .svg or .pdf file.

    Args:
        comparison: What `compare_strategies` returned.
        path: The file to write. Its ending chooses the format.
    """
    path, lengths = Path(path), comparison.lengths
    if (kind := path.suffix.lower().removeprefix(".")) not in _FORMATS:
        raise ValueError(f"Cannot tell what to draw to {path}. End its name with .png, .svg or .pdf.")
    if lengths is None:
        raise ValueError("These rows have no lengths, so there is no padding to draw.")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ModuleNotFoundError("Drawing needs matplotlib. Install it, or batchloom's plot extra.") from None

    figure = Figure(figsize=(9, 3), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    # Whole lengths need bins of a whole width, or some bins would hold one length more than their neighbours.
    half = 0.5 if lengths.dtype.kind == "i" else 0
    step = np.ptp(lengths) // 100 + 1
    left.hist(lengths, np.arange(lengths.min(), lengths.max() + step + 1, step) - half if half else 60, color=_PLAIN)
    for edge in comparison.edges[:-1]:
        left.axvline(edge + half, color=_MARKED, linewidth=0.6)
    left.set(title=f"Lengths, and the edges of {len(comparison.edges)} length buckets", xlabel="length", ylabel="rows")

    shares = [report.padding or 0 for report in comparison.reports.values()]
    colours = [_MARKED if name == comparison.recommended else _PLAIN for name in comparison.reports]
    bars = right.barh(list(comparison.reports), [100 * share for share in shares], color=colours)
    right.bar_label(bars, [f"{share:.1%}" for share in shares], padding=3)
    right.set(title=f"Padding ({comparison.recommended} is recommended)", xlabel="% of positions", xlim=(0, 100))
    right.invert_yaxis()
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
        axes.title.set_size(10)
    with replacing(path) as draft:
        figure.savefig(draft, format=kind, dpi=100)
