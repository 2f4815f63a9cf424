"""mAP beside the loop that research code uses, and its memory on a large gallery."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import scipy.io
from scipy.spatial.distance import cdist

from benchmarks.harness import Row, get_data_directory, measure_min_seconds, measure_usage
from xmr.data.pairs import Pairs
from xmr.model import pair_metrics
from xmr.model.model import Model, Vectors, normalize_rows

WIDTH = 1024


def make_embeddings(labels: np.ndarray, seed: int) -> np.ndarray:
    """A fixed random view of the labels, plus noise, at unit length."""
    view = np.random.default_rng(0).standard_normal((labels.shape[1], WIDTH), dtype=np.float32)
    rows = np.random.default_rng(seed).standard_normal((len(labels), WIDTH), dtype=np.float32)
    for start in range(0, len(rows), 4096):
        block = slice(start, start + 4096)
        rows[block] = normalize_rows(rows[block] + 0.1 * labels[block].astype(np.float32) @ view)
    return rows


def make_pairs(labels: np.ndarray, image: np.ndarray, text: np.ndarray) -> Pairs:
    rows = np.arange(len(labels))
    return Pairs(rows, labels, image, text, np.ones_like(rows), rows)


def compute_map_in_loop(queries: np.ndarray, gallery: np.ndarray, labels: np.ndarray) -> float:
    labels, precisions = labels.astype(np.float32), []
    for distances, own in zip(cdist(queries, gallery, "cosine"), labels, strict=True):
        ranks = np.flatnonzero((labels @ own > 0)[np.argsort(distances)]) + 1
        precisions.append(np.mean(np.arange(1, len(ranks) + 1) / ranks))
    return float(np.mean(precisions))


def run(quick: bool) -> Iterator[Row]:
    real = scipy.io.loadmat(get_data_directory() / "mirflickr25k" / "mirflickr25k-lall.mat")["LAll"] > 0
    rng, model = np.random.default_rng(0), Model.build_zero_shot([])
    labels = rng.permutation(real)[:2000]
    pairs, maps = make_pairs(labels, make_embeddings(labels, 1), make_embeddings(labels, 2)), {}

    def run_xmr() -> None:
        maps["xmr"] = pair_metrics.evaluate_ranking(model, pairs, metrics=["map"])["map"]

    def run_loop() -> None:
        maps["loop"] = (
            compute_map_in_loop(pairs.image, pairs.text, labels)
            + compute_map_in_loop(pairs.text, pairs.image, labels)
        ) / 2

    seconds = measure_min_seconds(run_xmr, run_loop, repeats=1 if quick else 3)
    assert abs(maps["xmr"] - maps["loop"]) < 1e-5, maps
    yield Row(
        "mAP in both directions, 2,000 x 2,000 at 1,024-d",
        "s",
        *seconds,
        against="SciPy cdist and a NumPy loop over queries",
        lower_is_better=True,
        target=25,
        note="MIRFlickr's labels, synthetic embeddings; the baseline calls cdist once for each direction",
    )

    labels = rng.choice(real, 20_000 if quick else 190_000)
    with measure_usage() as usage:
        rows = make_embeddings(labels, 3)
        gallery = make_pairs(labels, rows, rows), (Vectors({"embedding": rows}),) * 2
        search = pair_metrics.build_searches(pairs, pair_metrics.project_pairs(model, pairs), gallery)["i2t"]
        search.evaluate_per_query(model.ranker, "embedding", ["map"])
    yield Row(
        f"Memory of mAP, 2,000 x {len(labels):,} at 1,024-d",
        "MB",
        usage.peak_mb,
        lower_is_better=True,
        target=2000,
        note=f"{usage.seconds:.0f} s; the gallery's own {rows.nbytes / 1e6:.0f} MB included",
    )
