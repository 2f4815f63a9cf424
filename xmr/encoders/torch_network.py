"""Runs a PyTorch module on NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from xmr.encoders.base import Inputs, Network


class ModelAdapter(torch.nn.Module):
    """Gives a library's model the interface of a backbone: `forward_function(model, **inputs)`."""

    def __init__(self, model: torch.nn.Module, forward_function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.model, self._forward_function = model, forward_function

    def forward(self, **inputs: Any) -> torch.Tensor:
        return self._forward_function(self.model, **inputs)


def limit_threads(threads: int) -> None:
    if threads < torch.get_num_threads():
        torch.set_num_threads(threads)


def create_forward(module: torch.nn.Module, device: str, precision: str) -> Callable[[Inputs], torch.Tensor]:
    """Return a function from arrays to [batch, dimension] float32 on `device`. `module` is moved in place."""
    dtype = getattr(torch, precision)
    module.eval().requires_grad_(False).to(device, dtype)

    def convert_input(array: np.ndarray) -> Any:
        if array.dtype == object:  # for a library that does its own preprocessing
            return list(array)
        tensor = torch.from_numpy(array).to(
            device, dtype if array.dtype.kind == "f" else None, non_blocking=True
        )
        is_image_batch = tensor.ndim == 4 and tensor.is_floating_point()
        return tensor.contiguous(memory_format=torch.channels_last) if is_image_batch else tensor

    @torch.inference_mode()
    def run_forward(inputs: Inputs) -> torch.Tensor:
        return module(**{name: convert_input(array) for name, array in inputs.items()}).float()

    return run_forward


def create_torch_network(module: torch.nn.Module, device: str = "cpu", precision: str = "float32") -> Network:
    run_forward = create_forward(module, device, precision)
    return lambda inputs: np.asarray(run_forward(inputs).cpu().numpy())
