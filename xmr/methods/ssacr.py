"""SSACR: label prediction, a discriminator, and similarities matched to the labels'. Reconstructed.

An item's semantic distribution is its normalized label vector, and the similarity of two is their cosine.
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


class SSACRConfig(AdversarialConfig):
    similarity: Weight = 5.0


def build_method(config: SSACRConfig, statistics: TrainingStatistics) -> Method:
    from torch import Tensor

    from xmr.methods import losses
    from xmr.methods.adversarial import AdversarialMethod

    class SSACR(AdversarialMethod):
        def __init__(self) -> None:
            super().__init__(config, statistics)
            self.weights |= {"similarity": config.similarity}

        def compute_losses(self, batch: Batch, image: Tensor, text: Tensor) -> dict[str, Tensor]:
            similarity = losses.compute_similarity_gap(image, text, batch.labels, batch.all_average)
            image, text = losses.normalize_rows(image), losses.normalize_rows(text)
            return self.compute_shared_losses(batch, image, text) | {"similarity": similarity}

    return SSACR()


SPEC = MethodSpec(
    SSACRConfig,
    build_method,
    recipes={"default": {}, "paper": GENERIC_PAPER_RECIPE | {"logit_scale": 4}},
    search_space=TOWER_SEARCH_SPACE | {"similarity": make_log_range(0.5, 20.0)},
)
