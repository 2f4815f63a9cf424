"""Brings a model version's stored index up to date. Much new content is encoded on Ray first."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from xmr.core.errors import UserError
from xmr.core.workspace import ModelVersion
from xmr.data.collection.store import Collection
from xmr.model import migration
from xmr.model.bundle import Bundle
from xmr.pipelines.prepare import fill_feature_cache
from xmr.search.index_store import IndexManifest, IndexStore
from xmr.search.item_encoder import ItemEncoder


def update_index(version: ModelVersion, encoder: ItemEncoder | None = None) -> IndexManifest:
    """Verifies the bundle and the index. Afterwards a replica can load `version` without encoding."""
    encoder = encoder or ItemEncoder(Bundle.open(version.bundle))
    collection = migration.open_collection(version)
    collection.require()
    collection.delete_old_versions()
    store = IndexStore(collection, encoder)
    if (manifest := store.find_manifest()) is None or store.is_outdated(manifest):
        encode_rows(encoder, collection, lambda: collection.read_snapshot().read_items())
    manifest = store.update_index().manifest
    encode_rows(
        encoder, collection, lambda: collection.read_snapshot().read_changes(manifest.collection_version)
    )
    if manifest.errors and not manifest.item_count:
        item_id, cause = next(iter(manifest.errors.items()))
        raise UserError(
            f"{version} can search none of the items of {version.name}, such as {item_id!r}: {cause} "
            f"To serve its own items, run `xmr sync {version} SOURCE` first."
        )
    return manifest


def encode_rows(
    encoder: ItemEncoder, collection: Collection, read_rows: Callable[[], Iterable[pa.Table]]
) -> dict[str, str]:
    """Fill the feature cache for `CONTENT_SCHEMA` or `INCOMING_SCHEMA` rows. Returns causes by key."""
    if encoder.takes_features:
        return {}

    def iterate_images() -> Iterator[tuple[str, str]]:
        for rows in read_rows():
            keys = pc.list_flatten(encoder.select_inputs(rows)["image_keys"]).to_pylist()
            if "image_uris" in rows.column_names:
                yield from zip(keys, pc.list_flatten(rows["image_uris"]).to_pylist(), strict=True)
            else:
                yield from ((key, collection.locate_image(key).uri) for key in keys)

    def iterate_texts() -> Iterator[str]:
        for rows in read_rows():
            inputs = rows if encoder.encoders.retrieval else encoder.select_inputs(rows)
            yield from pc.list_flatten(inputs["texts"]).to_pylist()

    return fill_feature_cache(encoder.feature_store, iterate_images(), iterate_texts())
