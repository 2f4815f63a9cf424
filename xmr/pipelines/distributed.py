"""One training job on Ray Train: request its workers, and restart it from its checkpoint if one dies."""

from __future__ import annotations

import errno
import functools
import logging
import tempfile
import time
from pathlib import Path
from typing import Any

import ray.train
import ray.train.torch
from ray.train.backend import Backend

from xmr.core.errors import RunError, UserError
from xmr.core.progress import print_status
from xmr.pipelines import runtime
from xmr.pipelines.job import StopRequested, TrainingJob
from xmr.pipelines.train_worker import train_on_worker
from xmr.training.result import TrainingResult

MAX_RESTARTS = 3
PERMANENT_ERRORS = (UserError, RunError, StopRequested)


class _FileStoreBackend(Backend):
    share_cuda_visible_devices = True  # NCCL needs it


class _FileStoreConfig(ray.train.torch.TorchConfig):
    """Leaves the process group to `train_on_worker`: Train's TCP store listens on all interfaces."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileStoreBackend


def fit_on_cluster(job: TrainingJob, resources: runtime.WorkerResources | None = None) -> TrainingResult:
    """Without `resources`, each attempt sizes its workers for the cluster as it then is.

    Train's `FailureConfig` would request the same resources again, which a cluster that lost a node may
    lack, and would repeat permanent failures, such as a non-finite loss or a full disk.
    """
    failure_count = 0
    while True:
        try:
            return _run_attempt(job, resources or runtime.get_worker_resources(job.workers))
        except ray.train.WorkerGroupError as error:
            # When one worker fails, the others lose their connection to it. Prefer the original error.
            causes: list[Exception] = list(error.worker_failures.values()) or [error]
            cause = next((c for c in causes if isinstance(c, (*PERMANENT_ERRORS, OSError))), causes[0])
        except ray.train.ControllerError as error:
            cause = error.controller_failure
        if isinstance(cause, PERMANENT_ERRORS) or getattr(cause, "errno", None) == errno.ENOSPC:
            raise cause
        failure_count += 1
        reason = f"{type(cause).__name__}: {str(cause).strip().partition('\n')[0]}"
        if failure_count > MAX_RESTARTS:
            raise RunError(f"Training failed {failure_count} times, last with {reason}") from cause
        print_status(f"A worker failed ({reason[:120]}). Resuming from the last checkpoint.")


def _run_attempt(job: TrainingJob, resources: runtime.WorkerResources) -> TrainingResult:
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    runtime.wait_until_available(job.workers, resources.cpus, resources.gpus)
    train: Any = ray.train  # its annotations describe the previous version of Train
    storage = job.directory / "ray"
    with tempfile.TemporaryDirectory() as directory:
        store_file = Path(directory, "rendezvous") if runtime.is_private_cluster() else None
        trainer = train.torch.TorchTrainer(
            functools.partial(train_on_worker, job, resources.cpus, store_file),
            torch_config=_FileStoreConfig() if store_file else None,
            scaling_config=train.ScalingConfig(
                num_workers=job.workers, use_gpu=bool(resources.gpus), resources_per_worker=resources.bundle
            ),
            run_config=train.RunConfig(
                name=f"xmr-{time.time_ns()}",
                storage_path=storage.path,
                storage_filesystem=storage.filesystem,
                failure_config=train.FailureConfig(controller_failure_limit=0),
            ),
        )
        try:
            with runtime.preserve_signal_handlers():
                result: TrainingResult = trainer.fit().return_value
        except SystemExit:  # Train handles Ctrl-C by exiting with status 0
            raise KeyboardInterrupt from None
    return result
