"""The mutable state of training, and its checkpoint.

The learning rate follows from the fraction of the run that is done. Each epoch seeds its shuffle and its
dropout from (seed, epoch, rank). So the epoch number is the schedule's state and the random state too.
"""

from __future__ import annotations

import copy
import json
import math
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.methods.base import Method
from xmr.methods.configs import NetworkConfig
from xmr.training.optimizer import FusedAdamW
from xmr.training.result import EpochMetrics

WARMUP_FRACTION = 0.1  # the fraction of a one-cycle run in which the rate rises


class TrainingState:
    def __init__(self, method: Method, config: NetworkConfig) -> None:
        self.method, self.config = method, config
        self.averaged = copy.deepcopy(method) if config.averaging else method
        self.steps = 0
        self.history: list[EpochMetrics] = []
        self.best_epoch = 0
        self.best: dict[str, Tensor] = {}

        schedules = {
            p: (rate, interval)
            for module, rate, interval in method.get_schedules()
            for p in module.parameters()
        }
        groups: dict[tuple[float, int], list[Tensor]] = {}
        for parameter in method.parameters():
            if parameter.requires_grad:
                groups.setdefault(schedules.get(parameter, (1.0, 1)), []).append(parameter)
        # By the factor on `lr` and the steps between updates.
        self.optimizers = {key: FusedAdamW(group, config.weight_decay) for key, group in groups.items()}
        self._averages: list[Tensor] = list(self.averaged.parameters())
        self._current: list[Tensor] = list(method.parameters())

    def get_learning_rate(self, progress: float) -> float:
        if self.config.schedule == "constant":
            return self.config.lr
        if progress < WARMUP_FRACTION:
            return self.config.lr * progress / WARMUP_FRACTION
        angle = math.pi * (progress - WARMUP_FRACTION) / (1 - WARMUP_FRACTION)
        return self.config.lr * (1 + math.cos(angle)) / 2

    def apply_step(self, progress: float, step_fraction: float) -> None:
        """Apply the gradients of a batch that is `step_fraction` of the run, centred at `progress`."""
        self.steps += 1
        for (rate, interval), optimizer in self.optimizers.items():
            if self.steps % interval == 0:
                optimizer.apply_gradients(rate * self.get_learning_rate(progress))
        for parameter in self._current:
            parameter.grad = None
        if self.config.averaging:
            # The span starts short, so that the initial weights decay quickly.
            span = max(min(self.config.averaging, progress / 4), step_fraction)
            with torch.no_grad():
                torch._foreach_lerp_(self._averages, self._current, step_fraction / span)

    def end_epoch(self, record: EpochMetrics) -> None:
        self.history.append(record)
        if self.config.keep == "last" or "val/score" not in record:
            self.best_epoch = len(self.history)
        elif not self.best or record["val/score"] >= self.history[self.best_epoch - 1]["val/score"]:
            self.best_epoch = len(self.history)
            self.best = {name: value.clone() for name, value in self.averaged.state_dict().items()}

    def load_best_method(self) -> Method:
        """The method with the weights of `best_epoch`. Training cannot continue afterwards."""
        if self.best:
            self.averaged.load_state_dict(self.best)
        return self.averaged.eval()

    def save(self, directory: Path) -> None:
        parts = {"method": self.method.state_dict(), "best": self.best}
        if self.config.averaging:
            parts["averaged"] = self.averaged.state_dict()
        parts |= {f"optimizer{i}": each.get_tensors() for i, each in enumerate(self.optimizers.values())}
        tensors = {  # copies, because safetensors refuses layers that two towers share
            f"{part}/{name}": value.to("cpu", copy=True).contiguous()
            for part, values in parts.items()
            for name, value in values.items()
        }
        progress = {"steps": self.steps, "history": self.history, "best_epoch": self.best_epoch}
        metadata = {"progress": json.dumps(progress), "config": self.config.model_dump_json()}
        (Location.of(directory) / "state.safetensors").write_bytes(safetensors.torch.save(tensors, metadata))

    def restore(self, directory: Path) -> None:
        parts: dict[str, dict[str, Tensor]] = {}
        with safetensors.safe_open(directory / "state.safetensors", "pt") as file:
            metadata = file.metadata()
            for key in file.keys():  # noqa: SIM118 - not a dict
                part, _, name = key.partition("/")
                parts.setdefault(part, {})[name] = file.get_tensor(key).clone()
        if metadata["config"] != self.config.model_dump_json():
            raise UserError(f"The checkpoint in {directory} belongs to a run with other settings.")
        self.method.load_state_dict(parts.pop("method"))
        if self.config.averaging:
            self.averaged.load_state_dict(parts.pop("averaged"))
        self.best = parts.pop("best", {})
        for index, optimizer in enumerate(self.optimizers.values()):
            for name, tensor in optimizer.get_tensors().items():
                tensor.copy_(parts[f"optimizer{index}"][name])
        progress = json.loads(metadata["progress"])
        self.steps, self.history, self.best_epoch = (
            progress["steps"],
            progress["history"],
            progress["best_epoch"],
        )
