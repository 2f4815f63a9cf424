"""The training loop's view of a method: two towers, and named loss terms with their weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from xmr.core.encoder_spec import Modality
from xmr.methods import losses
from xmr.methods.configs import HashingConfig, NetworkConfig
from xmr.methods.statistics import TrainingStatistics, fit_clipper
from xmr.methods.towers import Tower, export_linear
from xmr.model import model


@dataclass(frozen=True)
class Batch:
    """One worker's rows of a global batch. A loss term is a mean over these rows."""

    image: Tensor  # [rows, image features]
    text: Tensor  # [rows, text features]
    labels: Tensor  # [rows, labels] of 0 and 1
    set_indices: Tensor  # [rows] indices into `TrainingStatistics.label_sets`; -1 for an unlabelled pair
    all_gather: losses.Collective = lambda rows: rows  # all workers' rows, with their gradients
    # From a mean over these rows to the mean over all workers', for a term that depends on nothing else.
    all_average: losses.Collective = lambda mean: mean
    hidden: tuple[Tensor, ...] = ()  # each tower's last hidden layer; set by `Method.forward`


class Method(nn.Module):
    """A subclass adds its own networks, extends `weights` and implements `compute_losses`."""

    def __init__(
        self, config: NetworkConfig, statistics: TrainingStatistics, last_hidden: Sequence[int] = ()
    ) -> None:
        super().__init__()
        self.exclusive = statistics.exclusive
        self.weights: dict[str, float] = {"label_head": config.head_weight} if config.heads else {}
        self.code_bits = config.hash_bits if isinstance(config, HashingConfig) else 0
        self.output_width = self.code_bits or config.embedding_size

        def build_tower(modality: Modality, inputs: np.ndarray, hidden: Sequence[int]) -> Tower:
            scaler = statistics.scalers[modality] if config.standardize else fit_clipper(inputs)
            widths = (inputs.shape[1], *hidden, *last_hidden, self.output_width)
            return Tower(scaler, widths, config.dropout, config.noise)

        self.image = build_tower("image", statistics.sample.image, config.image_layers)
        self.text = build_tower("text", statistics.sample.text, (*config.text_mlp, *config.text_layers))
        self.text.layers[: len(config.text_mlp)].requires_grad_(False)
        self.heads = nn.ModuleList()
        for tower in (self.image, self.text) if config.heads else ():
            head = nn.Linear(tower.hidden_width, len(statistics.label_names))
            head.bias.data = torch.tensor(statistics.prior_logits)
            self.heads.append(head)

    def compute_losses(self, batch: Batch, image: Tensor, text: Tensor) -> dict[str, Tensor]:
        """The unweighted terms, given the towers' outputs. `batch` holds the scaled features."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        inputs, hidden, outputs = zip(self.image(batch.image), self.text(batch.text), strict=True)
        scaled = replace(batch, image=inputs[0], text=inputs[1], hidden=hidden)
        terms = self.compute_losses(scaled, outputs[0].float(), outputs[1].float())
        if self.heads:
            image, text = (head(rows) for head, rows in zip(self.heads, hidden, strict=True))
            terms["label_head"] = self.compute_label_loss(batch, image, text)
        return terms

    def compute_label_loss(self, batch: Batch, *logits: Tensor) -> Tensor:
        """The cross-entropy that suits the labels, summed over `logits`."""
        loss = losses.compute_cross_entropy if self.exclusive else losses.compute_binary_cross_entropy
        return torch.stack([loss(rows, batch.labels) for rows in logits]).sum()

    def start_epoch(self, progress: float) -> None:
        """A method with stages sets `weights` here. `progress` is the completed fraction of the run."""

    def get_schedules(self) -> list[tuple[nn.Module, float, int]]:
        """Networks with their own schedule: each with a factor on `lr` and the steps between updates."""
        return []

    def get_diagnostics(self) -> dict[str, np.ndarray]:
        """Arrays that the report plots."""
        return {}

    def export_classifier(self) -> model.Linear | None:
        """The method's own label scores, as a function of the unit embedding."""
        return None

    def export_model(self, label_names: list[str]) -> model.Model:
        """The towers, and label heads that are not calibrated yet."""
        projectors = [self.image.export_projector(), self.text.export_projector()]
        for index, network in enumerate(self.heads):
            assert isinstance(network, nn.Linear)
            head = model.LabelHead(
                network=export_linear(network), exclusive=self.exclusive, classifier=self.export_classifier()
            )
            projectors[index] = projectors[index].replace(head=head)
        exported = model.Model(label_names=label_names, image=projectors[0], text=projectors[1])
        return exported.add_sign_codes(self.code_bits)
