"""The item: one type and one set of limits, from the readers to the HTTP response."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
import pyarrow as pa
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, FiniteFloat, model_validator

MAX_NAME_CHARACTERS = 1000  # of an id or a label
MAX_TEXT_CHARACTERS = 100_000
MAX_TEXTS = 256
MAX_IMAGES = 256
MAX_LABELS = 1000
MAX_FEATURES = 65_536
MAX_FEATURE_MAGNITUDE = 1e12  # sums of squares must fit in float32
MAX_METADATA_BYTES = 64 << 10  # as JSON; every search result repeats it

# An item as it is stored. Images are stored apart, under the hash of their bytes.
ITEM_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "texts": pa.list_(pa.string()),
        "labels": pa.list_(pa.string()),
        "metadata": pa.string(),  # a JSON object
        "image_keys": pa.list_(pa.string()),
    }
)
FEATURES_TYPE = pa.list_(pa.list_(pa.float32()))
# An item with its encoder outputs, as an index is built from it. A list is empty, never null.
ENCODED_ITEM_SCHEMA = pa.schema(
    [
        *ITEM_SCHEMA,
        ("thumbnail", pa.large_binary()),  # JPEG of the first image; null without one
        ("image_features", FEATURES_TYPE),  # one row per image
        ("text_features", FEATURES_TYPE),  # one row per text; ready features have rows but no texts
        ("retrieval_features", FEATURES_TYPE),  # one row per text, from `EncoderPair.retrieval`
    ]
)


def group_vectors(vectors: pa.ChunkedArray, counts: np.ndarray) -> pa.Array:
    """A column of `FEATURES_TYPE`, in which item i has the next `counts[i]` of `vectors`."""
    offsets = np.append(0, np.cumsum(counts)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, vectors.combine_chunks().cast(FEATURES_TYPE.value_type))


def _require_non_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("it is blank")
    return text


def check_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    try:
        size = len(json.dumps(metadata, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"it must be plain JSON ({error})") from error
    if size > MAX_METADATA_BYTES:
        raise ValueError(f"it has {size:,} bytes as JSON, and the limit is {MAX_METADATA_BYTES:,}")
    return metadata


def find_exceeded_limit(
    item_id: str, texts: Sequence[str], labels: Sequence[str], image_count: int
) -> str | None:
    """A message if `Item` would refuse these. Readers call it, since a model per row is slow."""
    if len(item_id) > MAX_NAME_CHARACTERS:
        return f"The id is longer than {MAX_NAME_CHARACTERS:,} characters."
    if texts and max(map(len, texts)) > MAX_TEXT_CHARACTERS:
        return f"The text is longer than {MAX_TEXT_CHARACTERS:,} characters."
    if labels and max(map(len, labels)) > MAX_NAME_CHARACTERS:
        return f"A label is longer than {MAX_NAME_CHARACTERS:,} characters."
    for name, count, limit in (
        ("texts", len(texts), MAX_TEXTS),
        ("labels", len(labels), MAX_LABELS),
        ("images", image_count, MAX_IMAGES),
    ):
        if count > limit:
            return f"An item may have at most {limit:,} {name}."
    return None


NonBlank = AfterValidator(_require_non_blank)
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARACTERS), NonBlank]
ItemText = Annotated[str, Field(min_length=1, max_length=MAX_TEXT_CHARACTERS), NonBlank]
Labels = Annotated[list[Name], Field(max_length=MAX_LABELS, fail_fast=True)]
Feature = Annotated[FiniteFloat, Field(ge=-MAX_FEATURE_MAGNITUDE, le=MAX_FEATURE_MAGNITUDE)]
Features = Annotated[list[Feature], Field(min_length=1, max_length=MAX_FEATURES, fail_fast=True)]
Metadata = Annotated[dict[str, Any], AfterValidator(check_metadata)]


class Item(BaseModel):
    """Images and texts, or their features where the model was trained on ready features."""

    model_config = ConfigDict(extra="forbid")

    id: Name
    images: Annotated[list[bytes], Field(max_length=MAX_IMAGES)] = []  # the bytes of image files
    texts: Annotated[list[ItemText], Field(max_length=MAX_TEXTS)] = []
    labels: Labels = []
    metadata: Metadata = {}
    image_features: Annotated[list[Features], Field(max_length=MAX_IMAGES)] = []
    text_features: Annotated[list[Features], Field(max_length=MAX_TEXTS)] = []

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if not (self.images or self.texts or self.image_features or self.text_features):
            raise ValueError("an item needs an image, a text or features")
        return self
