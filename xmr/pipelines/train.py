"""`xmr train`: from a prepared dataset to a registered model."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from xmr.core import environment, progress
from xmr.core.errors import RunError, UserError
from xmr.core.storage import Location
from xmr.data.dataset import Dataset
from xmr.methods.configs import Config
from xmr.pipelines.job import TrainingJob, run_job, watch_progress
from xmr.pipelines.release import release_model
from xmr.pipelines.resumable_run import ResumableRun, open_resumable_run
from xmr.training.result import EpochMetrics, TrainingResult

# Above this, Ray's start-up is a small fraction of the run, and it restarts a worker that runs out of memory.
MAX_IN_PROCESS_ITEMS = 50_000
EPOCH_LOG_INTERVAL_SECONDS = 5

JobRunner = Callable[[TrainingJob], TrainingResult]


def train(
    dataset: Dataset, config: Config, name: str, workers: int = 1, queries: Location | None = None
) -> dict[str, Any]:
    start_time = time.monotonic()
    settings = config.model_dump(mode="json") | {"workers": workers}
    with (
        _open_job_runner(dataset, workers) as runner,
        open_resumable_run("train", name, dataset, settings, queries) as resumable,
    ):
        resumable.run.log_params(settings)
        fitted = _fit_or_load(TrainingJob(dataset, config, workers, resumable.directory), runner, resumable)
        try:
            result = release_model(name, dataset, config, fitted, resumable.run, queries)
        except (RunError, OSError) as error:
            raise RunError(
                f"{error}\nThe finished training is kept. The same command registers it."
            ) from error
    result["seconds"]["total"] = time.monotonic() - start_time
    return result


@contextlib.contextmanager
def _open_job_runner(dataset: Dataset, workers: int) -> Iterator[JobRunner]:
    is_small = dataset.manifest.pair_counts["train"] <= MAX_IN_PROCESS_ITEMS
    if workers == 1 and is_small and environment.uses_local_ray():
        yield _run_in_process
        return
    progress.print_status("Connecting to Ray")
    from xmr.pipelines import runtime
    from xmr.pipelines.distributed import fit_on_cluster

    with runtime.connect_to_ray():
        runtime.get_worker_resources(workers)  # fails for too many workers before a run is recorded
        runtime.require_shared_storage()
        yield fit_on_cluster


def _run_in_process(job: TrainingJob) -> TrainingResult:
    device = environment.get_requested_device() or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError("XMR_DEVICE=cuda is set, but PyTorch finds no GPU on this machine.")
    threads = torch.get_num_threads()
    torch.set_num_threads(min(threads, environment.MAX_TRAINING_THREADS))
    try:
        return run_job(job, device)
    finally:
        torch.set_num_threads(threads)


def _fit_or_load(job: TrainingJob, runner: JobRunner, resumable: ResumableRun) -> TrainingResult:
    """The result is stored before any later step can fail, so that a retry does not train again."""
    result_directory = resumable.directory / "fitted"
    if (result_directory / "training.json").exists():
        return TrainingResult.load(result_directory)
    epoch_count = job.config.epochs or 1
    next_log_time = time.monotonic() + EPOCH_LOG_INTERVAL_SECONDS
    with progress.show_progress(f"Training {job.config.method}", epoch_count) as update_progress:

        def show_records(records: list[EpochMetrics]) -> None:
            nonlocal next_log_time
            last = records[-1]
            score = f", validation {last['val/score']:.3f}" if "val/score" in last else ""
            update_progress(int(last["epoch"]), f"loss {last['loss']:.3f}{score}")
            if time.monotonic() > next_log_time:
                next_log_time = time.monotonic() + EPOCH_LOG_INTERVAL_SECONDS
                resumable.run.log_epochs(records)

        update_progress(0, "starting")
        with watch_progress(job, show_records):
            fitted = runner(job)
        update_progress(epoch_count, f"best epoch {fitted.best_epoch}")
    fitted.save(result_directory)
    resumable.run.log_epochs(fitted.history)
    return fitted
