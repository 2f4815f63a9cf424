"""`xmr train` on 2,000 ready pairs from start to end: in the command's process, and on Ray Train."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator

from benchmarks.harness import XMR, Row, get_data_directory, measure_usage, run_command

TRAIN_ON_RAY = """
from xmr.core import environment
environment.configure()
from xmr.cli.app import main
from xmr.pipelines import train
train.MAX_IN_PROCESS_ITEMS = 0
main()
"""


def run(quick: bool) -> Iterator[Row]:
    run_command(*XMR, "prepare", get_data_directory() / "features" / "wikipedia.npz", "--name", "wikipedia")
    run_command(*XMR, "list")  # creates MLflow's database, which happens once in a workspace
    arguments = ("train", "wikipedia", "--json", *(("--set", "epochs=2") if quick else ()))
    with measure_usage() as on_ray:
        run_command(sys.executable, "-c", TRAIN_ON_RAY, *arguments, "--name", "on-ray")
    with measure_usage() as in_process:
        result = json.loads(run_command(*XMR, *arguments))
    yield Row(
        "`xmr train` on 1,956 pairs, start to end",
        "s",
        in_process.seconds,
        on_ray.seconds,
        "the same job on Ray Train",
        lower_is_better=True,
        target=3,
        peak_mb=in_process.peak_mb,
        note=f"{result['seconds']['fit']:.1f} s in the training loop",
    )
