"""The quality of search on real queries, by default settings, beside the baselines of `xmr evaluate`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

import xmr
from benchmarks.harness import Row, get_data_directory
from xmr.core.storage import Location
from xmr.data.sources.judged_queries import read_judged_queries
from xmr.evaluation.query_encoding import encode_query_images
from xmr.model.model import normalize_rows

OPTIONS: dict[str, dict[str, Any]] = {
    "shop": {
        "labels": "articleType,baseColour",
        "metadata": "gender,masterCategory,subCategory,season,year,usage",
        "group": "text",
    },
    "hardware": {},
    "grocery": {"text": "text,description"},
}


def run(quick: bool) -> Iterator[Row]:
    for name, metric in (("hardware", "ndcg@10"), *([] if quick else [("grocery", "recall@1")])):
        directory = get_data_directory() / name
        xmr.prepare_dataset(directory / "products.csv", name, **OPTIONS[name])
        for queries in (None, directory / "train_queries.csv"):
            version = f"{name}/{xmr.train_model(name, queries=queries)['version']}"
            scores = xmr.evaluate_model(version, queries=directory / "test_queries.csv")["queries"]
            yield _create_row(f"{name}, {'with' if queries else 'no'} judgements", scores, metric)
    if quick:
        return
    yield Row("grocery, a logistic probe: recall@1", "", _score_probe(version, directory))
    directory = get_data_directory() / "shop"
    version = f"shop/{xmr.run_pipeline(directory / 'products.csv', 'shop', **OPTIONS['shop'])['version']}"
    scores = xmr.evaluate_model(version, queries=directory / "queries.csv")["queries"]
    for name, each in (("all", scores), *scores["by_query_type"].items()):
        if each["ndcg@10"] is not None:
            yield _create_row(f"shop, {name} queries", each, "ndcg@10")
    for kind, fraction in scores["has_match"].items():
        yield Row(f"shop: has_match for {kind} queries", "", fraction)


def _create_row(name: str, scores: dict[str, Any], metric: str) -> Row:
    baselines = {baseline: each[metric] for baseline, each in scores["baselines"].items()}
    best = max(baselines, key=baselines.__getitem__)
    note = "{count} queries; 95% interval {:.3f} to {:.3f}; ".format(*scores["intervals"][metric], **scores)
    note += ", ".join(f"{baseline} {value:.3f}" for baseline, value in baselines.items())
    return Row(f"{name}: {metric}", "", scores[metric], baselines[best], best, note=note)


def _score_probe(version: str, directory: Path) -> float:
    """A classifier from a photo's features to its product. Cross-validation chooses its penalty."""
    store, splits = xmr.load(version).index.encoder.feature_store, []
    for split in ("train", "test"):
        queries = read_judged_queries(Location.of(directory / f"{split}_queries.csv"))
        features = encode_query_images(store, [query.image for query in queries]).features
        splits.append((normalize_rows(features), np.array([next(iter(query.gains)) for query in queries])))
    probe = GridSearchCV(LogisticRegression(max_iter=1000), {"alpha": [1, 0.1, 0.01, 0.001, 0.0001]})
    return float(probe.fit(*splits[0]).score(*splits[1]))
