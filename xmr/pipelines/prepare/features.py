"""Where a dataset's vectors come from: the source itself, or the encoders through the feature cache."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xmr.core.encoder_spec import EncoderPair, EncoderSpec
from xmr.core.errors import UserError
from xmr.data.feature_cache import compute_text_key
from xmr.data.sources.item_table import SourceItem
from xmr.data.sources.items import SourceItems
from xmr.data.sources.rejects import Reject
from xmr.encoders.features import FeatureStore
from xmr.pipelines.prepare.encoding import fill_feature_cache


def get_training_texts(item: SourceItem) -> list[str]:
    """For an image with labels and no text, the label names stand in as one text."""
    return item.texts or ([", ".join(item.labels)] if item.image_keys and item.labels else [])


def is_pair(item: SourceItem) -> bool:
    return bool(item.feature_keys or (item.image_keys and get_training_texts(item)))


@dataclass(frozen=True)
class FeatureBatch:
    items: list[SourceItem]
    image: pa.FixedSizeListArray  # of each item's first image; null without one
    text: pa.FixedSizeListArray  # of all their training texts, in order
    text_counts: list[int]
    thumbnails: pa.Array


class ReadyFeatures:
    def __init__(self, items: SourceItems) -> None:
        self._items = items
        image, text = (EncoderSpec(kind="ready", dimension=width) for width in items.source.dimensions or ())
        self.encoders = EncoderPair(image=image, text=text, aligned=items.source.aligned)
        self.identity = ""  # the items' keys are hashes of the vectors themselves

    def get_label_vectors(self, names: list[str]) -> list[list[float]] | None:
        vectors = self._items.source.label_vectors
        return None if vectors is None else vectors.astype(np.float32).tolist()

    def iter_batches(self, size: int) -> Iterator[FeatureBatch]:
        for rows in itertools.batched(self._items.iter_with_features(), size):
            items, image, text = zip(*rows, strict=True)
            thumbnails = pa.nulls(len(rows), pa.binary())
            yield FeatureBatch(
                list(items), _stack_rows(image), _stack_rows(text), [1] * len(rows), thumbnails
            )


class EncodedFeatures:
    def __init__(self, items: SourceItems, encoders: EncoderPair) -> None:
        self._items, self.encoders = items, encoders.model_copy(update={"retrieval": None})
        self._store = FeatureStore(self.encoders)
        self.identity = "".join(cache.directory.name for cache in self._store.caches.values())
        # A bag of words puts no two label names closer than any others.
        self._encodes_label_names = encoders.text.kind != "words"

    def fill_cache(self) -> None:
        """Encode what the cache lacks, and reject what cannot be encoded."""
        items = self._items
        errors: dict[str, str] = {}

        def check_errors(new_errors: dict[str, str]) -> None:
            errors.update(new_errors)
            if len(items.rejects) + len(errors) > items.rejects.max_fraction * items.row_count:
                self._reject_inputs(errors)
                errors.clear()

        images = (image for item in items for image in zip(item.image_keys, item.image_uris, strict=True))
        texts = itertools.chain(
            (text for item in items for text in get_training_texts(item)),
            items.label_names if self._encodes_label_names else (),
        )
        self._reject_inputs(fill_feature_cache(self._store, images, texts, check_errors))

    def get_label_vectors(self, names: list[str]) -> list[list[float]] | None:
        if not (names and self._encodes_label_names):
            return None
        return list(self._store.encode_texts(names)["features"].to_pylist())

    def iter_batches(self, size: int) -> Iterator[FeatureBatch]:
        for items in itertools.batched(self._items, size):
            uris = {item.image_keys[0]: item.image_uris[0] for item in items if item.image_keys}
            positions = {key: position for position, key in enumerate(uris)}
            images = self._store.get_entries("image", list(uris), uris.__getitem__)
            if causes := pc.filter(images["problem"], pc.not_equal(images["problem"], "")).to_pylist():
                raise UserError(f"{causes[0]} Run the command again.")
            rows = [positions[item.image_keys[0]] if item.image_keys else None for item in items]
            images = images.take(pa.array(rows, pa.int64()))
            texts = list(map(get_training_texts, items))
            yield FeatureBatch(
                list(items),
                images["features"].combine_chunks(),
                self._store.encode_texts(list(itertools.chain(*texts)))["features"].combine_chunks(),
                list(map(len, texts)),
                images["thumbnail"].combine_chunks(),
            )

    def _reject_inputs(self, errors: dict[str, str]) -> None:
        """An item loses each image that failed, and is removed if it has none left or a text failed."""
        table, rejects = self._items.table, self._items.rejects
        changes: list[tuple[Reject, SourceItem | None]] = []
        for item in table if errors else ():
            images = dict(zip(item.image_keys, item.image_uris, strict=True))
            text_keys = errors.keys() & map(compute_text_key, item.texts)
            if key := next((key for key in (*text_keys, *images) if key in errors), None):
                reject = Reject(item.line, item.id, images.get(key, ""), errors[key])
                images = {key: uri for key, uri in images.items() if key not in errors}
                remainder = replace(item, image_keys=list(images), image_uris=list(images.values()))
                changes.append((reject, remainder if images and not text_keys else None))
        for reject, remaining_item in changes:
            rejects.rows.append(reject)
            if remaining_item:
                table.update_fields(remaining_item)
            else:
                table.remove([reject.line])
        rejects.check(self._items.row_count, len(table))


DatasetFeatures = ReadyFeatures | EncodedFeatures


def _stack_rows(vectors: tuple[np.ndarray, ...]) -> pa.FixedSizeListArray:
    return pa.FixedSizeListArray.from_arrays(np.concatenate(vectors), len(vectors[0]))
