"""What stages share: result rows, timing, peak memory and the real data."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

XMR = (sys.executable, "-c", "from xmr.cli.app import main; main()")


class StageSkipped(Exception):
    """The stage cannot run on this machine."""


@dataclass(frozen=True)
class Row:
    """One figure, beside its baseline from the same run if it has one."""

    name: str
    unit: str
    value: float
    baseline: float | None = None
    against: str = ""  # what the baseline is
    lower_is_better: bool = False
    target: float | None = None  # the least ratio; without a baseline, the bound on `value` itself
    peak_mb: float | None = None
    note: str = ""

    @property
    def ratio(self) -> float | None:
        """How many times better than the baseline."""
        if self.baseline is None:
            return None
        return self.baseline / self.value if self.lower_is_better else self.value / self.baseline

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        if self.ratio is not None:
            return bool(self.ratio >= self.target)
        return bool(self.value <= self.target if self.lower_is_better else self.value >= self.target)


@dataclass
class Usage:
    seconds: float = 0.0
    peak_mb: float = 0.0


@contextlib.contextmanager
def measure_usage() -> Iterator[Usage]:
    """The block's wall time, and the peak memory of this process and its descendants together."""
    usage, done = Usage(), threading.Event()

    def sample_memory() -> None:
        while True:
            started = time.thread_time()
            usage.peak_mb = max(usage.peak_mb, _get_memory_mb())
            if done.wait(max(0.05, 50 * (time.thread_time() - started))):  # at most 2% of a core
                return

    sampler = threading.Thread(target=sample_memory, daemon=True)
    sampler.start()
    start = time.perf_counter()
    try:
        yield usage
    finally:
        usage.seconds = time.perf_counter() - start
        done.set()
        sampler.join()
        usage.peak_mb = max(usage.peak_mb, _get_memory_mb())


def _get_memory_mb() -> float:
    """Private memory, plus the largest mapping of files and shared memory, which processes have in common."""
    private, shared = 0, 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            private += memory.rss - getattr(memory, "shared", 0)
            shared = max(shared, getattr(memory, "shared", 0))
    return (private + shared) / 1e6


def measure_min_seconds(*functions: Callable[[], object], repeats: int = 3) -> list[float]:
    """Each function's minimum time. Runs are interleaved, so that background load affects all equally."""
    best = [float("inf")] * len(functions)
    for _ in range(repeats):
        for index, function in enumerate(functions):
            start = time.perf_counter()
            function()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def run_command(*command: object) -> str:
    """Run a command such as `*XMR, "list", "--json"` and return its standard output."""
    arguments = [str(argument) for argument in command]
    process = subprocess.run(arguments, capture_output=True, text=True, check=False)
    if process.returncode:
        raise RuntimeError(f"{' '.join(arguments)} failed:\n{process.stderr[-3000:]}")
    return process.stdout


def get_data_directory() -> Path:
    directory = os.environ.get("XMR_TEST_DATA")
    if not directory or not Path(directory).is_dir():
        raise StageSkipped("XMR_TEST_DATA does not name a directory of real data")
    return Path(directory).resolve()
