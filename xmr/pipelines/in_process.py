"""Training inside a Ray task or trial, which keeps its process and its features for the next one."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch

from xmr.data.dataset import Dataset
from xmr.methods.configs import Config
from xmr.pipelines.runtime import WorkerResources
from xmr.training.data import TrainingData
from xmr.training.loop import fit
from xmr.training.result import TrainingResult

_cached_data: dict[tuple[Any, ...], TrainingData] = {}


def train_in_process(
    dataset: Dataset, config: Config, resources: WorkerResources, on_epoch: Callable[..., None] | None = None
) -> TrainingResult:
    torch.set_num_threads(resources.cpus)
    key = (dataset.directory, config.keep, resources.device)
    if key not in _cached_data:
        _cached_data.clear()
        local_task_count = min(resources.capacity, os.cpu_count() or 1)  # they share the node's memory
        _cached_data[key] = TrainingData.load(dataset, config, resources.device, local_task_count)
    return fit(config, _cached_data[key], resources.device, on_epoch=on_epoch)
