"""Statistics over seeds, and a paired test between methods."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import stats

from xmr.core.metrics import SortedScores
from xmr.data.pairs import Pairs
from xmr.model import pair_metrics
from xmr.model.model import Model
from xmr.model.pair_metrics import Metrics, PerQuery
from xmr.training.result import TrainingResult

LABEL_GROUPS = ("frequent", "rare", "unseen")


@dataclass(frozen=True)
class RunResult:
    """One training run and its test."""

    test: dict[str, Metrics | None] = field(default_factory=dict)
    item_precisions: np.ndarray | None = None  # for the paired test
    validation: float | None = None
    seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)
    failure: str = ""
    label_precisions: Metrics = field(default_factory=dict)  # for each of `LABEL_GROUPS`


def evaluate_run(
    result: TrainingResult, pairs: Pairs, label_counts: np.ndarray, ranking: str | None
) -> RunResult:
    """`ranking` is that of the paired test, if there is one. `label_counts` are those of training."""
    model, precisions = result.model, None
    if ranking:
        ranking = ranking if ranking in model.rankings else "embedding"
        precisions = compute_item_precisions(
            pair_metrics.evaluate_per_query(model, pairs, ranking, metrics=["map"]), pairs
        )
    return RunResult(
        test=pair_metrics.evaluate_rankings(model, pairs),
        item_precisions=precisions,
        validation=result.score,
        seconds=result.seconds,
        history=result.history,
        label_precisions=compute_label_precisions(model, pairs, label_counts),
    )


def compute_label_precisions(model: Model, pairs: Pairs, label_counts: np.ndarray) -> Metrics:
    """Each group's mean AP of ranking the images, and the texts, by the probability of one label.

    Only labels that occur in `pairs` count. One is unseen without training items, and otherwise rare with at
    most the median number of them.
    """
    image, text = (vectors.probabilities for vectors in pair_metrics.project_pairs(model, pairs))
    occurs = pairs.labels.any(axis=0)
    seen = occurs & (label_counts > 0)
    if image is None or text is None or not seen.any():
        return dict.fromkeys(LABEL_GROUPS)
    precisions = np.mean(
        [
            SortedScores(scores.T.copy(), labels.T.copy()).compute_average_precision()
            for scores, labels in ((image, pairs.labels), (text, pairs.labels[pairs.text_owners]))
        ],
        axis=0,
    )
    rare = seen & (label_counts <= np.median(label_counts[seen]))
    masks = zip(LABEL_GROUPS, (seen & ~rare, rare, occurs & ~seen), strict=True)
    return {group: float(precisions[mask].mean()) if mask.any() else None for group, mask in masks}


def compute_item_precisions(directions: Mapping[str, PerQuery], pairs: Pairs) -> np.ndarray:
    """[labelled items] the mean AP of an item's image and texts, which are not independent."""
    texts = np.add.reduceat(directions["t2i"]["map"], pairs.text_starts) / pairs.text_counts
    return ((directions["i2t"]["map"] + texts) / 2)[pairs.labels.any(axis=1)]


def summarize_runs(seeds: Sequence[RunResult]) -> dict[str, Any]:
    """Every metric as its mean and its sample standard deviation. If a seed failed, there are none."""
    if failure := next((run_result.failure for run_result in seeds if run_result.failure), None):
        return {"failure": failure}
    test: dict[str, Any] = dict.fromkeys(seeds[0].test)
    for ranking in test:
        if runs := [metrics for run_result in seeds if (metrics := run_result.test[ranking])]:
            test[ranking] = {
                name: _compute_mean_and_std([metrics[name] for metrics in runs]) for name in runs[0]
            }
    return {
        "test": test,
        "label_ap": {
            group: _compute_mean_and_std([run.label_precisions.get(group) for run in seeds])
            for group in LABEL_GROUPS
        },
        "validation": _compute_mean_and_std([run_result.validation for run_result in seeds]),
        "fit_seconds": _compute_mean_and_std([run_result.seconds for run_result in seeds]),
    }


def _compute_mean_and_std(values: Sequence[Any]) -> dict[str, float] | None:
    if None in values:
        return None
    return {
        "mean": float(np.mean(values)),
        "spread": float(np.std(values, ddof=1)) if len(values) > 1 else 0.0,
    }


def compare_runs(methods: Mapping[str, Sequence[RunResult]]) -> dict[str, Any]:
    """Each method's summary, with the p-value of its difference from the best.

    The test is a two-sided paired t-test over test items, of AP averaged over seeds. The best method is
    selected on these results, so p is multiplied by the number of pairs of methods (Bonferroni).
    """
    summaries = {name: summarize_runs(seeds) for name, seeds in methods.items()}
    precisions = {
        name: np.array([run_result.item_precisions for run_result in seeds]).mean(axis=0)
        for name, seeds in methods.items()
        if all(
            run_result.item_precisions is not None and len(run_result.item_precisions) > 1
            for run_result in seeds
        )
    }
    best = max(precisions, key=lambda name: precisions[name].mean(), default=None)
    comparison_count = len(precisions) * (len(precisions) - 1) / 2
    for name, summary in summaries.items():
        summary["p_value"] = None
        if best is not None and name != best and name in precisions:
            differs = (precisions[name] != precisions[best]).any()
            p_value = stats.ttest_rel(precisions[name], precisions[best]).pvalue if differs else 1.0
            summary["p_value"] = min(1.0, float(p_value) * comparison_count)
    return {"best": best, "methods": summaries}
