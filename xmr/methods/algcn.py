"""ALGCN: classifiers from an adaptive label graph (Qian, Xue, Fang and Xu, IEEE TMM 2022). Reconstructed.

With DSCGCN's L2 it is that paper's ALGCN-1, and with L2 and L4 its ALGCN-2.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from xmr.methods.configs import (
    PLAIN_NETWORK,
    TOWER_SEARCH_SPACE,
    LabelSetGraphConfig,
    Rate,
    Weight,
    make_log_range,
)
from xmr.methods.registry import MethodSpec

if TYPE_CHECKING:
    import numpy as np

    from xmr.methods.base import Batch, Method
    from xmr.methods.statistics import TrainingStatistics
    from xmr.model.model import Linear


class ALGCNConfig(LabelSetGraphConfig):
    pairwise: Weight = 0.2
    self_supervision: Weight = 0.5
    edge_noise: Rate = 0.2
    l2: Weight = 0.0  # DSCGCN's label-set loss: ALGCN-1
    l4: Weight = 0.0  # and its similarity loss: ALGCN-2


PAPER_RECIPE = PLAIN_NETWORK | {
    "image_layers": [1024],
    "text_layers": [1024],
    "embedding_size": 1024,
    "graph_width": 1024,
    "lr": 5e-5,
    "batch_size": 100,
    "epochs": 30,
    "max_sets": None,
    "set_loss": "distance",
}


def build_method(config: ALGCNConfig, statistics: TrainingStatistics) -> Method:
    import torch
    from torch import Tensor

    from xmr.methods import base, graphs, losses

    class ALGCN(base.Method):
        def __init__(self) -> None:
            super().__init__(config, statistics)
            self.label_graph = graphs.LabelGraph(config, statistics, self.output_width)
            self.set_graph = graphs.LabelSetGraph(config, statistics) if config.l2 else None
            self.weights |= {
                "L1_labels": 1.0,
                "pairwise": config.pairwise,
                "self_supervision": config.self_supervision,
                "L2_label_sets": config.l2,
                "L4_similarity": config.l4,
            }

        def compute_self_supervision(self) -> Tensor:
            """The mean squared difference between the learned edges and the prior with random edges added."""
            prior = self.label_graph.prior
            noisy = torch.maximum(prior, config.p * (torch.rand_like(prior) < config.edge_noise))
            return (self.label_graph.compute_edges() - noisy).square().mean()

        def compute_losses(self, batch: Batch, image: Tensor, text: Tensor) -> dict[str, Tensor]:
            image, text = losses.normalize_rows(image), losses.normalize_rows(text)
            terms = {
                "L1_labels": self.label_graph.compute_loss(batch, image, text),
                "pairwise": losses.compute_pairwise_likelihood(image, text, batch.labels, batch.all_gather),
                "self_supervision": self.compute_self_supervision(),
            }
            if self.set_graph:
                terms["L2_label_sets"] = self.set_graph.compute_loss(batch, image, text)
            if config.l4:
                terms["L4_similarity"] = losses.compute_similarity_gap(
                    image, text, batch.labels, batch.all_average
                )
            return terms

        def export_classifier(self) -> Linear:
            return self.label_graph.export_classifier()

        def get_diagnostics(self) -> dict[str, np.ndarray]:
            set_diagnostics = self.set_graph.get_diagnostics() if self.set_graph else {}
            return self.label_graph.get_diagnostics() | set_diagnostics

    return ALGCN()


SPEC = MethodSpec(
    ALGCNConfig,
    build_method,
    recipes={
        "default": {},
        "algcn-1": {"l2": 0.8},
        "algcn-2": {"l2": 0.8, "l4": 1},
        "paper": PAPER_RECIPE,
        "paper-algcn-1": PAPER_RECIPE | {"l2": 0.8},
        "paper-algcn-2": PAPER_RECIPE | {"l2": 0.8, "l4": 1},
    },
    search_space=TOWER_SEARCH_SPACE | {"pairwise": make_log_range(0.02, 2.0)},
)
