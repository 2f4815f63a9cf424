"""DSCMR: towers that share their last layer (Zhen, Hu, Wang and Peng, CVPR 2019). Reconstructed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from xmr.methods.configs import (
    PLAIN_NETWORK,
    TOWER_SEARCH_SPACE,
    NetworkConfig,
    Weight,
    Width,
    make_log_range,
)
from xmr.methods.registry import MethodSpec

if TYPE_CHECKING:
    from xmr.methods.base import Batch, Method
    from xmr.methods.statistics import TrainingStatistics


class DSCMRConfig(NetworkConfig):
    shared_width: Width = 512  # the input of the layer that both towers share
    pairwise: Weight = 0.1
    consistency: Weight = 0.1


NO_OTHER_LAYERS = {"image_layers": (), "text_layers": ()}  # the shared layer's input is the one hidden layer


def build_method(config: DSCMRConfig, statistics: TrainingStatistics) -> Method:
    from torch import Tensor, nn

    from xmr.methods import base, losses

    class DSCMR(base.Method):
        def __init__(self) -> None:
            super().__init__(config, statistics, last_hidden=[config.shared_width])
            self.text.layers[-1] = self.image.layers[-1]
            self.classifier = nn.Linear(self.output_width, len(statistics.label_names))
            self.weights |= {"labels": 1.0, "pairwise": config.pairwise, "consistency": config.consistency}

        def compute_losses(self, batch: Batch, image: Tensor, text: Tensor) -> dict[str, Tensor]:
            return {
                "labels": losses.compute_label_distance(self.classifier(image), batch.labels)
                + losses.compute_label_distance(self.classifier(text), batch.labels),
                "pairwise": losses.compute_pairwise_likelihood(image, text, batch.labels, batch.all_gather),
                "consistency": losses.compute_distance(image, text).mean(),
            }

    return DSCMR()


SPEC = MethodSpec(
    DSCMRConfig,
    build_method,
    recipes={
        "default": NO_OTHER_LAYERS,
        "paper": PLAIN_NETWORK
        | NO_OTHER_LAYERS
        | {
            "shared_width": 2048,
            "embedding_size": 1024,
            "lr": 1e-4,
            "batch_size": 100,
            "epochs": 40,
            "pairwise": 0.001,
        },
    },
    search_space=TOWER_SEARCH_SPACE
    | {"pairwise": make_log_range(0.01, 1.0), "consistency": make_log_range(0.01, 1.0)},
)
