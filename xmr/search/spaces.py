"""The vector spaces that an index stores for each image and text."""

from __future__ import annotations

import numpy as np

from xmr.core.encoder_spec import Modality
from xmr.model.model import Model, normalize_rows

FEATURES = "features"  # the encoder's own output, at unit length
RETRIEVAL = "retrieval"  # the same for the text retrieval encoder
PROBABILITIES = "probabilities"  # of each label

Spaces = dict[str, np.ndarray]


def resolve_space(model: Model, name: str) -> str:
    """The stored name of a model's space. One that equals the encoder's output is not stored twice."""
    if name == "item" and model.text.head is None:  # trained without labels: one space has both names
        name = "embedding"
    is_identity = {"item": model.text.pair is None, "embedding": not model.text.tower}
    return FEATURES if is_identity.get(name) else name


def project_features(model: Model, features: np.ndarray, modality: Modality) -> Spaces:
    vectors = model.project(features, modality)
    spaces = {name: rows for name, rows in vectors.spaces.items() if resolve_space(model, name) == name}
    spaces[FEATURES] = normalize_rows(features.astype(np.float64))  # squares may overflow float32
    if vectors.probabilities is not None:
        spaces[PROBABILITIES] = vectors.probabilities
    return {name: rows.astype(np.float32, copy=False) for name, rows in spaces.items()}
