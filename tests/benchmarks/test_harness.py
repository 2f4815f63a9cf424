import sys

import pytest

from benchmarks.__main__ import STAGES, format_cells
from benchmarks.harness import Row, measure_usage, run_command


@pytest.mark.parametrize(
    ("row", "ratio", "verdict"),
    [
        (Row("", "items/s", 30, 10, target=2), "3.00x", "2x: met"),
        (Row("", "s", 30, 10, lower_is_better=True, target=2), "0.33x", "2x: **missed**"),
        (Row("", "MB", 2500, lower_is_better=True, target=2000), "", "at most 2,000 MB: **missed**"),
        (Row("", "", 0.97, target=0.95), "", "at least 0.95: met"),
        (Row("", "s", 1), "", ""),
    ],
)
def test_a_row_is_judged_in_the_right_direction(row, ratio, verdict):
    assert format_cells("stage", row)[4:6] == (ratio, verdict)


def test_stages_are_found_and_helpers_are_not():
    assert "encoding" in STAGES and not {"harness", "__main__"} & set(STAGES)


def test_peak_memory_counts_child_processes():
    with measure_usage() as idle:
        pass
    with measure_usage() as busy:
        run_command(sys.executable, "-c", "import time; block = b'x' * 400_000_000; time.sleep(1)")
    assert busy.peak_mb - idle.peak_mb > 300
