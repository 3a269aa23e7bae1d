from pathlib import Path

from matplotlib.figure import Figure


def draw(bars: dict[str, float], path: Path) -> None:
    figure = Figure(figsize=(9, 0.9 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2b6a99" if speed >= 1 else "#c0603a" for speed in bars.values()]
    drawn = axes.barh(list(bars), [speed - 1 for speed in bars.values()], left=1, color=colours)
    axes.bar_label(drawn, [f"{speed:.3g}x" for speed in bars.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log", xlabel="Speed as a ratio to the peer", xlim=(min(1, *bars.values()) / 3, max(bars.values()) * 2)
    )
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
