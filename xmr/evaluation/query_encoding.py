"""Features of judged and generated queries, through the feature cache, so that a rerun encodes nothing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from xmr.core.errors import UserError
from xmr.core.progress import show_progress
from xmr.core.storage import Location
from xmr.data.feature_cache import compute_content_key
from xmr.data.sources.files import read_ahead
from xmr.data.sources.image_files import read_image
from xmr.encoders.features import FeatureStore
from xmr.training.search.data import QueryFeatures


def encode_query_texts(store: FeatureStore, texts: Sequence[str]) -> QueryFeatures:
    _require_encoders(store)
    retrieval = (
        convert_to_matrix(store.encode_texts(texts, "retrieval")) if store.encoders.retrieval else None
    )
    return QueryFeatures("text", convert_to_matrix(store.encode_texts(texts)), list(texts), retrieval)


def encode_query_images(store: FeatureStore, files: Sequence[Location]) -> QueryFeatures:
    _require_encoders(store)
    with show_progress("Encoding query images", None):
        keys = list(read_ahead(lambda file: compute_content_key(read_image(file)), files))
        uris = {key: file.uri for key, file in zip(keys, files, strict=True)}
        entries = store.get_entries("image", keys, uris.__getitem__)
    for file, problem in zip(files, entries["problem"].to_pylist(), strict=True):
        if problem:
            raise UserError(f"The query image {file} cannot be used: {problem}")
    return QueryFeatures("image", convert_to_matrix(entries))


def convert_to_matrix(entries: pa.Table) -> np.ndarray:
    """[entries, dimension] from cache entries."""
    vectors = entries["features"].combine_chunks()
    return np.asarray(vectors.flatten().to_numpy()).reshape(len(vectors), vectors.type.list_size)


def _require_encoders(store: FeatureStore) -> None:
    if store.encoders.text.kind == "ready":
        raise UserError("--queries needs encoders for its texts and images, and ready features have none.")
