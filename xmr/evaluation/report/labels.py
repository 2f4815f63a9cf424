"""How well the queries of each label do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xmr.evaluation.report.sample import ReportSample
from xmr.model.pair_metrics import compute_random_map

MAX_LABELS = 200  # the most frequent
MIN_LABEL_ITEMS = 5  # with fewer, one query decides a label's position among the others


@dataclass(frozen=True)
class LabelScore:
    name: str
    items: int
    i2t: float
    t2i: float
    chance: float  # the expected AP of these queries with a random order


def compute_label_scores(sample: ReportSample, names: Sequence[str]) -> list[LabelScore]:
    """The mean AP of the queries that carry each label, worst first."""
    labels, precisions = sample.pairs.labels, sample.evaluate_per_query("default", "map")
    counts = labels.sum(axis=0)
    scores = [
        LabelScore(
            name=names[label],
            items=int(counts[label]),
            i2t=float(precisions["i2t"]["map"][labels[:, label]].mean()),
            t2i=float(precisions["t2i"]["map"][labels[sample.pairs.text_owners, label]].mean()),
            chance=compute_random_map(labels[labels[:, label]], labels) or 0.0,
        )
        for label in np.argsort(-counts, kind="stable")[:MAX_LABELS]
        if counts[label]
    ]
    return sorted(scores, key=lambda score: score.i2t + score.t2i)
