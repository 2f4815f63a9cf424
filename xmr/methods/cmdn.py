"""CMDN: cross-media multiple deep networks (Peng et al., IJCAI 2016). Reconstructed.

Stage 1 trains the two halves of each tower's last hidden layer without labels: one reconstructs its own
modality, and the other feeds a joint code that reconstructs both. That multimodal autoencoder replaces the
paper's deep belief network. Stage 2 adds the embedding, from which a two-modality autoencoder reconstructs
both hidden layers and a classifier predicts the labels.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from xmr.methods.configs import (
    GENERIC_PAPER_RECIPE,
    TOWER_SEARCH_SPACE,
    NetworkConfig,
    Rate,
    Weight,
    Width,
    make_log_range,
)
from xmr.methods.registry import MethodSpec

if TYPE_CHECKING:
    from xmr.methods.base import Batch, Method
    from xmr.methods.statistics import TrainingStatistics
    from xmr.model.model import Linear


class CMDNConfig(NetworkConfig):
    first_stage: Rate = 0.2  # the fraction of the epochs, rounded up; never the last epoch
    joint_width: Width = 128
    reconstruction: Weight = 1.0  # of each of the three autoencoders
    logit_scale: Weight = 1.0  # of the label classifier, whose inputs have norm 1


def build_method(config: CMDNConfig, statistics: TrainingStatistics) -> Method:
    import torch
    from torch import Tensor, nn
    from torch.nn import functional

    from xmr.methods import base, losses
    from xmr.methods.towers import export_linear

    class CMDN(base.Method):
        def __init__(self) -> None:
            super().__init__(config, statistics)
            towers = self.image, self.text
            inter_width = sum(tower.hidden_width // 2 for tower in towers)
            self.intra_decoders = nn.ModuleList(
                nn.Linear((tower.hidden_width + 1) // 2, tower.input_width) for tower in towers
            )
            self.joint_encoder = nn.Linear(inter_width, config.joint_width)
            self.joint_decoder = nn.Linear(config.joint_width, sum(tower.input_width for tower in towers))
            self.bimodal_decoder = nn.Linear(self.output_width, sum(tower.hidden_width for tower in towers))
            self.classifier = nn.Linear(self.output_width, len(statistics.label_names))
            self.weights |= dict.fromkeys(("intra", "inter", "bimodal"), config.reconstruction) | {
                "labels": 1.0
            }
            self.second_stage_weights = self.weights

        def start_epoch(self, progress: float) -> None:
            assert config.epochs
            self.weights = self.second_stage_weights
            if config.reconstruction and progress < min(config.first_stage, 1 - 1.5 / config.epochs):
                self.weights = self.weights | {"bimodal": 0.0, "labels": 0.0, "label_head": 0.0}

        def compute_losses(self, batch: Batch, image: Tensor, text: Tensor) -> dict[str, Tensor]:
            inputs = batch.image.float(), batch.text.float()
            intra, inter = zip(*(hidden.tensor_split(2, dim=1) for hidden in batch.hidden), strict=True)
            intra_outputs = [decode(rows) for decode, rows in zip(self.intra_decoders, intra, strict=True)]
            joint_outputs = self.joint_decoder(self.joint_encoder(torch.cat(inter, dim=1)).sigmoid())
            features, hidden = torch.cat(inputs, dim=1), torch.cat(batch.hidden, dim=1).detach().float()
            embeddings = losses.normalize_rows(torch.cat([image, text]))
            logits = config.logit_scale * self.classifier(embeddings)
            return {
                "intra": functional.mse_loss(torch.cat(intra_outputs, dim=1).float(), features),
                "inter": functional.mse_loss(joint_outputs.float(), features),
                "bimodal": functional.mse_loss(self.bimodal_decoder(embeddings).float(), hidden.repeat(2, 1)),
                "labels": 2 * losses.compute_cross_entropy(logits, batch.labels.repeat(2, 1)),
            }

        def export_classifier(self) -> Linear:
            return export_linear(self.classifier)

    return CMDN()


SPEC = MethodSpec(
    CMDNConfig,
    build_method,
    recipes={"default": {}, "paper": GENERIC_PAPER_RECIPE | {"logit_scale": 4}},
    search_space=TOWER_SEARCH_SPACE | {"reconstruction": make_log_range(0.05, 5.0)},
)
