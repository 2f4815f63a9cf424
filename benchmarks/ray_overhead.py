"""`xmr train` beside the bare loop, on a dataset of NUS-WIDE's size with its real labels."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator

import numpy as np

from benchmarks.harness import XMR, Row, get_data_directory, measure_usage, run_command
from benchmarks.training_data import write_synthetic_dataset
from xmr.data.dataset import Dataset
from xmr.training.config import resolve_config
from xmr.training.data import TrainingData
from xmr.training.loop import fit

NAME = "nuswide"


def sample_nuswide_labels(count: int) -> np.ndarray:
    real = np.loadtxt(get_data_directory() / "nuswide" / "labels.txt") > 0
    return real[np.random.default_rng(0).integers(len(real), size=count)]


def time_bare_loop(cores: int, epochs: int) -> float:
    """In a new process that is watched for its memory, as Ray's workers are."""
    with measure_usage():
        return float(run_command("env", f"OMP_NUM_THREADS={cores}", sys.executable, "-m", __name__, epochs))


def run(quick: bool) -> Iterator[Row]:
    pairs, cores = 8_000 if quick else 190_000, min(os.cpu_count() or 1, 8)
    dataset = write_synthetic_dataset(NAME, sample_nuswide_labels(pairs), (4096, 1000))
    epochs = 2 if quick else resolve_config("dscgcn", "default", {}, dataset.manifest).epochs or 1
    for workers, target in ((1, 0.9), (2, 1.6)):
        threads = max(cores // workers, 1)
        baseline = time_bare_loop(threads, epochs)
        with measure_usage() as usage:
            settings = ("--name", f"by{workers}", "--workers", workers, "--set", f"epochs={epochs}")
            result = json.loads(run_command(*XMR, "train", NAME, *settings, "--json"))
        yield Row(
            f"loop time, {pairs:,} pairs, {epochs} epochs, `--workers {workers}`",
            "s",
            result["seconds"]["fit"],
            baseline,
            f"the bare loop on one worker's cores: {threads}",
            lower_is_better=True,
            target=target,
            peak_mb=usage.peak_mb,
            note=f"whole command {usage.seconds:.0f} s",
        )


def main(epochs: str) -> None:
    dataset = Dataset.open(NAME)
    config = resolve_config("dscgcn", "default", {"epochs": epochs}, dataset.manifest)
    sys.stdout.write(str(fit(config, TrainingData.load(dataset, config)).seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
