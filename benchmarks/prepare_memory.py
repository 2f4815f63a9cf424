"""`xmr prepare` on ready features: peak memory as rows grow, and time beside a script that loads them all."""

from __future__ import annotations

import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import XMR, Row, Usage, get_data_directory, measure_usage, run_command
from xmr.core import workspace

IMAGE_WIDTH = 4096
BLOCK_ROWS = 1000

# It checks, hashes and splits nothing.
LOAD_ALL = """
import sys, numpy as np, pyarrow as pa, pyarrow.parquet as pq
arrays = np.load(sys.argv[1])
def column(matrix): return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])
table = pa.table({key: column(arrays[key]) for key in ("image", "text", "labels")})
pq.write_table(table, sys.argv[2], row_group_size=2048, use_dictionary=False, write_statistics=False)
"""


def run(quick: bool) -> Iterator[Row]:
    small, large = (2000, 20_000) if quick else (20_000, 200_000)
    usage: dict[int, Usage] = {}
    for rows in (small, large):
        with tempfile.TemporaryDirectory() as directory:
            source = _write_features(Path(directory) / "features.npz", rows)
            with measure_usage() as usage[rows]:
                run_command(*XMR, "prepare", source, "--name", "memory")
            shutil.rmtree(workspace.get_dataset_directory("memory").path)
            if rows == small:  # at the larger size the script needs many gigabytes
                with measure_usage() as script:
                    run_command(sys.executable, "-c", LOAD_ALL, source, Path(directory) / "all.parquet")
    for rows, used in usage.items():
        yield Row(
            f"Prepare {rows:,} rows of ready {IMAGE_WIDTH:,}-d features",
            "s",
            used.seconds,
            baseline=script.seconds if rows == small else None,
            against=f"np.load and one Parquet file, in {script.peak_mb:,.0f} MB" if rows == small else "",
            lower_is_better=True,
            peak_mb=used.peak_mb,
            note="synthesized from the movies features and labels",
        )
    growth = usage[large].peak_mb / usage[small].peak_mb
    yield Row("Prepare: peak memory at ten times the rows", "times", growth, lower_is_better=True, target=1.2)


def _write_features(file: Path, rows: int) -> Path:
    """Real rows repeated, with the image features tiled to VGG-19's width and scaled so that all differ."""
    real = dict(np.load(get_data_directory() / "features/movies.npz"))
    with zipfile.ZipFile(file, "w") as archive:
        for key in ("image", "text", "labels"):
            width = IMAGE_WIDTH if key == "image" else real[key].shape[1]
            header = {"descr": real[key].dtype.str, "fortran_order": False, "shape": (rows, width)}
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for start in range(0, rows, BLOCK_ROWS):
                    numbers = np.arange(start, start + BLOCK_ROWS)
                    block = real[key][numbers % len(real[key])]
                    if key == "image":
                        block = block.take(np.arange(width), axis=1, mode="wrap")
                        block *= 1 + numbers[:, None] / rows
                    member.write(block.tobytes())
    return file
