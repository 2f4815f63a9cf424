"""DSCGCN: classifiers from a graph of labels and a graph of label sets guide the common space.

Liu, Fan, Zhao and Zhu, Application Research of Computers 41(4), 2024.

    loss = lambda1 * (L1 + L2) + lambda2 * L3 + L4
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from xmr.methods.configs import PLAIN_NETWORK, TOWER_SEARCH_SPACE, LabelSetGraphConfig, Weight, make_log_range
from xmr.methods.registry import MethodSpec

if TYPE_CHECKING:
    import numpy as np

    from xmr.methods.base import Batch, Method
    from xmr.methods.statistics import TrainingStatistics
    from xmr.model.model import Linear


class DSCGCNConfig(LabelSetGraphConfig):
    lambda1: Weight = 0.8  # of L1 and L2
    lambda2: Weight = 0.2  # of L3
    l1: Weight = 0.5  # a further factor on each of the four losses; in the paper all are 1
    l2: Weight = 0.5
    l3: Weight = 1.0
    l4: Weight = 10.0


def build_method(config: DSCGCNConfig, statistics: TrainingStatistics) -> Method:
    from torch import Tensor

    from xmr.methods import base, graphs, losses

    class DSCGCN(base.Method):
        def __init__(self) -> None:
            super().__init__(config, statistics)
            self.label_graph = graphs.LabelGraph(config, statistics, self.output_width)
            self.set_graph = graphs.LabelSetGraph(config, statistics)
            self.weights |= {
                "L1_labels": config.lambda1 * config.l1,
                "L2_label_sets": config.lambda1 * config.l2,
                "L3_consistency": config.lambda2 * config.l3,
                "L4_similarity": config.l4,
            }

        def compute_losses(self, batch: Batch, image: Tensor, text: Tensor) -> dict[str, Tensor]:
            image, text = losses.normalize_rows(image), losses.normalize_rows(text)
            return {
                "L1_labels": self.label_graph.compute_loss(batch, image, text),
                "L2_label_sets": self.set_graph.compute_loss(batch, image, text),
                "L3_consistency": losses.compute_distance(image, text).mean(),
                "L4_similarity": losses.compute_similarity_gap(image, text, batch.labels, batch.all_average),
            }

        def export_classifier(self) -> Linear | None:
            return self.label_graph.export_classifier() if self.weights["L1_labels"] else None

        def get_diagnostics(self) -> dict[str, np.ndarray]:
            return self.label_graph.get_diagnostics() | self.set_graph.get_diagnostics()

    return DSCGCN()


SPEC = MethodSpec(
    DSCGCNConfig,
    build_method,
    recipes={
        "default": {},
        "linear-head": {"l1": 0, "l2": 0, "l3": 0, "l4": 0},  # only the label head trains the towers
        "paper": PLAIN_NETWORK
        | {
            # The paper's alpha, beta, tau, p, lambda1 and lambda2 are the defaults.
            "image_layers": [4096, 4096],
            "embedding_size": 1024,
            "graph_width": 1024,
            "lr": 1e-6,
            "batch_size": 64,
            "max_sets": None,
            "set_loss": "distance",
            "l1": 1,
            "l2": 1,
            "l4": 1,
            # The paper does not state these three.
            "text_mlp": [1024],
            "text_layers": [1024],
            "epochs": 100,
            "benchmarks": {
                "nuswide": {"batch_size": 1024},
                "mirflickr": {"batch_size": 64, "alpha": 0.55, "beta": 0.55},
                "coco": {"batch_size": 512},
            },
        },
    },
    search_space=TOWER_SEARCH_SPACE
    | {"lambda1": make_log_range(0.2, 2.0), "lambda2": make_log_range(0.02, 0.8)},
    ablations={
        "without L1": {"l1": 0},
        "without L2": {"l2": 0},
        "without L3": {"l3": 0},
        "without L4": {"l4": 0},
        "without L1 and L2": {"l1": 0, "l2": 0},
    },
    sensitivity={
        "lambda1": [0.2, 0.4, 0.8, 1.6],
        "lambda2": [0.05, 0.2, 0.5, 1.0],
        "alpha=beta": [0.0, 0.25, 0.5, 1.0],
    },
)
