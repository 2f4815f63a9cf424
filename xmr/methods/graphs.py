"""Graph networks that turn label names into classifiers: one for each label, one for each label set."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from xmr.methods import losses
from xmr.methods.base import Batch
from xmr.methods.configs import LabelGraphConfig, LabelSetGraphConfig
from xmr.methods.statistics import TrainingStatistics
from xmr.methods.towers import convert_to_array
from xmr.model.model import Linear

SET_TEMPERATURE = 0.1
MAX_PLOTTED_SETS = 500


def get_node_vectors(statistics: TrainingStatistics) -> Tensor:
    """[labels, any] the labels' word vectors at a mean norm of 1, or one-hot rows without any."""
    if statistics.label_vectors is None:
        return torch.eye(len(statistics.label_names))
    vectors = torch.tensor(statistics.label_vectors, dtype=torch.float32)
    return vectors / vectors.norm(dim=1).mean().clamp(min=1e-12)


class GCN(nn.Module):
    """Three layers H' = LeakyReLU(A H W), concatenated and projected to unit classifiers."""

    def __init__(self, input_width: int, width: int, output_width: int) -> None:
        super().__init__()
        self.first = nn.Linear(input_width, width, bias=False)
        self.later = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(2))
        self.output = nn.Linear(3 * width, output_width, bias=False)

    def forward(self, first: Tensor, propagate: Callable[[Tensor], Tensor]) -> Tensor:
        """`first` is A H W of the first layer, which each graph computes in its own cheapest order."""
        layers = [functional.leaky_relu_(first, 0.2)]
        for layer in self.later:
            layers.append(functional.leaky_relu_(propagate(layer(layers[-1])), 0.2))
        return losses.normalize_rows(self.output(torch.cat(layers, dim=1)))


class LabelGraph(nn.Module):
    """One node for each label. An edge i -> j says that at least `tau` of the items with i also have j."""

    prior: Tensor
    vectors: Tensor

    def __init__(self, config: LabelGraphConfig, statistics: TrainingStatistics, output_width: int) -> None:
        super().__init__()
        conditional = statistics.cooccurrence / np.maximum(statistics.cooccurrence.diagonal(), 1)[:, None]
        prior = config.p * (conditional >= config.tau)
        np.fill_diagonal(prior, 1)
        self.register_buffer("prior", torch.tensor(prior, dtype=torch.float32), persistent=False)
        self.register_buffer("vectors", get_node_vectors(statistics), persistent=False)
        self.alpha = config.alpha
        # Not zero: where the prior has no edge either, ReLU would pass no gradient.
        self.learned = nn.Parameter(torch.full_like(self.prior, 1e-6))
        self.network = GCN(self.vectors.shape[1], config.graph_width, output_width)

    def compute_edges(self) -> Tensor:
        return (self.prior + self.alpha * self.learned).relu()

    def forward(self) -> Tensor:
        """[labels, embedding size]"""
        adjacency = normalize_adjacency(self.compute_edges())
        return self.network(adjacency @ self.network.first(self.vectors), adjacency.matmul)

    def compute_loss(self, batch: Batch, image: Tensor, text: Tensor) -> Tensor:
        """L1: mean d(cos(z, classifiers), y), summed over both modalities' unit embeddings z."""
        scores = torch.cat([image, text]) @ self().T
        return 2 * losses.compute_label_distance(scores, batch.labels.repeat(2, 1))

    def export_classifier(self) -> Linear:
        return Linear.from_arrays(convert_to_array(self()).T)

    def get_diagnostics(self) -> dict[str, np.ndarray]:
        return {
            "label_prior": convert_to_array(self.prior),
            "label_adjacency": convert_to_array(self.compute_edges()),
            "label_vectors": convert_to_array(self.vectors),
            "label_classifiers": convert_to_array(self()),
        }


def normalize_adjacency(edges: Tensor) -> Tensor:
    """D^-1/2 A D^-1/2, with row sums as degrees."""
    scale = edges.sum(dim=1).clamp(min=1e-6).rsqrt()
    return scale[:, None] * edges * scale


class LabelSetGraph(nn.Module):
    """One node for each label set seen in training.

    The edges are F F' with F = [unit(K), sqrt(beta) unit(relu(U))]: the cosine between the sets K, plus
    beta times a learned cosine. With S their symmetric normalization, the adjacency is (I + S) / 2: a
    self-loop as heavy as all of a node's edges together, or thousands of neighbours would oversmooth it.
    No sets x sets matrix is ever formed, so time and memory are linear in the number of sets.
    """

    sets: Tensor
    vectors: Tensor

    def __init__(self, config: LabelSetGraphConfig, statistics: TrainingStatistics) -> None:
        super().__init__()
        sets = torch.tensor(statistics.label_sets[: config.max_sets], dtype=torch.float32)
        self.register_buffer("sets", sets, persistent=False)
        self.register_buffer("vectors", get_node_vectors(statistics), persistent=False)
        self.beta, self.form = config.beta, config.set_loss
        self.learned = nn.Parameter(torch.randn(len(sets), config.set_rank))
        self.network = GCN(self.vectors.shape[1], config.graph_width, config.embedding_size)

    def compute_factor(self) -> Tensor:
        return torch.cat(
            [losses.normalize_rows(self.sets), self.beta**0.5 * losses.normalize_rows(self.learned.relu())],
            dim=1,
        )

    def forward(self) -> Tensor:
        """[sets, embedding size]"""
        factor = self.compute_factor()
        factor = factor * (factor * factor.sum(dim=0)).sum(dim=1, keepdim=True).rsqrt()

        def propagate(nodes: Tensor) -> Tensor:
            return torch.addmm(nodes, factor, factor.T @ nodes, beta=0.5, alpha=0.5)

        # A node starts as the mean of its labels' vectors, so the first layer can work on labels alone.
        members = self.sets / self.sets.sum(dim=1, keepdim=True)
        return self.network(propagate(members) @ self.network.first(self.vectors), propagate)

    def compute_loss(self, batch: Batch, image: Tensor, text: Tensor) -> Tensor:
        """L2: L1's form against the one-hot set, or cross-entropy. An item whose set has no node adds 0."""
        sets = batch.set_indices.repeat(2)
        has_node = (sets >= 0) & (sets < len(self.sets))
        sets, embeddings = sets * has_node, torch.cat([image, text])
        if self.form == "distance":
            scores = (embeddings @ self().T).float()
            row_losses = losses.compute_distance(
                scores, torch.zeros_like(scores).scatter_(1, sets[:, None], 1)
            )
        else:
            logits = (embeddings / SET_TEMPERATURE) @ self().T
            row_losses = SET_TEMPERATURE * functional.cross_entropy(logits.float(), sets, reduction="none")
        return 2 * (row_losses * has_node).mean()

    def get_diagnostics(self) -> dict[str, np.ndarray]:
        return {
            "label_sets": convert_to_array(self.sets[:MAX_PLOTTED_SETS]).astype(bool),
            "set_classifiers": convert_to_array(self()[:MAX_PLOTTED_SETS]),
        }
