"""The networks that map one modality's features to the common space."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from xmr.model import model

FULL_NOISE_WIDTH = 768  # narrower features are less redundant, so they get less noise
CACHED_ROWS = 128
BYTE_DEVIATION = 256 / 12**0.5


def convert_to_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy().copy()


def export_linear(layer: nn.Linear) -> model.Linear:
    return model.Linear(weight=convert_to_array(layer.weight.T), bias=convert_to_array(layer.bias))


def draw_random_bytes(like: Tensor) -> Tensor:
    """Uniform uint8 values, eight from each draw. On CPUs, a draw for each took a third of a step."""
    words = torch.empty(like.numel() // 8 + 1, dtype=torch.int64, device=like.device).random_(-(2**63), None)
    return words.view(torch.uint8)[: like.numel()].view(like.shape)


def build_mlp(*widths: int) -> nn.Sequential:
    """Linear layers of these widths, from input to output, with ReLU between them."""
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Tower(nn.Module):
    """Scaling, hidden layers with ReLU and dropout, a linear output, and optionally a sigmoid gate on it."""

    gain: Tensor
    shift: Tensor

    def __init__(self, scaler: model.Scaler | None, widths: Sequence[int], dropout: float, noise: float):
        super().__init__()
        self.scaler, self.dropout = scaler, dropout
        self.noise = noise * min(widths[0] / FULL_NOISE_WIDTH, 1) ** 0.25
        if scaler:
            self.register_buffer("gain", torch.tensor(1 / scaler.scale), persistent=False)
            self.register_buffer("shift", torch.tensor(-scaler.mean / scaler.scale), persistent=False)
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(widths))
        self.gate: nn.Linear | None = None
        self.input_width, self.hidden_width = widths[0], widths[-2]

    def prepare_inputs(self, features: Tensor) -> Tensor:
        device = features.device.type
        dtype = torch.bfloat16 if torch.is_autocast_enabled(device) else features.dtype
        # On CPUs, a few rows at a time stay in the cache through all the passes.
        parts = features.split(CACHED_ROWS) if device == "cpu" else [features]
        return torch.cat([self._scale_and_perturb(part).to(dtype) for part in parts])

    def _scale_and_perturb(self, features: Tensor) -> Tensor:
        if self.scaler:
            if self.scaler.root:
                features = features.clamp(min=1e-30).sqrt_()  # the root of exactly 0 takes a slow path
            features = torch.addcmul(self.shift, features, self.gain)
            if self.scaler.limit is not None:
                features = features.clamp_(-self.scaler.limit, self.scaler.limit)
        if self.training and self.noise:
            step = self.noise / BYTE_DEVIATION
            features = draw_random_bytes(features).float().sub_(127.5).mul_(step).add_(features)
        return features

    def compute_hidden(self, inputs: Tensor, depth: int = -1) -> Tensor:
        for layer in list(self.layers)[:depth]:
            inputs = layer(inputs).relu_()
            if self.training and (dropped := int(256 * self.dropout)):
                keep_mask = draw_random_bytes(inputs).ge_(dropped).to(inputs.dtype)
                inputs = inputs * keep_mask.mul_(256 / (256 - dropped))
        return inputs

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The scaled inputs, the last hidden layer and the output before the gate."""
        inputs = self.prepare_inputs(features)
        hidden = self.compute_hidden(inputs)
        return inputs, hidden, self.layers[-1](hidden)

    def apply_gate(self, output: Tensor) -> Tensor:
        """The embedding, before normalization."""
        return output * self.gate(output).sigmoid() if self.gate else output

    def export_projector(self) -> model.ModalityProjector:
        layers = [export_linear(layer) for layer in self.layers if isinstance(layer, nn.Linear)]
        gate = export_linear(self.gate) if self.gate else None
        return model.ModalityProjector(scaler=self.scaler, tower=layers, gate=gate)
