"""From a collection's rows to the features that one model version needs."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xmr.core.encoder_spec import MODALITIES, Modality
from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data.collection.rows import READY, build_content_rows, compute_encoder_key, replace_columns
from xmr.data.collection.transaction import Change
from xmr.data.feature_cache import compute_content_key
from xmr.data.item import FEATURES_TYPE, ITEM_SCHEMA, Item, group_vectors
from xmr.encoders import images
from xmr.encoders.base import Encoder
from xmr.encoders.features import FeatureStore
from xmr.encoders.registry import load_encoder
from xmr.model.bundle import Bundle
from xmr.model.stored_projections import ModelWithProjections

INPUT_COLUMNS: dict[Modality, str] = {"image": "image_keys", "text": "texts"}
ITEM_INPUT_SCHEMA = pa.schema(
    [*ITEM_SCHEMA, ("image_features", FEATURES_TYPE), ("text_features", FEATURES_TYPE)]
)


class ItemEncoder:
    """Uses the features that a row stores if they are this model's, and otherwise the feature cache."""

    def __init__(
        self, bundle: Bundle, threads: int | None = None, load: Callable[..., Encoder] = load_encoder
    ) -> None:
        self.bundle, self.encoders = bundle, bundle.manifest.encoders
        self.model = ModelWithProjections.model_construct(**dict(bundle.model))
        self.feature_store = FeatureStore(self.encoders, threads, load)
        self.takes_features = self.encoders.image.kind == READY
        self._encoder_keys = {
            modality: compute_encoder_key(self.encoders[modality]) for modality in MODALITIES
        }

    def select_inputs(self, rows: pa.Table) -> pa.Table:
        """`rows` without the images and texts whose features they store."""
        columns = {}
        for modality, name in INPUT_COLUMNS.items():
            if (is_stored := self._has_stored_features(rows, modality)).any():
                columns[name] = pc.if_else(is_stored, pa.scalar([], rows[name].type), rows[name])
        return replace_columns(rows, **columns) if columns else rows

    def find_mismatches(self, rows: pa.Table) -> dict[str, str]:
        """The cause, by id, for each row that is of the wrong kind for this model."""
        errors: dict[str, str] = {}
        if self.takes_features:
            has_features = np.zeros(len(rows), dtype=bool)
            for modality in MODALITIES:
                has_features |= self._has_stored_features(rows, modality)
                column, dimension = rows[f"{modality}_features"], self.encoders[modality].dimension
                lengths = pc.list_value_length(pc.list_flatten(column)).to_numpy()
                for index in np.flatnonzero(lengths != dimension):
                    item_id = rows["id"][pc.list_parent_indices(column)[index].as_py()].as_py()
                    errors[item_id] = (
                        f"This model's {modality} features have {dimension} numbers, not {lengths[index]}."
                    )
            is_wrong = ~has_features | (pc.list_value_length(rows["image_keys"]).to_numpy() > 0)
            cause = "An item of this model needs image_features or text_features, and no image."
        else:
            is_wrong = np.logical_or(
                *(_equals(rows[f"{modality}_encoder"], READY) for modality in MODALITIES)
            )
            cause = "An item of this model needs an image or a text, not features."
        return errors | dict.fromkeys(rows["id"].filter(is_wrong).to_pylist(), cause)

    def encode(
        self, rows: pa.Table, locate_image: Callable[[str], Location]
    ) -> tuple[pa.Table, dict[str, str]]:
        """From `CONTENT_SCHEMA` to `ENCODED_ITEM_SCHEMA`, and the cause by id of each failed item."""
        mismatches = self.find_mismatches(rows)
        rows = exclude_ids(rows, mismatches)
        encoded, errors = self.feature_store.encode_items(self.select_inputs(rows), locate_image)
        rows = exclude_ids(rows, errors)
        columns = {name: rows[name] for name in INPUT_COLUMNS.values()}
        columns["thumbnail"] = pc.coalesce(rows["thumbnail"], encoded["thumbnail"])
        for modality in () if self.takes_features else MODALITIES:
            if (is_stored := self._has_stored_features(rows, modality)).any():
                name = f"{modality}_features"
                columns[name] = pc.if_else(is_stored, rows[name], encoded[name])
        if self.encoders.retrieval and "text_features" in columns:  # `select_inputs` left those texts out
            entries = self.feature_store.encode_texts(pc.list_flatten(rows["texts"]).to_pylist(), "retrieval")
            text_counts = pc.list_value_length(rows["texts"]).to_numpy()
            columns["retrieval_features"] = group_vectors(entries["features"], text_counts)
        if rows["projections"].null_count < len(rows):
            for row in rows.filter(rows["projections"].is_valid()).to_pylist():
                features = {modality: row[f"{modality}_features"] for modality in MODALITIES}
                self.model.add_projections(self.bundle.manifest.key, row["projections"], features)
        return replace_columns(encoded, **columns), mismatches | errors

    def build_change(self, items: Sequence[Item]) -> Change:
        """Encodes the items into the feature cache. Raises `UserError` if this model cannot use one."""
        contents, fields = {}, []
        for item in items:
            if item.texts and item.text_features and len(item.texts) != len(item.text_features):
                raise UserError("An item needs one row of text_features for each of its texts.")
            item_images = {compute_content_key(content): content for content in item.images}
            contents.update(item_images)
            fields.append(
                dict(item)
                | {
                    "labels": list(dict.fromkeys(label.strip() for label in item.labels)),
                    "metadata": json.dumps(item.metadata, ensure_ascii=False),
                    "image_keys": list(item_images),
                }
            )
        rows = build_content_rows(pa.Table.from_pylist(fields, ITEM_INPUT_SCHEMA))
        if not (errors := self.find_mismatches(rows)) and not self.takes_features:
            with tempfile.TemporaryDirectory() as directory:
                for key, content in contents.items():
                    Path(directory, key).write_bytes(content)
                _, errors = self.feature_store.encode_items(rows, Location.of(directory).__truediv__)
            for item in items:
                for content in item.images if item.id in errors else ():
                    images.decode(content)  # raises the specific error, such as `TooLarge`
        for item_id, cause in errors.items():
            raise UserError(cause if len(items) == 1 else f"Item {item_id!r}: {cause}")
        return Change(rows, images=contents)

    def _has_stored_features(self, rows: pa.Table, modality: Modality) -> np.ndarray:
        return _equals(rows[f"{modality}_encoder"], self._encoder_keys[modality])


def exclude_ids(rows: pa.Table, ids: dict[str, str]) -> pa.Table:
    return (
        rows.filter([item_id not in ids for item_id in rows["id"].to_pylist()]) if ids and len(rows) else rows
    )


def _equals(column: pa.ChunkedArray, value: str) -> np.ndarray:
    return np.array([entry == value for entry in column.to_pylist()], dtype=bool)
