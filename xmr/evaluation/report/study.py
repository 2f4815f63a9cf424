"""The PNG plot of an ablation or a sensitivity study."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure

from xmr.evaluation.report.figures import MUTED, render_png, use_plot_style

RANKINGS = ("embedding", "labels")


@use_plot_style()
def plot_study(result: Mapping[str, Any]) -> bytes:
    """A panel for each of the result's `groups`: the test `metric` of each variant, with its spread."""
    groups, metric, ablation = result["groups"], result["metric"], result["study"] == "ablation"
    figure = Figure((8 if ablation else 3.6 * len(groups) + 0.6, 3.8), layout="constrained")
    panels = figure.subplots(1, len(groups), squeeze=False, sharey=True)[0]
    for axes, (group, variants) in zip(panels, groups.items(), strict=True):
        for ranking in RANKINGS:
            figures = [
                (summary.get("test", {}).get(ranking) or {}).get(metric) for summary in variants.values()
            ]
            if any(figures):
                means, spreads = ([f[key] if f else math.nan for f in figures] for key in ("mean", "spread"))
                axes.errorbar(
                    range(len(means)), means, spreads, fmt="o" if ablation else "o-", capsize=3, label=ranking
                )
                if ablation:  # the first variant is the whole method
                    axes.axhline(means[0], color=MUTED, linestyle=":", linewidth=1)
        names = [name + ("\n(failed)" if "failure" in summary else "") for name, summary in variants.items()]
        axes.set_xticks(range(len(names)), names)
        axes.set(xlabel=group, xlim=(-0.5, len(names) - 0.5))
    panels[0].set(
        ylabel=f"test {metric.replace('map', 'mAP')}", title=f"{result['study']} on {result['dataset']}"
    )
    if panels[0].containers:
        panels[0].legend()
    return render_png(figure)
