"""How much of a sweep's time its trials get, and whether its winner holds up on test."""

from __future__ import annotations

import json
from collections.abc import Iterator

from benchmarks.harness import XMR, Row, get_data_directory, measure_usage, run_command


def run(quick: bool) -> Iterator[Row]:
    trials, settings = (4, ("--set", "epochs=4")) if quick else (24, ())
    run_command(*XMR, "prepare", get_data_directory() / "features" / "movies.npz", "--name", "movies")
    with measure_usage() as usage:
        tuned = json.loads(run_command(*XMR, "tune", "movies", "--trials", trials, *settings, "--json"))
    yield Row(
        f"fraction of the command's time inside {trials} trials",
        "%",
        100 * tuned["seconds"]["trials"] / (tuned["trials_at_once"] * usage.seconds),
        target=75,
        peak_mb=usage.peak_mb,
        note=f"{usage.seconds:.0f} s, {tuned['trials_at_once']} at once",
    )
    compared = json.loads(run_command(*XMR, "compare", "movies", "--methods", "dscgcn", *settings, "--json"))
    recipe = compared["methods"]["dscgcn"]["test"]["default"]["map"]
    winner = tuned["test"]["default"]["map"]
    yield Row(
        "the winner's test mAP",
        "",
        winner,
        target=recipe["mean"] - recipe["spread"],
        note=f"{winner:.4f}; default recipe {recipe['mean']:.4f} ±{recipe['spread']:.4f}",
    )
