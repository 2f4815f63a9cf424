"""Work that can be interrupted: the same command, run again, finds its directory and its MLflow run."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from filelock import FileLock, Timeout

from xmr.core import locks, workspace
from xmr.core.errors import RunError
from xmr.core.progress import print_status
from xmr.core.storage import Location
from xmr.data.dataset import Dataset
from xmr.tracking import Run


@dataclass(frozen=True)
class ResumableRun:
    directory: Location  # deleted when the work succeeds
    run: Run


@contextlib.contextmanager
def open_resumable_run(
    command: str, name: str, dataset: Dataset, settings: Any, queries: Location | None = None
) -> Iterator[ResumableRun]:
    """Another `dataset`, `settings` or content of `queries` gets a new directory, and resumes nothing."""
    identity = [metadata.version("xmr"), command, name, dataset.manifest.name, dataset.manifest.fingerprint]
    identity += [settings, _hash_file(queries) if queries else ""]
    key = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:20]
    with locks.protect_from_prune(dataset.manifest.name), _lock_run_directory(key) as directory:
        run_file = directory / "run.json"
        if run_file.exists() and (run := Run(run_file.read_json()["run_id"])).exists():
            print_status("Continuing an unfinished run with the same settings")
            run.set_status("RUNNING")
        else:
            run = Run.start(f"{name} {command}", dataset.manifest, command)
            run_file.write_json({"run_id": run.id})
        with record_run_status(run), run.log_system_metrics():
            yield ResumableRun(directory, run)
        directory.delete()


@contextlib.contextmanager
def record_run_status(run: Run) -> Iterator[None]:
    """Record how the block ended as the run's status."""
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(RunError):  # MLflow itself may be what failed
            run.set_status("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
        raise
    run.set_status("FINISHED")


def _hash_file(file: Location) -> str:
    with file.open() as reader:
        return hashlib.file_digest(reader, "sha256").hexdigest()


@contextlib.contextmanager
def _lock_run_directory(key: str) -> Iterator[Location]:
    # Concurrent equal commands get one directory each. The OS releases the lock of a killed process.
    for index in itertools.count():
        lock = FileLock(workspace.get_local_directory() / "locks" / f"{key}-{index}", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            continue
        try:
            yield workspace.get_home() / "runs" / f"{key}-{index}"
        finally:
            lock.release()
        return
