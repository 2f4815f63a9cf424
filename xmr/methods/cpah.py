"""CPAH: consistency-preserving adversarial hashing (Xie et al., TIP 2020). Reconstructed.

A learned mask splits each tower's output into a common part, which is the code, and a private part. The
common part must predict the labels and not the modality; the private part, the modality and not the labels.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from xmr.methods.configs import (
    GENERIC_PAPER_RECIPE,
    TOWER_SEARCH_SPACE,
    HashingConfig,
    Weight,
    Width,
    make_log_range,
)
from xmr.methods.registry import MethodSpec

if TYPE_CHECKING:
    from xmr.methods.base import Batch, Method
    from xmr.methods.statistics import TrainingStatistics
    from xmr.model.model import Linear


class CPAHConfig(HashingConfig):
    labels: Weight = 0.2
    modality: Weight = 0.1
    adversarial: Weight = 0.1  # scales both reversed gradients
    discriminator_width: Width = 64


def build_method(config: CPAHConfig, statistics: TrainingStatistics) -> Method:
    import torch
    from torch import Tensor, nn

    from xmr.methods import losses
    from xmr.methods.hashing import HashingMethod
    from xmr.methods.towers import build_mlp, export_linear

    class CPAH(HashingMethod):
        def __init__(self) -> None:
            super().__init__(config, statistics)
            width = self.output_width
            self.image.gate, self.text.gate = nn.Linear(width, width), nn.Linear(width, width)
            self.classifier = nn.Linear(width, len(statistics.label_names))
            self.discriminator = build_mlp(width, config.discriminator_width, 1)
            self.weights |= {"labels": config.labels, "modality": config.modality}

        def compute_losses(self, batch: Batch, image: Tensor, text: Tensor) -> dict[str, Tensor]:
            common = torch.cat([self.image.apply_gate(image), self.text.apply_gate(text)])
            private = losses.normalize_rows(torch.cat([image, text]) - common)
            common = losses.normalize_rows(common)
            reversed_common, reversed_private = (
                losses.reverse_gradient(part, config.adversarial) for part in (common, private)
            )
            logits = self.classifier(self.code_scale * torch.cat([common, reversed_private]))
            image, text = common.chunk(2)
            return self.compute_quantization(image, text) | {
                "pairwise": self.compute_likelihood(batch, (image, text), (image, image), (text, text)),
                "labels": self.compute_label_loss(batch, *logits.chunk(4)),
                "modality": losses.compute_modality_loss(self.discriminator(private))
                + losses.compute_modality_loss(self.discriminator(reversed_common)),
            }

        def export_classifier(self) -> Linear:
            return export_linear(self.classifier)

    return CPAH()


SPEC = MethodSpec(
    CPAHConfig,
    build_method,
    recipes={"default": {}, "paper": GENERIC_PAPER_RECIPE | {"likelihood_offset": False}},
    search_space=TOWER_SEARCH_SPACE
    | {"labels": make_log_range(0.02, 2.0), "code_scale": make_log_range(2, 32)},
)
