"""SMCR: semantics-adversarial and media-adversarial retrieval.

Li, Du, Kou, Xue, Xu, Xu and Jiang, Journal of Computer Research and Development 60(11), 2023.

    the towers' loss = L_imd + alpha * L_imi + beta * L_con - L_adv
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from xmr.methods.configs import (
    GENERIC_PAPER_RECIPE,
    TOWER_SEARCH_SPACE,
    AdversarialConfig,
    Weight,
    make_log_range,
)
from xmr.methods.registry import MethodSpec

if TYPE_CHECKING:
    from xmr.methods.base import Batch, Method
    from xmr.methods.statistics import TrainingStatistics


class SMCRConfig(AdversarialConfig):
    alpha: Weight = 0.1  # of L_imi
    beta: Weight = 0.1  # of L_con
    margin: Weight = 0.5


def build_method(config: SMCRConfig, statistics: TrainingStatistics) -> Method:
    from torch import Tensor, nn

    from xmr.methods import losses
    from xmr.methods.adversarial import AdversarialMethod
    from xmr.methods.losses import compute_distance
    from xmr.methods.towers import build_mlp

    class SMCR(AdversarialMethod):
        def __init__(self) -> None:
            super().__init__(config, statistics)
            width, label_count = self.output_width, len(statistics.label_names)
            self.refine_image = build_mlp(width, *config.image_layers, width)
            self.refine_text = build_mlp(width, *config.text_layers, width)
            self.image_semantics = nn.Linear(self.image.input_width, label_count)
            self.text_semantics = nn.Linear(self.text.input_width, label_count)
            self.weights |= {"L_imi": config.alpha, "L_con": config.beta, "semantics": 1.0}

        def compute_losses(self, batch: Batch, image: Tensor, text: Tensor) -> dict[str, Tensor]:
            image, text = losses.normalize_rows(image), losses.normalize_rows(text)
            image_logits = self.image_semantics(batch.image).float()
            text_logits = self.text_semantics(batch.text).float()
            semantic_gap = compute_distance(image_logits.softmax(dim=1), text_logits.softmax(dim=1))
            return self.compute_shared_losses(batch, image, text) | {
                "L_imi": (semantic_gap + compute_distance(image, text)).mean(),
                "L_con": self.compute_consistency_loss(self.refine_image(image), image, text)
                + self.compute_consistency_loss(self.refine_text(text), text, image),
                # L_imi alone would let both predicted distributions collapse to one constant.
                "semantics": losses.compute_cross_entropy(image_logits, batch.labels)
                + losses.compute_cross_entropy(text_logits, batch.labels),
            }

        def compute_consistency_loss(self, refined: Tensor, source: Tensor, target: Tensor) -> Tensor:
            """`refined` should be nearer to `target` than to `source`, by `margin`."""
            refined = losses.normalize_rows(refined)
            gap = compute_distance(refined, target) - compute_distance(refined, source)
            return (gap + config.margin).relu().mean()

    return SMCR()


SPEC = MethodSpec(
    SMCRConfig,
    build_method,
    recipes={"default": {}, "paper": GENERIC_PAPER_RECIPE | {"logit_scale": 4}},
    search_space=TOWER_SEARCH_SPACE
    | {"alpha": make_log_range(0.01, 10.0), "beta": make_log_range(0.01, 10.0)},
    ablations={
        "without L_imi": {"alpha": 0},
        "without L_con": {"beta": 0},
        "without L_adv": {"adversarial": 0},
    },
    sensitivity={"alpha": [0.1, 1, 10, 100], "beta": [0.1, 1, 10, 100]},
    study_metric="map@50",
)
