"""GCDH: graph convolutional network discrete hashing (Bai et al., IEEE TNNLS). Reconstructed.

A GCN on a fixed co-occurrence graph maps label vectors to classifiers C. With `hash_bits`, each step first
solves for the batch's discrete codes B with the networks fixed, and then moves both towers towards B.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from xmr.methods.configs import (
    GENERIC_PAPER_RECIPE,
    TOWER_SEARCH_SPACE,
    HashingConfig,
    LabelGraphConfig,
    Positive,
    Weight,
    make_log_range,
)
from xmr.methods.registry import MethodSpec

if TYPE_CHECKING:
    import numpy as np

    from xmr.methods.base import Batch, Method
    from xmr.methods.statistics import TrainingStatistics
    from xmr.model.model import Linear


class GCDHConfig(HashingConfig, LabelGraphConfig):
    alpha: Weight = 0.0  # the graph is fixed
    labels: Weight = 1.0
    code_fidelity: Positive = 1.0  # mu in `solve_codes`


def build_method(config: GCDHConfig, statistics: TrainingStatistics) -> Method:
    import torch
    from torch import Tensor

    from xmr.methods import graphs, losses
    from xmr.methods.hashing import HashingMethod

    class GCDH(HashingMethod):
        def __init__(self) -> None:
            super().__init__(config, statistics)
            self.label_graph = graphs.LabelGraph(config, statistics, self.output_width)
            self.weights |= {"labels": config.labels}

        @torch.no_grad()
        def solve_codes(self, labels: Tensor, relaxed: Tensor, classifiers: Tensor) -> Tensor:
            """One sweep of coordinate descent on |y - B C'|^2 + mu |B - relaxed|^2, from sign(relaxed).

            Each entry of B is +-1 / sqrt(bits). An unlabelled row has only the second term.
            """
            magnitude, mask = self.code_bits**-0.5, losses.get_label_mask(labels)
            linear = (labels @ classifiers).float() + config.code_fidelity * relaxed
            gram = (classifiers.T @ classifiers).float().fill_diagonal_(0)
            codes = relaxed.sign() * magnitude
            for bit in range(self.code_bits):
                codes[:, bit] = (linear[:, bit] - mask * (codes @ gram[bit])).sign() * magnitude
            return codes

        def compute_losses(self, batch: Batch, image: Tensor, text: Tensor) -> dict[str, Tensor]:
            image, text = losses.normalize_rows(image), losses.normalize_rows(text)
            classifiers, relaxed = self.label_graph(), torch.stack([image, text])
            scores = relaxed.flatten(0, 1) @ classifiers.T
            terms = {
                "pairwise": self.compute_likelihood(batch, (image, text)),
                "labels": 2 * losses.compute_label_distance(scores, batch.labels.repeat(2, 1)),
            }
            if self.code_bits:
                codes = self.solve_codes(batch.labels, relaxed.mean(dim=0), classifiers)
                terms["quantization"] = (relaxed - codes).square().sum(dim=(0, 2)).mean()
            return terms

        def export_classifier(self) -> Linear:
            return self.label_graph.export_classifier()

        def get_diagnostics(self) -> dict[str, np.ndarray]:
            return self.label_graph.get_diagnostics()

    return GCDH()


SPEC = MethodSpec(
    GCDHConfig,
    build_method,
    recipes={"default": {}, "paper": GENERIC_PAPER_RECIPE | {"likelihood_offset": False}},
    search_space=TOWER_SEARCH_SPACE
    | {"labels": make_log_range(0.1, 10.0), "code_scale": make_log_range(2, 32)},
)
