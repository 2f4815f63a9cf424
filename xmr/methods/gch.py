"""GCH: graph convolutional network hashing (Xu et al., IJCAI 2019). Reconstructed.

A label encoder gives teacher codes. Attention fuses both towers' codes, and a GCN over the batch, with
y y' as edges, turns the result into the target of both towers. The batch graph serves training only.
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


class GCHConfig(HashingConfig):
    encoder_width: Width = 128  # the hidden layer of the label encoder
    labels: Weight = 0.1  # of label prediction from the teacher codes and the targets
    graph: Weight = 0.2  # of the distance to the target


def build_method(config: GCHConfig, statistics: TrainingStatistics) -> Method:
    import torch
    from torch import Tensor, nn

    from xmr.methods import losses
    from xmr.methods.hashing import HashingMethod
    from xmr.methods.towers import build_mlp

    class GCH(HashingMethod):
        def __init__(self) -> None:
            super().__init__(config, statistics)
            width, label_count = self.output_width, len(statistics.label_names)
            self.label_encoder = build_mlp(label_count, config.encoder_width, width)
            self.attention = nn.Linear(width, 1, bias=False)
            self.graph_layers = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
            self.classifier = nn.Linear(width, label_count)
            self.weights |= {"labels": config.labels, "graph": config.graph}

        def compute_targets(self, batch: Batch, image: Tensor, text: Tensor) -> Tensor:
            """unit(A relu(A F W1) W2), for the fused codes F and A = D^-1/2 y y' D^-1/2."""
            codes = torch.stack([image, text])
            fused = (self.attention(codes).softmax(dim=0) * codes).sum(dim=0)
            all_labels = batch.all_gather(batch.labels)
            totals = all_labels.sum(dim=0)
            rows, columns = (
                y * (y * totals).sum(1, True).clamp(min=1).rsqrt() for y in (batch.labels, all_labels)
            )
            adjacency = rows @ columns.T
            hidden = self.graph_layers[0](adjacency @ batch.all_gather(fused)).float().relu()
            return losses.normalize_rows(self.graph_layers[1](adjacency @ batch.all_gather(hidden)))

        def compute_losses(self, batch: Batch, image: Tensor, text: Tensor) -> dict[str, Tensor]:
            image, text = losses.normalize_rows(image), losses.normalize_rows(text)
            teacher = losses.normalize_rows(self.label_encoder(batch.labels))
            targets = self.compute_targets(batch, image, text)
            # With a gradient through `targets`, this term would be minimal for constant codes.
            distances = losses.compute_distance(torch.cat([image, text]), targets.detach().repeat(2, 1))
            logits = (self.classifier(self.code_scale * codes) for codes in (teacher, targets))
            return self.compute_quantization(image, text, teacher) | {
                "pairwise": self.compute_likelihood(
                    batch, (teacher, teacher), (image, teacher), (text, teacher)
                ),
                "labels": self.compute_label_loss(batch, *logits),
                "graph": 2 * (distances * losses.get_label_mask(batch.labels).repeat(2)).mean(),
            }

    return GCH()


SPEC = MethodSpec(
    GCHConfig,
    build_method,
    recipes={"default": {}, "paper": GENERIC_PAPER_RECIPE | {"likelihood_offset": False}},
    search_space=TOWER_SEARCH_SPACE
    | {"graph": make_log_range(0.02, 2.0), "code_scale": make_log_range(2, 32)},
)
