"""What each Ray Train worker runs."""

from __future__ import annotations

from pathlib import Path

import ray.train
import ray.train.torch
import torch

from xmr.pipelines.job import TrainingJob, run_job
from xmr.training.result import TrainingResult


def train_on_worker(job: TrainingJob, threads: int, store_file: Path | None) -> TrainingResult | None:
    """With `store_file`, the workers are on one node and rendezvous through that file instead of a port."""
    context, device = ray.train.get_context(), ray.train.torch.get_device()
    rank, world_size = context.get_world_rank(), context.get_world_size()
    torch.set_num_threads(threads)
    if store_file:
        torch.distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=torch.distributed.FileStore(str(store_file), world_size),
            rank=rank,
            world_size=world_size,
        )
    result = run_job(job, str(device), rank, context.get_local_world_size())
    return result if rank == 0 else None
