"""A benchmark's ratios as a bar chart."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure


def save_bar_chart(file: Path, title: str, ratios: Mapping[str, float]) -> None:
    """On a log scale, where bars grow left or right from 1."""
    figure = Figure(figsize=(9, 1 + len(ratios) / 4))
    axes = figure.subplots()
    colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.set(title=title, xscale="log", xmargin=0.15, ylim=(len(ratios) - 0.4, -0.6))
    figure.savefig(file, bbox_inches="tight")
