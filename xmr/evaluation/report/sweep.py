"""PNG plots of a sweep."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from xmr.evaluation.report.figures import (
    COLOURS,
    INK,
    MUTED,
    add_legend_above,
    create_figure,
    render_png,
    use_plot_style,
)


@use_plot_style()
def plot_progress(trials: Sequence[Mapping[str, Any]]) -> bytes:
    """Each trial has a `number`, a `method` and a `status`. Only finished ones have a `score`."""
    figure, axes = create_figure(8, 4.2, xlabel="trial", ylabel="validation score")
    finished = sorted((t for t in trials if t["status"] == "finished"), key=lambda trial: trial["number"])
    for method, colour in zip(dict.fromkeys(trial["method"] for trial in finished), COLOURS, strict=False):
        points = [(trial["number"], trial["score"]) for trial in finished if trial["method"] == method]
        axes.plot(*zip(*points, strict=True), "o", color=colour, label=method)
    if finished:
        best = np.maximum.accumulate([trial["score"] for trial in finished])
        numbers = [*(trial["number"] for trial in finished), max(trial["number"] for trial in trials)]
        axes.step(
            numbers, [*best, best[-1]], where="post", color=INK, linewidth=1.2, zorder=1, label="best so far"
        )
    for status, marker in (("pruned", "|"), ("failed", "x")):
        if numbers := [trial["number"] for trial in trials if trial["status"] == status]:
            transform = axes.get_xaxis_transform()  # on the axis, since they have no score
            axes.plot(numbers, [0.02] * len(numbers), marker, color=MUTED, transform=transform, label=status)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if trials:
        add_legend_above(axes)
    return render_png(figure)


@use_plot_style()
def plot_importances(importances: Mapping[str, Mapping[str, float]]) -> bytes:
    """Bars of each parameter's fraction of the effect on the score, by method."""
    heights = [len(fractions) + 2 for fractions in importances.values()] or [2]
    figure = Figure((7, 0.3 * sum(heights) + 0.5), layout="constrained")
    panels = figure.subplots(len(heights), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    for axes, (method, fractions) in zip(panels, importances.items(), strict=False):
        names = sorted(fractions, key=fractions.__getitem__)
        axes.bar_label(axes.barh(names, [fractions[name] for name in names], 0.65), fmt="%.2f", padding=3)
        axes.set(title=method, xmargin=0.1)
        axes.yaxis.grid(False)
    panels[-1].set_xlabel("importance for the validation score")
    return render_png(figure)
