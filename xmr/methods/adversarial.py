"""What the adversarial methods share: a label classifier, and a discriminator of the modalities."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from xmr.methods import losses
from xmr.methods.base import Batch, Method
from xmr.methods.configs import AdversarialConfig
from xmr.methods.statistics import TrainingStatistics
from xmr.methods.towers import build_mlp, export_linear
from xmr.model.model import Linear


class AdversarialMethod(Method):
    """The towers take `k` ascent steps on the discriminator's loss for each of its descent steps."""

    def __init__(self, config: AdversarialConfig, statistics: TrainingStatistics) -> None:
        super().__init__(config, statistics)
        self.config, width = config, config.discriminator_width
        self.classifier = nn.Linear(self.output_width, len(statistics.label_names))
        nn.init.orthogonal_(self.classifier.weight)
        self.discriminator = build_mlp(self.output_width, width, width, 1)
        self.weights |= {"L_imd": 1.0, "L_adv": 1.0}

    def get_schedules(self) -> list[tuple[nn.Module, float, int]]:
        return [(self.discriminator, self.config.discriminator_rate, self.config.k)]

    def export_classifier(self) -> Linear:
        return export_linear(self.classifier)

    def compute_shared_losses(self, batch: Batch, image: Tensor, text: Tensor) -> dict[str, Tensor]:
        """L_imd and L_adv, each summed over both modalities' unit embeddings."""
        embeddings = torch.cat([image, text])
        logits = self.config.logit_scale * self.classifier(embeddings)
        modality_logits = self.discriminator(losses.reverse_gradient(embeddings, self.config.adversarial))
        return {
            "L_imd": 2 * losses.compute_cross_entropy(logits, batch.labels.repeat(2, 1)),
            "L_adv": losses.compute_modality_loss(modality_logits),
        }
