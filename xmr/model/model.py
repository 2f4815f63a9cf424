"""A trained model as plain arrays: from encoder features to the vectors that are ranked.

Every method exports to this one form, so search needs neither PyTorch nor the method's code.
Field names are part of the stored format.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ConfigDict
from scipy.special import expit, logit

from xmr.core import workspace
from xmr.core.encoder_spec import Modality
from xmr.core.storage import Location
from xmr.model.ranking import RANKINGS, Ranker

BLOCK_ROWS = 2048  # bounds the memory of hidden layers
MIN_LOGIT = -30  # lower logits would give subnormal numbers, which are slow to multiply


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.sqrt(np.vecdot(rows, rows))[:, None], 1e-12)


def compute_log_odds(probabilities: np.ndarray) -> np.ndarray:
    """Clipped, so that one saturated probability cannot dominate a sum over labels."""
    return logit(probabilities.clip(1e-3, 0.99))


def _normalize_unbounded_rows(rows: np.ndarray) -> np.ndarray:
    """The square of an unclipped feature may overflow float32."""
    return normalize_rows(rows.astype(np.float64)).astype(np.float32)


def _compute_softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp((logits - logits.max(axis=1, keepdims=True)).clip(min=MIN_LOGIT))
    return weights / weights.sum(axis=1, keepdims=True)


@dataclass(frozen=True)
class Vectors:
    """One row for each image or text."""

    spaces: dict[str, np.ndarray]  # "embedding", and "labels", "item" and "hash" if the model has them
    probabilities: np.ndarray | None = None  # of each label

    def __len__(self) -> int:
        return len(next(iter(self.spaces.values())))

    def take(self, rows: np.ndarray | slice) -> Vectors:
        spaces = {name: vectors[rows] for name, vectors in self.spaces.items()}
        return Vectors(spaces, None if self.probabilities is None else self.probabilities[rows])

    @staticmethod
    def join(parts: Sequence[Vectors]) -> Vectors:
        if len(parts) == 1:
            return parts[0]
        spaces = {name: np.concatenate([part.spaces[name] for part in parts]) for name in parts[0].spaces}
        probabilities = [part.probabilities for part in parts if part.probabilities is not None]
        return Vectors(spaces, np.concatenate(probabilities) if probabilities else None)


class ModelComponent(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    def replace(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)


class Linear(ModelComponent):
    weight: np.ndarray  # [inputs, outputs]
    bias: np.ndarray  # [outputs]

    @classmethod
    def from_arrays(cls, weight: np.ndarray, bias: np.ndarray | None = None) -> Linear:
        """In float32. `bias` defaults to zeros."""
        bias = np.zeros(weight.shape[1]) if bias is None else bias
        return cls(weight=np.ascontiguousarray(weight, np.float32), bias=bias.astype(np.float32))

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return rows @ self.weight + self.bias

    def scale_by(self, factor: float) -> Linear:
        return Linear(weight=factor * self.weight, bias=factor * self.bias)


class Scaler(ModelComponent):
    """Standardizes features. `root` first takes square roots, which suits counts and histograms."""

    root: bool
    mean: np.ndarray
    scale: np.ndarray
    limit: float | None = None  # outputs are clipped to [-limit, limit]

    def __call__(self, features: np.ndarray) -> np.ndarray:
        if self.root:
            features = np.sqrt(np.maximum(features, 0))
        centred = features - self.mean
        if self.limit is not None:  # before the division, which could overflow
            centred = centred.clip(-self.limit * self.scale, self.limit * self.scale)
        return centred / self.scale


class Kernel(ModelComponent):
    """Kernel regression: a weighted sum of exp(sharpness * (cosine - 1)) over the landmarks."""

    landmarks: np.ndarray  # [inputs, landmarks], unit columns
    sharpness: float
    output: Linear

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return self.output(compute_kernel_matrix(rows, self.landmarks, self.sharpness))


def compute_kernel_matrix(rows: np.ndarray, landmarks: np.ndarray, sharpness: float) -> np.ndarray:
    """[rows, landmarks]"""
    return np.exp(sharpness * (normalize_rows(rows) @ landmarks - 1))


class LabelSets(ModelComponent):
    """Maps label probabilities to a distribution over label sets, and that to a vector.

    The inner product of an image's and a text's vector is the probability that their sets intersect.
    """

    logits: Linear  # from each label's log-odds to each set's
    vectors: np.ndarray  # [sets, width]

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        return _compute_softmax(self.logits(compute_log_odds(probabilities))) @ self.vectors


class LabelHead(ModelComponent):
    """Label probabilities, and from them the vectors of the `labels` ranking."""

    network: Linear  # logits from the tower's last hidden layer
    exclusive: bool  # no item has two labels, so probabilities sum to 1
    classifier: Linear | None = None  # further logits from the embedding: the method's own classifiers
    names: Linear | None = None  # and from the scaled features: their similarity to the label names
    kernel: Kernel | None = None  # probabilities from the scaled features
    kernel_share: float = 0.0  # the kernel's weight in the blend
    kernel_mask: np.ndarray | None = None  # [labels] 0 for a label that the kernel does not predict
    sets: LabelSets | None = None  # without them, the vector is the probabilities themselves

    def predict_probabilities(
        self, scaled: np.ndarray, hidden: np.ndarray, embedding: np.ndarray
    ) -> np.ndarray:
        logits = self.network(hidden)
        if self.classifier:
            logits += self.classifier(embedding)
        if self.names:
            logits += self.names(scaled)
        return self.blend_kernel(self.apply_activation(logits), scaled)

    def blend_kernel(self, probabilities: np.ndarray, scaled: np.ndarray) -> np.ndarray:
        if self.kernel is None:
            return probabilities
        estimates = self.kernel(scaled)
        if self.kernel_mask is not None:
            estimates = np.where(self.kernel_mask, estimates, probabilities)
        estimates = estimates.clip(1e-6, 1)
        if self.exclusive:
            estimates /= estimates.sum(axis=1, keepdims=True)
        return probabilities + self.kernel_share * (estimates - probabilities)

    def apply_activation(self, logits: np.ndarray) -> np.ndarray:
        return _compute_softmax(logits) if self.exclusive else expit(logits.clip(min=MIN_LOGIT))


class ModalityProjector(ModelComponent):
    """The path of one modality. With no components, the embedding is the normalized features."""

    scaler: Scaler | None = None
    kernel: Kernel | None = None  # before the tower
    tower: list[Linear] = []  # with ReLU between the layers
    gate: Linear | None = None  # the sigmoid of its output multiplies the tower's output
    padding: tuple[int, int] = (0, 0)  # zero columns before and after the embedding
    head: LabelHead | None = None
    pair: Linear | None = None  # from scaled features to the `item` space; without it, the encoders' own
    hash: Linear | None = None  # from the embedding to values whose signs are the hash code

    def compute_activations(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The scaled features and the last hidden layer."""
        scaled = self.scaler(features) if self.scaler else features
        hidden = self.kernel(scaled) if self.kernel else scaled
        for layer in self.tower[:-1]:
            hidden = np.maximum(layer(hidden), 0)
        return scaled, hidden

    def compute_embedding(self, hidden: np.ndarray) -> np.ndarray:
        output = self.tower[-1](hidden) if self.tower else hidden
        if self.gate:
            output = output * expit(self.gate(output))
        embedding = normalize_rows(output) if self.scaler else _normalize_unbounded_rows(output)
        return np.pad(embedding, ((0, 0), self.padding)) if any(self.padding) else embedding

    def __call__(self, features: np.ndarray) -> Vectors:
        scaled, hidden = self.compute_activations(features)
        embedding = self.compute_embedding(hidden)
        spaces = {"embedding": embedding}
        if self.hash:
            magnitude = np.float32(len(self.hash.bias) ** -0.5)
            spaces["hash"] = np.where(self.hash(embedding) > 0, magnitude, -magnitude)
        if self.head is None:
            return Vectors(spaces)
        probabilities = self.head.predict_probabilities(scaled, hidden, embedding)
        spaces["labels"] = self.head.sets(probabilities) if self.head.sets else probabilities
        spaces["item"] = (
            normalize_rows(self.pair(scaled)) if self.pair else _normalize_unbounded_rows(features)
        )
        return Vectors(spaces, probabilities)


class Model(ModelComponent):
    format_version: int = workspace.FORMAT_VERSION
    label_names: list[str]
    image: ModalityProjector
    text: ModalityProjector
    ranker: Ranker = Ranker()
    search: dict[str, Any] = {}  # the fields of `search.fusion.SearchSettings`

    @classmethod
    def build_zero_shot(cls, label_names: Sequence[str]) -> Model:
        """The cosine of aligned encoders, untrained."""
        return cls(label_names=list(label_names), image=ModalityProjector(), text=ModalityProjector())

    @property
    def rankings(self) -> tuple[str, ...]:
        names = tuple(name for name in RANKINGS if name in ("default", "embedding", *self.ranker.spaces))
        return (*names, "hash") if self.image.hash else names

    def add_sign_codes(self, bit_count: int) -> Model:
        """Uses the signs of an embedding of `bit_count` values as its hash code. 0 changes nothing."""
        identity = Linear.from_arrays(np.eye(bit_count)) if bit_count else None
        return self.replace(image=self.image.replace(hash=identity), text=self.text.replace(hash=identity))

    def project(self, features: np.ndarray, modality: Modality) -> Vectors:
        projector = self.image if modality == "image" else self.text
        features = np.asarray(features, dtype=np.float32)
        starts = range(0, max(len(features), 1), BLOCK_ROWS)
        vectors = Vectors.join([projector(features[start : start + BLOCK_ROWS]) for start in starts])
        if "item" in self.ranker.spaces:  # a model trained without labels has one space under both names
            vectors.spaces.setdefault("item", vectors.spaces["embedding"])
        return vectors

    def save(self, directory: Location) -> None:
        arrays: dict[str, np.ndarray] = {}

        def extract_array(array: np.ndarray) -> dict[str, str]:
            name = str(len(arrays))
            arrays[name] = np.ascontiguousarray(array)
            return {"array": name}

        structure = json.dumps(self.model_dump(), default=extract_array, indent=1)
        (directory / "model.safetensors").write_bytes(safetensors.numpy.save(arrays))
        (directory / "model.json").write_bytes(structure.encode())

    @classmethod
    def load(cls, directory: Location) -> Model:
        structure = (directory / "model.json").read_bytes()
        workspace.check_format(json.loads(structure)["format_version"], f"The model in {directory}")
        arrays = safetensors.numpy.load((directory / "model.safetensors").read_bytes())

        def restore_array(fields: dict[str, Any]) -> Any:
            return arrays[fields["array"]] if "array" in fields else fields

        return cls.model_validate(json.loads(structure, object_hook=restore_array))
