"""One self-contained HTML page about a model. It has no script and loads nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jinja2
import numpy as np

from xmr.data.dataset import Dataset
from xmr.data.pairs import Pairs
from xmr.evaluation.report import curves, galleries, maps
from xmr.evaluation.report.figures import use_plot_style
from xmr.evaluation.report.labels import MIN_LABEL_ITEMS, compute_label_scores
from xmr.evaluation.report.sample import ReportSample, sample_pairs
from xmr.model import pair_metrics
from xmr.model.model import Model
from xmr.model.pair_metrics import Metrics


@use_plot_style()
def render_report(
    title: str,
    model: Model,
    dataset: Dataset,
    pairs: Pairs,
    metrics: Mapping[str, Metrics | None],
    *,
    gallery: Pairs | None = None,
    baselines: Mapping[str, Metrics | None] | None = None,
    notes: Sequence[str] = (),
    facts: Mapping[str, object] | None = None,
    config: Mapping[str, object] | None = None,
    history: Sequence[Mapping[str, float]] = (),
    best_epoch: int | None = None,
    diagnostics: Mapping[str, np.ndarray] | None = None,
) -> str:
    """`metrics` is the result of `evaluate_rankings` for `pairs` and `gallery`, both from `dataset`."""
    names, learned = dataset.manifest.label_names, diagnostics or {}
    sample = ReportSample.of(model, sample_pairs(pairs))
    rows = {name: metrics[name] for name in curves.list_distinct_rankings(model.rankings)}
    rows |= {name: row for name, row in (baselines or {}).items() if row}
    zero_shot = ReportSample.of(Model.build_zero_shot(names), sample.pairs) if "zero-shot" in rows else None
    label_scores = compute_label_scores(sample, names)
    queries = {
        direction: galleries.select_example_queries(sample, direction) for direction in ("t2i", "i2t", "i2i")
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("xmr.evaluation.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html").render(
        title=title,
        manifest=dataset.manifest,
        facts=facts or {},
        config=config or {},
        rows=rows,
        test=pair_metrics.describe_gallery(pairs, gallery),
        chance=_evaluate_random_order(sample.pairs, gallery or pairs),
        split="validation" if dataset.evaluation_split == "val" else "test",
        notes=notes,
        sampled=len(sample.pairs),
        focus=curves.plot_focus(sample, zero_shot),
        precision_recall={
            d: curves.plot_precision_recall(sample, zero_shot, d) for d in pair_metrics.DIRECTIONS
        },
        losses=curves.plot_training(history, "loss", best_epoch),
        validation=curves.plot_training(history, "val/", best_epoch),
        labels=[score for score in label_scores if score.items >= MIN_LABEL_ITEMS],
        rare_labels=[score for score in label_scores if score.items < MIN_LABEL_ITEMS],
        min_label_items=MIN_LABEL_ITEMS,
        # On another dataset, the model's label sets mean nothing.
        embeddings=maps.plot_embeddings(sample, names, learned if names == model.label_names else {}),
        label_plots=_plot_label_diagnostics(model.label_names, learned),
        queries=queries,
        cards=galleries.read_cards(dataset, sample, queries.values()),
    )


def _evaluate_random_order(queries: Pairs, gallery: Pairs) -> Metrics:
    """Metrics average over the orders of tied scores, so a model that ties everything is a random order."""
    queries, gallery = (
        replace(pairs, image=np.zeros((len(pairs), 1)), text=np.zeros((len(pairs.text), 1)))
        for pairs in (queries, gallery)
    )
    return pair_metrics.evaluate_ranking(Model.build_zero_shot([]), queries, "embedding", gallery)


def _plot_label_diagnostics(names: Sequence[str], learned: Mapping[str, np.ndarray]) -> dict[str, Any]:
    if "label_adjacency" not in learned:
        return {}
    shown = maps.select_connected_labels(learned.get("label_prior", learned["label_adjacency"]))
    names = [names[label] for label in shown]
    plots: dict[str, Any] = {"shown": len(shown), "all": len(learned["label_adjacency"])}
    for key in learned.keys() & {"label_prior", "label_adjacency"}:
        plots[key] = maps.plot_label_graph(learned[key][np.ix_(shown, shown)], names)
    for key in learned.keys() & {"label_vectors", "label_classifiers"}:
        plots[key] = maps.plot_label_vectors(learned[key][shown], names)
    return plots
