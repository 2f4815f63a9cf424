"""A bundle as an MLflow pyfunc model, which embeds texts and images. Nothing is pickled."""

from __future__ import annotations

import functools
import platform
from collections.abc import Mapping
from importlib import metadata
from typing import TYPE_CHECKING, Any

import numpy as np
from mlflow.models import Model as MlflowModel
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import Array, DataType

from xmr.core.encoder_spec import MODALITIES, EncoderPair, Modality
from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.model.bundle import Bundle, read_manifest

if TYPE_CHECKING:
    import pandas as pd

    from xmr.encoders.base import Encoder

DEFAULT_SPACE = "embedding"


class EmbeddingModel:
    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self._get_encoder = functools.cache(self._load_encoder)

    def predict(self, model_input: pd.DataFrame, params: Mapping[str, Any] | None = None) -> np.ndarray:
        """[rows, dimension] in `params["space"]`. Each row has either an `image` or a `text`."""
        space = (params or {}).get("space", DEFAULT_SPACE)
        if self.bundle.manifest.encoders.text.kind != "ready":
            model_input = model_input.explode(list(model_input))  # MLflow makes one row of a dict of lists
        columns = model_input.reindex(columns=MODALITIES)
        is_present = columns.notna().to_numpy()
        if len(invalid_rows := np.flatnonzero(is_present.sum(axis=1) != 1)):
            raise UserError(f"Row {invalid_rows[0]} must have exactly one of `image` and `text`.")
        vectors = np.concatenate(
            [self._embed_inputs(columns[m].dropna().tolist(), m, space) for m in MODALITIES]
        )
        _, row_indices = np.nonzero(is_present.T)  # images first, as in `vectors`
        return vectors[np.argsort(row_indices)]

    def _embed_inputs(self, inputs: list[Any], modality: Modality, space: str) -> np.ndarray:
        spec = self.bundle.manifest.encoders[modality]
        if not inputs:
            features = np.zeros((0, spec.dimension))
        elif spec.kind == "ready":
            if any(len(row) != spec.dimension or not np.isfinite(row).all() for row in inputs):
                raise UserError(f"Each `{modality}` must be {spec.dimension} finite numbers.")
            features = np.stack(inputs)
        elif modality == "text":
            features = self._get_encoder(modality).encode(inputs)
        else:
            files = list(self._get_encoder(modality).encode_files(inputs))
            if errors := [file.error for file in files if file.error]:
                raise UserError(errors[0])
            features = np.array([file.vector for file in files])
        spaces = self.bundle.model.project(features, modality).spaces
        if space not in spaces:
            raise UserError(f"space={space!r} is invalid. This model has: {', '.join(spaces)}.")
        return spaces[space].astype(np.float32)

    def _load_encoder(self, modality: Modality) -> Encoder:
        from xmr.encoders.registry import load_encoder

        return load_encoder(self.bundle.manifest.encoders[modality], modality)


def write_model_files(directory: Location, run_id: str) -> None:
    """Add the two files by which MLflow loads the bundle in `directory`."""
    model = MlflowModel(run_id=run_id, signature=_build_signature(read_manifest(directory).encoders))
    model.add_flavor("python_function", loader_module=__name__, python_version=platform.python_version())
    (directory / "requirements.txt").write_bytes(f"xmr>={metadata.version('xmr')}\n".encode())
    (directory / "MLmodel").write_bytes(model.to_yaml().encode())


def _build_signature(encoders: EncoderPair) -> ModelSignature:
    raw_types = {"image": DataType.binary, "text": DataType.string}
    columns: list[ColSpec | TensorSpec] = [
        ColSpec(Array(DataType.double) if encoders[m].kind == "ready" else raw_types[m], m, required=False)
        for m in MODALITIES
    ]
    return ModelSignature(
        Schema(columns),
        Schema([TensorSpec(np.dtype(np.float32), (-1, -1))]),
        ParamSchema([ParamSpec("space", DataType.string, DEFAULT_SPACE)]),
    )


def _load_pyfunc(path: str) -> EmbeddingModel:
    """MLflow calls the function of this name in a model's `loader_module`."""
    return EmbeddingModel(Bundle.open(Location.of(path)))
