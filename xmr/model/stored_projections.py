"""Items of which only a format 1 bundle's vectors are left: ready features whose dataset was deleted.

Such an item gets estimated features. The model that made the vectors maps those features to exactly the
stored vectors, so its ranking is unchanged. Other models see the estimate until a sync replaces it.
"""

from __future__ import annotations

import zlib

import numpy as np
import safetensors.numpy
from pydantic import PrivateAttr

from xmr.core.encoder_spec import MODALITIES, Modality
from xmr.model.model import Model, Vectors

PROBABILITIES = "probabilities"


def estimate_features(
    model: Model, modality: Modality, spaces: dict[str, np.ndarray], dimension: int
) -> np.ndarray:
    """[rows, dimension] the minimum-norm preimage of the `item` space, or of an untrained `embedding`."""
    projector = getattr(model, modality)
    if "item" in spaces and projector.pair:
        # Standardized features have unit variance, so their image has the norm of the weights on average.
        targets = np.linalg.norm(projector.pair.weight) * spaces["item"] - projector.pair.bias
        features = targets @ np.linalg.pinv(projector.pair.weight)
        if scaler := projector.scaler:
            features = (features * scaler.scale + scaler.mean) ** (2 if scaler.root else 1)
    elif "item" in spaces or not projector.tower:
        features = spaces.get("item", spaces.get("embedding"))
    else:  # a tower has no inverse, so the features only identify the vectors
        seeds = (zlib.crc32(row.tobytes()) for row in next(iter(spaces.values())))
        features = [np.random.default_rng(seed).normal(size=dimension) for seed in seeds]
    return np.asarray(features, dtype=np.float32)


def serialize_projections(bundle_key: str, spaces: dict[Modality, dict[str, np.ndarray]]) -> bytes:
    """`spaces` has one item's rows."""
    arrays = {
        f"{bundle_key}.{m}.{name}": np.array(rows) for m in MODALITIES for name, rows in spaces[m].items()
    }
    return safetensors.numpy.save(arrays)


class ModelWithProjections(Model):
    _projections: dict[tuple[str, bytes], dict[str, np.ndarray]] = PrivateAttr(default_factory=dict)

    def add_projections(self, bundle_key: str, content: bytes, features: dict[Modality, list]) -> None:
        """Ignores vectors that another bundle made."""
        for name, rows in safetensors.numpy.load(content).items():
            key, modality, space = name.split(".")
            if key == bundle_key:
                for feature_row, row in zip(features[modality], rows, strict=True):  # type: ignore[index]
                    lookup = modality, np.asarray(feature_row, dtype=np.float32).tobytes()
                    self._projections.setdefault(lookup, {})[space] = row

    def project(self, features: np.ndarray, modality: Modality) -> Vectors:
        vectors = super().project(features, modality)
        for index, feature_row in enumerate(features if self._projections else ()):
            for space, row in self._projections.get((modality, feature_row.tobytes()), {}).items():
                (vectors.spaces | {PROBABILITIES: vectors.probabilities})[space][index] = row  # type: ignore[index]
        return vectors
