"""ACMR: label prediction, cross-modal triplets and a discriminator.

Wang et al., ACM Multimedia 2017. Reconstructed.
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


class ACMRConfig(AdversarialConfig):
    triplet: Weight = 0.1
    margin: Weight = 0.5


def build_method(config: ACMRConfig, statistics: TrainingStatistics) -> Method:
    from torch import Tensor

    from xmr.methods import losses
    from xmr.methods.adversarial import AdversarialMethod

    class ACMR(AdversarialMethod):
        def __init__(self) -> None:
            super().__init__(config, statistics)
            self.weights |= {"triplet": config.triplet}

        def compute_losses(self, batch: Batch, image: Tensor, text: Tensor) -> dict[str, Tensor]:
            image, text = losses.normalize_rows(image), losses.normalize_rows(text)
            all_labels = batch.all_gather(batch.labels)
            negative = (batch.labels @ all_labels.T == 0) * losses.get_pair_mask(batch.labels, all_labels)
            positive_distance = losses.compute_distance(image, text)[:, None]

            def compute_triplet_loss(anchors: Tensor, candidates: Tensor) -> Tensor:
                """relu(d(anchor, partner) - d(anchor, negative) + margin); a negative shares no label."""
                cosines = (anchors @ batch.all_gather(candidates).T).float()
                distances = (2 - 2 * cosines).clamp(min=1e-8).sqrt()
                hinges = (positive_distance - distances + config.margin).relu() * negative
                return (hinges.sum(dim=1) / negative.sum(dim=1).clamp(min=1)).mean()

            triplet = compute_triplet_loss(image, text) + compute_triplet_loss(text, image)
            return self.compute_shared_losses(batch, image, text) | {"triplet": triplet}

    return ACMR()


SPEC = MethodSpec(
    ACMRConfig,
    build_method,
    recipes={"default": {}, "paper": GENERIC_PAPER_RECIPE | {"logit_scale": 4}},
    search_space=TOWER_SEARCH_SPACE | {"triplet": make_log_range(0.01, 3.0)},
)
