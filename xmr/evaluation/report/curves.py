"""Line plots: training, precision against recall, and what focus trades."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.ticker import MaxNLocator

from xmr.evaluation.report.figures import COLOURS, INK, MUTED, add_legend_above, create_figure, render_svg_uri
from xmr.evaluation.report.sample import ReportSample
from xmr.model import pair_metrics

RECALLS = np.linspace(0.02, 1, 50)
FOCUSES = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 0.85, 1)
RANKING_COLOURS = dict(
    zip(("default", "labels", "item", "embedding", "zero-shot", "hash"), COLOURS, strict=False)
)


def plot_training(history: Sequence[Mapping[str, float]], prefix: str, best_epoch: int | None) -> str | None:
    """The records' values whose names start with `prefix`, by epoch."""
    names = list(dict.fromkeys(name for record in history for name in record if name.startswith(prefix)))
    if not names:
        return None
    figure, axes = create_figure(xlabel="epoch", ylabel="loss" if prefix == "loss" else "validation score")
    for name in names:
        points = [(record["epoch"], record[name]) for record in history if record.get(name) is not None]
        style = {"color": INK} if name == "loss" else {}
        marker = "o" if len(points) < 4 else ""
        axes.plot(
            *zip(*points, strict=True), label=name.partition("/")[2] or "weighted sum", marker=marker, **style
        )
    if best_epoch:
        axes.axvline(best_epoch, color=MUTED, linestyle=":", linewidth=1, label="epoch kept")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(ncols=2 if len(names) > 4 else 1, loc="upper right" if prefix == "loss" else "lower right")
    return render_svg_uri(figure)


def compute_precision_at_recalls(scores: np.ndarray, relevant: np.ndarray) -> np.ndarray:
    """[RECALLS] the precision at the hit that reaches each recall, as the mean of the queries with a hit."""
    judged = relevant.any(axis=1)
    hits = np.take_along_axis(relevant[judged], np.argsort(-scores[judged], axis=1), axis=1)
    counts = hits.sum(axis=1, keepdims=True)
    needed = np.ceil(counts * RECALLS - 1e-9).astype(np.int64)
    ranks = np.nonzero(hits)[1][np.cumsum(counts)[:, None] - counts + needed - 1] + 1
    return np.asarray((needed / ranks).mean(axis=0))


def plot_precision_recall(sample: ReportSample, zero_shot: ReportSample | None, direction: str) -> str | None:
    relevant = sample.compute_relevance(direction)
    if not relevant.any():
        return None
    figure, axes = create_figure(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    lines = [(name, sample, name) for name in list_distinct_rankings(sample.model.rankings)]
    for name, source, ranking in [*lines, *([("zero-shot", zero_shot, "embedding")] if zero_shot else [])]:
        precisions = compute_precision_at_recalls(source.compute_scores(direction, ranking), relevant)
        dashes = "--" if name == "zero-shot" else "-"
        weight = 2.6 if name == "default" else 1.8
        axes.plot(
            RECALLS,
            precisions,
            dashes,
            label=name,
            color=RANKING_COLOURS[name],
            linewidth=weight,
            zorder=weight,
        )
    axes.axhline(
        relevant[relevant.any(axis=1)].mean(), color=MUTED, linestyle=":", linewidth=1, label="chance"
    )
    add_legend_above(axes)
    return render_svg_uri(figure)


def list_distinct_rankings(rankings: Sequence[str]) -> Sequence[str]:
    """Without a label head, `default` and `item` are only other names for `embedding`."""
    return rankings if "labels" in rankings else [r for r in rankings if r in ("embedding", "hash")]


def compute_recall_and_map(
    sample: ReportSample, ranking: pair_metrics.Ranking
) -> tuple[float | None, float | None]:
    summary = pair_metrics.summarize_directions(sample.evaluate_per_query(ranking, "map", "recall@10"))
    return summary["recall@10"], summary["map"]


def plot_focus(sample: ReportSample, zero_shot: ReportSample | None) -> str | None:
    if "labels" not in sample.model.rankings or not sample.pairs.labels.any():
        return None
    default = sample.model.ranker.default_focus
    points = {focus: compute_recall_and_map(sample, focus) for focus in sorted({*FOCUSES, default})}
    figure, axes = create_figure(xlabel="recall@10: the exact item", ylabel="mAP: the right category")
    axes.plot(*zip(*points.values(), strict=True), marker="o", markersize=3.5, label="focus 0 to 1")
    for focus, offset in ((0, (0, 7)), (1, (-9, -3))):
        axes.annotate(f"{focus}", points[focus], offset, textcoords="offset points", ha="center", color=MUTED)
    axes.plot(*points[default], "*", markersize=15, color=COLOURS[1], label=f"default ({default:g})")
    axes.plot(
        *compute_recall_and_map(sample, "embedding"),
        "s",
        color=RANKING_COLOURS["embedding"],
        label="embedding",
    )
    if zero_shot:
        axes.plot(
            *compute_recall_and_map(zero_shot, "embedding"),
            "D",
            color=RANKING_COLOURS["zero-shot"],
            label="zero-shot",
        )
    axes.margins(0.08)
    add_legend_above(axes)
    return render_svg_uri(figure)
