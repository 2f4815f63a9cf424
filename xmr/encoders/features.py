"""The one path from images and texts to vectors, through the feature cache."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

import numpy as np
import pyarrow as pa

from xmr.core.encoder_spec import MODALITIES, EncoderPair, EncoderSpec, Modality
from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data.feature_cache import (
    FeatureCache,
    build_entry_schema,
    compute_content_key,
    compute_text_key,
    get_cache_directory,
)
from xmr.data.item import ENCODED_ITEM_SCHEMA, FEATURES_TYPE, ITEM_SCHEMA, group_vectors
from xmr.data.sources.files import read_ahead
from xmr.data.sources.image_files import read_image
from xmr.encoders.base import ComputeSettings, EncodedFile, Encoder
from xmr.encoders.registry import load_encoder

EncoderRole = Literal["image", "text", "retrieval"]  # a field of EncoderPair
ENTRIES_PER_FILE = 256
NOT_FINITE = "The encoder's features are not finite."
IMAGE_CHANGED = "The image file changed or vanished after it was read."


def get_encoder_specs(encoders: EncoderPair) -> dict[EncoderRole, EncoderSpec]:
    """Those that can encode: ready features have no encoder."""
    specs: dict[EncoderRole, EncoderSpec | None] = {
        "image": encoders.image,
        "text": encoders.text,
        "retrieval": encoders.retrieval,
    }
    return {role: spec for role, spec in specs.items() if spec and spec.kind != "ready"}


def get_modality(role: EncoderRole) -> Modality:
    return "image" if role == "image" else "text"


def encode_entries(
    role: EncoderRole, contents: Sequence[str], dimension: int, get_encoder: Callable[[], Encoder]
) -> pa.Table:
    """Cache entries for texts or image URIs. An unreadable file gets none, so the next run retries it."""
    if role != "image":
        vectors = get_encoder().encode(contents)
        results = [EncodedFile(vector, None) for vector in vectors]
        return _build_entries(list(map(compute_text_key, contents)), results, dimension)
    keys: list[str] = []

    def read_files() -> Iterator[bytes]:
        for content in read_ahead(_read_file, contents, each=2):
            if content is not None:
                keys.append(compute_content_key(content))  # of the encoded bytes: the file may have changed
                yield content

    return _build_entries(keys, list(get_encoder().encode_files(read_files())), dimension)


def _read_file(uri: str) -> bytes | None:
    try:
        return read_image(Location(uri))
    except UserError:
        return None


def _build_entries(keys: Sequence[str], results: Sequence[EncodedFile], dimension: int) -> pa.Table:
    errors = [result.error for result in results]
    vectors = np.zeros((len(results), dimension), dtype=np.float32)
    for index, result in enumerate(results):
        if result.vector is not None:
            vectors[index] = result.vector
    for row in np.flatnonzero(~np.isfinite(vectors).all(axis=1)):
        errors[row] = NOT_FINITE
    features = pa.FixedSizeListArray.from_arrays(vectors.ravel(), dimension)
    thumbnails = [result.thumbnail for result in results]
    return pa.table([keys, errors, features, thumbnails], schema=build_entry_schema(dimension))


class FeatureStore:
    """Reads vectors from the cache, and encodes the missing ones in this process. Thread-safe."""

    def __init__(
        self, encoders: EncoderPair, threads: int | None = None, load: Callable[..., Encoder] = load_encoder
    ) -> None:
        """`load(spec, modality, threads=threads)` is called at most once per encoder, on first use."""
        self.encoders = encoders
        self.encoded_count = 0  # of the inputs that the cache lacked
        self._specs = get_encoder_specs(encoders)
        is_fast = ComputeSettings("cpu").allow_optimized
        self.caches = {
            role: FeatureCache(get_cache_directory(spec, get_modality(role), is_fast), spec.dimension)
            for role, spec in self._specs.items()
        }
        self._load = functools.partial(load, threads=threads)
        self._loaded: dict[EncoderRole, Encoder] = {}
        self._lock = threading.Lock()

    def encode_items(
        self, rows: pa.Table, locate_image: Callable[[str], Location]
    ) -> tuple[pa.Table, dict[str, str]]:
        """From `ITEM_SCHEMA` to `ENCODED_ITEM_SCHEMA`, and the cause by id of each item that is left out.

        With ready features, `rows` must also have the columns `image_features` and `text_features`.
        """
        ids = rows["id"].to_pylist()
        columns = {name: rows[name] for name in ITEM_SCHEMA.names}
        columns["thumbnail"] = pa.nulls(len(rows), pa.large_binary())
        columns["retrieval_features"] = pa.array([[]] * len(rows), FEATURES_TYPE)
        columns |= {f"{m}_features": rows[f"{m}_features"] for m in MODALITIES if m not in self.caches}
        errors: dict[str, str] = {}
        for role in self.caches:
            inputs = rows["image_keys" if role == "image" else "texts"].to_pylist()
            counts = np.array([len(values) for values in inputs], dtype=np.int32)
            flat_inputs = list(itertools.chain.from_iterable(inputs))
            if role == "image":
                entries = self.get_entries(role, flat_inputs, lambda key: locate_image(key).uri)
                first_rows = pa.array(np.cumsum(counts) - counts, mask=counts == 0)
                columns["thumbnail"] = entries["thumbnail"].take(first_rows)
            else:
                entries = self.encode_texts(flat_inputs, role)
            owners = np.repeat(np.arange(len(rows)), counts)
            for owner, error in zip(owners, entries["problem"].to_pylist(), strict=True):
                if error:
                    errors.setdefault(ids[owner], error)
            columns[f"{role}_features"] = group_vectors(entries["features"], counts)
        table = pa.table({name: columns[name] for name in ENCODED_ITEM_SCHEMA.names}).cast(
            ENCODED_ITEM_SCHEMA
        )
        return table.filter([item_id not in errors for item_id in ids]) if errors else table, errors

    def encode_texts(self, texts: Sequence[str], role: EncoderRole = "text") -> pa.Table:
        """The cache entry of each text, in order."""
        keys = list(map(compute_text_key, texts))
        by_key: Mapping[str, str] = dict(zip(keys, texts, strict=True))
        return self.get_entries(role, keys, by_key.__getitem__)

    def get_entries(
        self, role: EncoderRole, keys: Sequence[str], get_content: Callable[[str], str]
    ) -> pa.Table:
        """The cache entry of each key, in order. `get_content` gives a missing key's text or image URI."""
        cache, dimension = self.caches[role], self._specs[role].dimension
        get_encoder = functools.partial(self._get_encoder, role)
        tables = [cache.find_entries(keys)]
        cached_keys = set(tables[0]["key"].to_pylist())
        missing = [key for key in dict.fromkeys(keys) if key not in cached_keys]
        for batch in itertools.batched(missing, ENTRIES_PER_FILE):
            tables.append(encode_entries(role, list(map(get_content, batch)), dimension, get_encoder))
            cache.add(tables[-1])
            with self._lock:
                self.encoded_count += len(tables[-1])
        placeholder = _build_entries([""], [EncodedFile(None, None, IMAGE_CHANGED)], dimension)
        entries = pa.concat_tables([placeholder, *tables])
        positions = {key: position for position, key in enumerate(entries["key"].to_pylist())}
        return entries.take(pa.array([positions.get(key, 0) for key in keys], pa.int64()))

    def _get_encoder(self, role: EncoderRole) -> Encoder:
        with self._lock:
            if role not in self._loaded:
                self._loaded[role] = self._load(self._specs[role], get_modality(role))
            return self._loaded[role]
