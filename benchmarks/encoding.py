"""Encoding through `xmr prepare` beside float32 transformers, and the ranking quality that int8 loses.

`light` encodes the UC Merced photos, and `siglip2` the demo's emoji. Both times include start-up.
"""

from __future__ import annotations

import csv
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import XMR, Row, Usage, get_data_directory, measure_usage, run_command
from xmr.core import workspace
from xmr.data.dataset import Dataset
from xmr.data.pairs import Pairs
from xmr.data.sources.demo import write_catalogue
from xmr.encoders.files import ModelFiles
from xmr.encoders.presets import PRESETS
from xmr.model import pair_metrics

BASELINE_NAMES = {
    "light": "float32 transformers and sentence-transformers",
    "siglip2": "float32 transformers",
}
SIZES = {"light": (256, 2100), "siglip2": (128, 900)}  # items in the small input and in the large one
QUICK_SIZES = (16, 48)
CatalogueRows = list[dict[str, str]]


def run(quick: bool) -> Iterator[Row]:
    directory = Path(workspace.get_home().path)
    catalogues = {
        "light": get_data_directory() / "ucm/pairs.csv",
        "siglip2": Path(write_catalogue(directory).path),
    }
    for preset, catalogue in catalogues.items():
        for name in PRESETS[preset].values():
            ModelFiles.find(name)  # a download is not timed
        if not quick:
            os.environ["XMR_CACHE"] = str(directory / "empty-model-cache")
        with measure_usage() as optimization:
            run_command(
                sys.executable, "-c", f"import xmr.encoders.registry as r; r.choose_encoders({preset!r})"
            )
        if not quick:
            yield Row(
                f"{preset}, optimization, once per machine",
                "s",
                optimization.seconds,
                peak_mb=optimization.peak_mb,
            )
        small, large = QUICK_SIZES if quick else SIZES[preset]
        yield from _compare_speed(preset, _read_shuffled_rows(catalogue)[:large], small, directory / preset)


def _compare_speed(preset: str, rows: CatalogueRows, count: int, directory: Path) -> Iterator[Row]:
    """The first `count` rows are the small input, and the test split of the large one."""
    vectors = directory / "baseline.npz"
    small = [row | {"split": "test"} for row in rows[:count]]
    large = small + [row | {"split": "train"} for row in rows[count:]]
    for size, selected_rows in (("small", small), ("large", large)):
        catalogue = _write_rows(selected_rows, directory / f"{size}.csv")
        with measure_usage() as baseline:
            run_command(sys.executable, "-m", "benchmarks.encoding_baseline", preset, catalogue, vectors)
        actual = _time_prepare(preset, catalogue)
        yield Row(
            f"{preset}, {len(selected_rows):,} items",
            "items/s",
            len(selected_rows) / actual.seconds,
            len(selected_rows) / baseline.seconds,
            BASELINE_NAMES[preset],
            target=2,
            peak_mb=actual.peak_mb,
            note=f"baseline's peak {baseline.peak_mb:,.0f} MB",
        )
    reference = np.load(vectors)
    optimized = Dataset.open("encoded").read("test")
    indices = [[row["id"] for row in small].index(id_) for id_ in optimized.ids]
    yield from _measure_quality_loss(
        preset,
        optimized,
        replace(optimized, image=reference["image"][indices], text=reference["text"][indices]),
    )


def _measure_quality_loss(preset: str, optimized: Pairs, float32_pairs: Pairs) -> Iterator[Row]:
    from xmr.training.config import resolve_config
    from xmr.training.data import TrainingData
    from xmr.training.loop import fit

    dataset = Dataset.open("encoded")
    config = resolve_config("dscgcn", "default", {}, dataset.manifest)
    model = fit(config, TrainingData.load(dataset, config)).model
    actual, expected = (pair_metrics.evaluate_ranking(model, pairs) for pairs in (optimized, float32_pairs))
    for metric, limit in (("map", 0.005), ("recall@10", 0.01)):
        note = f"{actual[metric]:.4f} against {expected[metric]:.4f} in float32; {len(optimized)} test items"
        lost = round(float(np.subtract(expected[metric], actual[metric])), 4)
        target = limit if 2 * len(optimized) * limit >= 1 else None  # with fewer, one query exceeds it
        yield Row(f"{preset}, {metric} lost", "", lost, lower_is_better=True, target=target, note=note)


def _time_prepare(preset: str, catalogue: Path) -> Usage:
    os.environ["XMR_HOME"] = str(catalogue.with_suffix(""))  # a new workspace has no vectors to reuse
    with measure_usage() as usage:
        run_command(*XMR, "prepare", catalogue, "--name", "encoded", "--encoders", preset)
    return usage


def _read_shuffled_rows(catalogue: Path) -> CatalogueRows:
    """Shuffled, with absolute paths."""
    with catalogue.open(encoding="utf-8") as file:
        rows = [row | {"image": str(catalogue.parent / row["image"])} for row in csv.DictReader(file)]
    return [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]


def _write_rows(rows: CatalogueRows, catalogue: Path) -> Path:
    catalogue.parent.mkdir(exist_ok=True)
    with catalogue.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return catalogue
