"""`python -m benchmarks [STAGE...]`: time each stage beside its baseline, and print a Markdown table.

A stage is a module of this directory with `def run(quick: bool) -> Iterator[Row]`. It gets a process and an
empty XMR_HOME of its own.
"""

from __future__ import annotations

import dataclasses
import importlib
import json
import multiprocessing
import os
import platform
import re
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import psutil

from benchmarks.harness import Row, StageSkipped
from xmr.core import environment

STAGES = sorted(
    file.stem
    for file in Path(__file__).parent.glob("*.py")
    if re.search(r"^def run\(quick", file.read_text(), re.M)
)
HEADER = ("Stage", "Measure", "xmr", "Baseline", "Ratio", "Target", "Peak memory", "Note")


def describe_hardware() -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", info)
    extensions = [flag for flag in ("avx2", "avx512_vnni", "avx512_bf16", "amx_int8") if flag in info]
    return (
        f"{name[1] if name else platform.machine()} ({', '.join(extensions) or 'no x86 extensions'}), "
        f"{os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.system()}, Python {platform.python_version()}"
    )


def format_cells(stage: str, row: Row) -> tuple[str, ...]:
    def format_amount(value: float) -> str:
        return f"{value:,.0f} {row.unit}".strip() if value >= 100 else f"{value:.3g} {row.unit}".strip()

    target = ""
    if row.target is not None:
        bound = f"{'at most' if row.lower_is_better else 'at least'} {format_amount(row.target)}"
        target = f"{bound if row.ratio is None else f'{row.target:g}x'}: {'met' if row.met else '**missed**'}"
    return (
        stage,
        row.name,
        format_amount(row.value),
        ""
        if row.baseline is None
        else format_amount(row.baseline) + (f" ({row.against})" if row.against else ""),
        "" if row.ratio is None else f"{row.ratio:.2f}x",
        target,
        "" if row.peak_mb is None else f"{row.peak_mb:,.0f} MB",
        row.note,
    )


def format_table_line(values: tuple[str, ...]) -> str:
    return f"| {' | '.join(values)} |"


def run_stage(stage: str, quick: bool) -> tuple[list[Row], bool]:
    """The stage's rows, printed as they come, and whether it ended without an error."""
    rows = []
    with tempfile.TemporaryDirectory(prefix="xmr-benchmark-") as home:
        os.environ["XMR_HOME"] = home
        try:
            for row in importlib.import_module(f"benchmarks.{stage}").run(quick):
                click.echo(format_table_line(format_cells(stage, row)))
                rows.append(row)
        except StageSkipped as reason:
            click.echo(f"{stage} skipped: {reason}", err=True)
        except Exception:
            traceback.print_exc()
            return rows, False
    return rows, True


@click.command(help=f"Run these stages, or all of them: {', '.join(STAGES)}.")
@click.argument("stages", nargs=-1, type=click.Choice(STAGES), metavar="[STAGE]...")
@click.option("--quick", is_flag=True, help="Small inputs only: shows that a stage works.")
@click.option("--json", "json_file", type=click.Path(path_type=Path), help="Also write the figures here.")
def main(stages: tuple[str, ...], quick: bool, json_file: Path | None) -> None:
    for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):  # never load a real cluster or store
        os.environ.pop(name, None)
    environment.configure()
    click.echo(f"{describe_hardware()}\n\n{format_table_line(HEADER)}\n{'|---' * len(HEADER)}|")
    figures, failed = [], []
    for stage in stages or STAGES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            # A spawned process does not import a package's __main__, so the function is named in full.
            rows, succeeded = process.submit(
                importlib.import_module("benchmarks.__main__").run_stage, stage, quick
            ).result()
        figures += [{"stage": stage, **dataclasses.asdict(r), "ratio": r.ratio, "met": r.met} for r in rows]
        failed += [] if succeeded else [stage]
        if json_file:
            json_file.write_text(
                json.dumps({"hardware": describe_hardware(), "rows": figures}, indent=1, default=float)
            )
    if failed:
        raise click.ClickException(f"These stages failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
