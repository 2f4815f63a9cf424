"""AdamW on PyTorch's functional API.

Constructing a `torch.optim` optimizer imports `torch._dynamo`, which takes over a second of a small training.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw


class FusedAdamW:
    def __init__(self, parameters: Sequence[Tensor], weight_decay: float) -> None:
        self.parameters, self.weight_decay = parameters, weight_decay
        self.state = {
            "exp_avg": [torch.zeros_like(parameter) for parameter in parameters],
            "exp_avg_sq": [torch.zeros_like(parameter) for parameter in parameters],
            "step": [parameter.new_zeros(()) for parameter in parameters],
        }

    @torch.no_grad()
    def apply_gradients(self, lr: float) -> None:
        """A parameter without a gradient is left unchanged, like its state."""
        rows = zip(self.parameters, *self.state.values(), strict=True)
        active = [
            (parameter, parameter.grad, *state) for parameter, *state in rows if parameter.grad is not None
        ]
        if active:
            parameters, gradients, means, squares, steps = map(list, zip(*active, strict=True))
            adamw(
                parameters, gradients, means, squares, [], steps, fused=True, amsgrad=False, maximize=False,
                lr=lr, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=self.weight_decay,
            )  # fmt: skip

    def get_tensors(self) -> dict[str, Tensor]:
        """The state by name. Writing to these tensors restores it."""
        return {f"{name}{i}": value for name, values in self.state.items() for i, value in enumerate(values)}
