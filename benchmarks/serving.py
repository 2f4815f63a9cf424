"""`xmr serve` with default settings, beside a plain FastAPI service and infinity-emb.

XMR_INFINITY names the `infinity_emb` program, which needs an environment of its own.
"""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.harness import XMR, Row, StageSkipped, get_data_directory
from benchmarks.search_models import register_model, train_on_features
from benchmarks.serving_load import (
    LoadResult,
    ServerProcess,
    generate_distinct_texts,
    measure_load,
    start_server,
)
from xmr.encoders.presets import PRESETS
from xmr.search.live_index import LiveIndex

CLIENT_COUNT = 32
ROUND_COUNT = 3
FEATURES = {"siglip2": "emoji", "light": "ucm"}  # the sets that these encoders made
SEARCH_TARGETS = {"siglip2": 2, "light": 4}
BASELINE = "FastAPI, float32 transformers, flat index"


def run(quick: bool) -> Iterator[Row]:
    seconds = 0.5 if quick else 2.5
    infinity = shutil.which(os.environ.get("XMR_INFINITY", "infinity_emb"))
    for preset in ("light",) if quick else FEATURES:
        dataset, model = train_on_features(FEATURES[preset])
        version = register_model(preset, model, dataset, preset)
        encoder, gallery = (
            PRESETS[preset]["text"],
            get_data_directory() / "features" / f"{FEATURES[preset]}.npz",
        )
        with_embeddings = preset == "light"
        if problems := LiveIndex.open(version).problems:  # an empty gallery would inflate the throughput
            raise RuntimeError(problems[0])
        # One server at a time, since even an idle Ray takes some of the cores.
        with start_server(*XMR, "serve", version) as xmr_server:
            xmr = _measure_search(xmr_server, seconds)
            if with_embeddings:
                embeddings = _measure_median_round(
                    xmr_server, "/v1/embeddings", "input", CLIENT_COUNT, seconds
                )
        with start_server(
            sys.executable, "-m", "benchmarks.serving_baseline", encoder, gallery
        ) as baseline_server:
            yield from _build_search_rows(preset, xmr, _measure_search(baseline_server, seconds))
        if with_embeddings and infinity:
            rates = embeddings.per_second, _measure_infinity(infinity, encoder, seconds).per_second
            name = f"POST /v1/embeddings, light, {CLIENT_COUNT} clients"
            yield Row(name, "requests/s", *rates, "infinity-emb", target=2)
    if not infinity:
        raise StageSkipped("/v1/embeddings has no baseline, since XMR_INFINITY does not name infinity_emb")


def _measure_median_round(
    target: ServerProcess, path: str, field: str, clients: int, seconds: float
) -> LoadResult:
    bodies = ({field: text} for text in generate_distinct_texts())
    _warm_up, *rounds = (
        measure_load(target.port, path, bodies, clients, seconds) for _ in range(ROUND_COUNT + 1)
    )
    return sorted(rounds, key=lambda each: each.per_second)[ROUND_COUNT // 2]


class SearchMeasurements(NamedTuple):
    concurrent: LoadResult
    sequential: LoadResult
    memory_mb: float


def _measure_search(target: ServerProcess, seconds: float) -> SearchMeasurements:
    concurrent = _measure_median_round(target, "/search", "text", CLIENT_COUNT, seconds)
    return SearchMeasurements(
        concurrent, _measure_median_round(target, "/search", "text", 1, seconds / 2), target.memory_mb
    )


def _build_search_rows(preset: str, xmr: SearchMeasurements, baseline: SearchMeasurements) -> Iterator[Row]:
    yield Row(
        f"POST /search, {preset}, {CLIENT_COUNT} clients",
        "requests/s",
        xmr.concurrent.per_second,
        max(baseline.concurrent.per_second, baseline.sequential.per_second),  # it may peak with one client
        BASELINE,
        target=SEARCH_TARGETS[preset],
        peak_mb=xmr.memory_mb,
        note=f"the baseline holds {baseline.memory_mb:,.0f} MB",
    )
    name = f"POST /search, {preset}, median latency of one client"
    latencies = xmr.sequential.median_ms, baseline.sequential.median_ms
    yield Row(name, "ms", *latencies, BASELINE, lower_is_better=True, target=2)


def _measure_infinity(program: str, encoder: str, seconds: float) -> LoadResult:
    options = ("--model-id", encoder, "--host", "127.0.0.1", "--engine", "torch", "--no-bettertransformer")
    variables = {
        "DO_NOT_TRACK": "1",
        "INFINITY_ANONYMOUS_USAGE_STATS": "0",
        "INFINITY_HOME": os.environ["XMR_HOME"],
    }
    with start_server(program, "v2", *options, "--log-level", "warning", **variables) as baseline_server:
        return _measure_median_round(baseline_server, "/embeddings", "input", CLIENT_COUNT, seconds)
