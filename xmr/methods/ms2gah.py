"""MS2GAH: multi-label semantic supervised graph attention hashing. Reconstructed.

Duan et al., Pattern Recognition 2022. Multi-head attention over the batch aggregates the codes of items that
share a label, and a multi-label encoder supervises both towers. The batch graph serves training only.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from xmr.methods.configs import (
    GENERIC_PAPER_RECIPE,
    TOWER_SEARCH_SPACE,
    HashingConfig,
    Size,
    Weight,
    Width,
    make_log_range,
)
from xmr.methods.registry import MethodSpec

if TYPE_CHECKING:
    from xmr.methods.base import Batch, Method
    from xmr.methods.statistics import TrainingStatistics


class MS2GAHConfig(HashingConfig):
    encoder_width: Width = 128  # the hidden layer of the label encoder
    attention_heads: Size = 4
    attention_width: Width = 32  # of each head
    labels: Weight = 0.1  # of label prediction from the teacher codes and the attention outputs
    teacher: Weight = 0.2  # of the distance to the teacher code


def build_method(config: MS2GAHConfig, statistics: TrainingStatistics) -> Method:
    import torch
    from torch import Tensor, nn
    from torch.nn import functional

    from xmr.methods import losses
    from xmr.methods.hashing import HashingMethod
    from xmr.methods.towers import build_mlp

    class MS2GAH(HashingMethod):
        def __init__(self) -> None:
            super().__init__(config, statistics)
            width, label_count = self.output_width, len(statistics.label_names)
            heads, head_width = config.attention_heads, config.attention_width
            self.label_encoder = build_mlp(label_count, config.encoder_width, width)
            self.attention_input = nn.Linear(width, heads * head_width, bias=False)
            self.attention_vectors = nn.Parameter(torch.randn(2, heads, head_width, 1) / head_width**0.5)
            self.attention_output = nn.Linear(heads * head_width, width)
            self.classifier = nn.Linear(width, label_count)
            self.weights |= {"labels": config.labels, "teacher": config.teacher}

        def apply_attention(self, batch: Batch, codes: Tensor) -> Tensor:
            """unit(z_i + W elu(concat_k(sum_j a_ijk W_k z_j))), over the items j that share a label with i.

            a_ijk = softmax_j(LeakyReLU(p_k' W_k z_i + q_k' W_k z_j))
            """
            nodes = self.attention_input(codes).float().unflatten(1, (config.attention_heads, -1))
            rows, columns = nodes.transpose(0, 1), batch.all_gather(nodes).transpose(0, 1)
            scores = rows @ self.attention_vectors[0] + (columns @ self.attention_vectors[1]).mT
            unrelated = batch.labels @ batch.all_gather(batch.labels).T == 0
            attention = functional.leaky_relu(scores, 0.2).masked_fill(unrelated, -1e4).softmax(dim=2)
            messages = functional.elu(attention @ columns).transpose(0, 1).flatten(1)
            return losses.normalize_rows(codes + self.attention_output(messages))

        def compute_losses(self, batch: Batch, image: Tensor, text: Tensor) -> dict[str, Tensor]:
            image, text = losses.normalize_rows(image), losses.normalize_rows(text)
            teacher = losses.normalize_rows(self.label_encoder(batch.labels))
            attended = self.apply_attention(batch, image), self.apply_attention(batch, text)
            distances = losses.compute_distance(image, teacher) + losses.compute_distance(text, teacher)
            logits = (self.classifier(self.code_scale * codes) for codes in (teacher, *attended))
            return self.compute_quantization(image, text, teacher) | {
                "pairwise": self.compute_likelihood(batch, attended, (image, teacher), (text, teacher)),
                "labels": self.compute_label_loss(batch, *logits),
                "teacher": (distances * losses.get_label_mask(batch.labels)).mean(),
            }

    return MS2GAH()


SPEC = MethodSpec(
    MS2GAHConfig,
    build_method,
    recipes={"default": {}, "paper": GENERIC_PAPER_RECIPE | {"likelihood_offset": False}},
    search_space=TOWER_SEARCH_SPACE
    | {"teacher": make_log_range(0.02, 2.0), "code_scale": make_log_range(2, 32)},
)
