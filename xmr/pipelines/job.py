"""One training job: its checkpoint, its progress file, and the function that each of its workers runs.

Nothing here needs Ray, so a small job runs the same code in the command's own process.
"""

from __future__ import annotations

import contextlib
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from xmr.core.errors import RunError
from xmr.core.storage import Location
from xmr.data.dataset import Dataset
from xmr.methods.configs import Config

if TYPE_CHECKING:
    from xmr.training.result import EpochMetrics, TrainingResult

PROGRESS_INTERVAL_SECONDS = 0.25
MIN_CHECKPOINT_INTERVAL_SECONDS = 1.0
MAX_CHECKPOINT_TIME_FRACTION = 0.02


class StopRequested(Exception):
    """`request_stop` was called for the job."""


@dataclass(frozen=True)
class TrainingJob:
    dataset: Dataset
    config: Config
    workers: int
    directory: Location

    @property
    def checkpoint_file(self) -> Location:
        # Ray Train rewrites its own list of checkpoints in place, so a kill or a full disk
        # at that moment would make the run unable to resume. This file is replaced atomically.
        return self.directory / "checkpoint.tar"

    @property
    def progress_file(self) -> Location:
        return self.directory / "progress.json"

    @property
    def is_stop_requested(self) -> bool:
        return (self.directory / "stop").exists()


def request_stop(directory: Location) -> None:
    """Make the job in `directory` raise `StopRequested` after its next epoch."""
    (directory / "stop").write_bytes(b"")


def run_job(job: TrainingJob, device: str, rank: int = 0, local_world_size: int = 1) -> TrainingResult:
    """Train from the job's checkpoint, if it has one. Only rank 0 writes checkpoints and progress."""
    # Imported here, so that a sweep's driver starts without PyTorch.
    from xmr.training.data import TrainingData
    from xmr.training.loop import fit

    data = TrainingData.load(job.dataset, job.config, device, local_world_size)
    with _extract_checkpoint(job.checkpoint_file) as checkpoint:
        return fit(job.config, data, device, checkpoint, _EpochWriter(job) if rank == 0 else None)


@contextlib.contextmanager
def watch_progress(job: TrainingJob, on_progress: Callable[[list[EpochMetrics]], None]) -> Iterator[None]:
    """During the block, call `on_progress` in another thread with the current attempt's epoch records."""
    is_finished = threading.Event()

    def poll_records() -> None:
        previous: list[EpochMetrics] = []
        while not is_finished.wait(PROGRESS_INTERVAL_SECONDS):
            # No epoch has ended yet, or a store is down: neither must stop the training.
            with contextlib.suppress(OSError, RunError):
                if (records := job.progress_file.read_json()) != previous:
                    on_progress(previous := records)

    thread = threading.Thread(target=poll_records, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_finished.set()
        thread.join(timeout=30)


class _EpochWriter:
    """Writes progress and checkpoints by elapsed time, since an epoch may take a millisecond or an hour."""

    def __init__(self, job: TrainingJob) -> None:
        self.job = job
        self.records: list[EpochMetrics] = []
        self.next_progress_time = self.next_checkpoint_time = 0.0

    def __call__(self, record: EpochMetrics, save_state: Callable[[Path], None]) -> None:
        self.records.append(record)
        if (now := time.monotonic()) >= self.next_checkpoint_time:
            with tempfile.TemporaryDirectory() as directory:
                save_state(Path(directory))
                with self.job.checkpoint_file.create() as file, tarfile.open(fileobj=file, mode="w") as tar:
                    tar.add(directory, ".")
            interval = (time.monotonic() - now) / MAX_CHECKPOINT_TIME_FRACTION
            self.next_checkpoint_time = now + max(MIN_CHECKPOINT_INTERVAL_SECONDS, interval)
        if now >= self.next_progress_time:
            self.next_progress_time = now + PROGRESS_INTERVAL_SECONDS
            self.job.progress_file.write_json(self.records)
            if self.job.is_stop_requested:
                raise StopRequested


@contextlib.contextmanager
def _extract_checkpoint(checkpoint_file: Location) -> Iterator[Path | None]:
    if not checkpoint_file.exists():
        yield None
        return
    with tempfile.TemporaryDirectory() as directory:
        with checkpoint_file.open() as file, tarfile.open(fileobj=file, mode="r|") as tar:
            tar.extractall(directory, filter="data")
        yield Path(directory)
