"""Reads a dataset's items and encodes the queries that its models' search is fitted on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xmr.core.encoder_spec import MODALITIES, EncoderPair
from xmr.core.errors import RunError, UserError
from xmr.core.progress import print_status
from xmr.core.storage import Location
from xmr.data.dataset import Dataset
from xmr.data.item import ENCODED_ITEM_SCHEMA, FEATURES_TYPE, group_vectors
from xmr.data.sources.judged_queries import JudgedQuery, read_judged_queries
from xmr.encoders.features import FeatureStore
from xmr.encoders.registry import describe_text_encoder
from xmr.evaluation.judged import drop_unknown_ids
from xmr.evaluation.query_encoding import encode_query_images, encode_query_texts
from xmr.model.model import Model
from xmr.pipelines.prepare import fill_feature_cache
from xmr.search.encoding import Encoders
from xmr.search.gallery import Gallery
from xmr.search.keywords.spelling import correct_spelling
from xmr.search.keywords.tokens import hash_term
from xmr.search.segment import Segment
from xmr.training.search.data import QueryFeatures, QueryKind, QuerySet, SearchData
from xmr.training.search.generated_queries import generate_queries, list_unrelated_queries
from xmr.training.search.settings import SearchFitConfig

MIN_HELD_OUT_ITEMS = 50  # with fewer, queries are generated from training items too


def build_search_data(dataset: Dataset, queries_file: Location | None, config: SearchFitConfig) -> SearchData:
    judged = _read_known_queries(dataset, queries_file, config) if queries_file else []
    rows = _sample_rows(dataset, {item_id for query in judged for item_id in query.gains}, config)
    encoders = _add_retrieval_encoder(dataset.manifest.encoders, rows, config)
    query_encoders = Encoders(encoders)
    store = FeatureStore(encoders, load=query_encoders.load_encoder)
    items = _convert_to_items(rows, store)
    splits = rows["split"].to_numpy()
    sources = np.flatnonzero(splits == "val")
    if len(sources) < MIN_HELD_OUT_ITEMS:
        sources = np.flatnonzero(splits != "test")
    query_sets = _create_feature_queries(items, sources[: config.generated_queries], encoders)
    gallery = Gallery.from_segment(Segment.build(Model.build_zero_shot([]), items))
    indexes = {item_id: index for index, item_id in enumerate(rows["id"].to_pylist())}
    judged_gains = [{indexes[i]: gain for i, gain in query.gains.items()} for query in judged]

    def add_texts(kind: QueryKind, entries: Sequence[tuple[str | None, dict[int, float]]]) -> None:
        texts = [
            correct_spelling(text, gallery, query_encoders.is_dictionary_word) for text, _ in entries if text
        ]
        if texts:
            query_sets.append(
                QuerySet(kind, encode_query_texts(store, texts), [g for text, g in entries if text])
            )

    if files := [query.image for query in judged if query.image]:
        gains = [each for query, each in zip(judged, judged_gains, strict=True) if query.image]
        query_sets.append(QuerySet("judged", encode_query_images(store, files), gains))
    add_texts("judged", [(query.text, each) for query, each in zip(judged, judged_gains, strict=True)])
    if query_encoders.has_encoder("text"):
        generated = generate_queries(gallery, sources.tolist(), config.generated_queries)
        add_texts(
            "generated", [(text, dict.fromkeys(found.tolist(), 1.0)) for text, found in generated.items()]
        )
        add_texts("unrelated", [(text, {}) for text in list_unrelated_queries(gallery)])
    return SearchData(items, encoders, query_sets)


def _read_known_queries(dataset: Dataset, file: Location, config: SearchFitConfig) -> list[JudgedQuery]:
    ids = {item_id for batch in dataset.iter_batches(["id"]) for item_id in batch["id"].to_pylist()}
    queries, unknown_count = drop_unknown_ids(read_judged_queries(file), ids.__contains__)
    if unknown_count:
        print_status(f"{unknown_count:,} ids in {file} are not in {dataset.manifest.name}, and are left out.")
    return queries[:: -(-len(queries) // config.max_judged_queries)]


def _sample_rows(dataset: Dataset, judged_ids: set[str], config: SearchFitConfig) -> pa.Table:
    fraction = config.max_gallery_items / sum(dataset.manifest.splits.values())
    columns = ("id", "split", "text", "labels", "metadata", "image_features", "text_features")
    return pa.Table.from_batches(
        batch.filter(
            [i in judged_ids or hash_term(i) % 2**32 < fraction * 2**32 for i in batch["id"].to_pylist()]
        )
        for batch in dataset.iter_batches(columns)
    ).combine_chunks()


def _add_retrieval_encoder(encoders: EncoderPair, rows: pa.Table, config: SearchFitConfig) -> EncoderPair:
    if encoders.text.kind in ("ready", "words") or not len(pc.list_flatten(rows["text"])):
        return encoders
    try:
        spec = describe_text_encoder(config.retrieval_encoder)
    except (RunError, UserError) as error:
        print_status(f"Going on without a text retrieval encoder: {error}")
        return encoders
    return encoders if spec == encoders.text else encoders.model_copy(update={"retrieval": spec})


def _convert_to_items(rows: pa.Table, store: FeatureStore) -> pa.Table:
    """As `ENCODED_ITEM_SCHEMA`, with each item's first image only."""
    images, text_counts = rows["image_features"], pc.list_value_length(rows["text"]).to_numpy()
    no_vectors = pa.array([[]] * len(rows), FEATURES_TYPE)
    columns: dict[str, Any] = {name: rows[name] for name in ("id", "labels", "metadata")} | {
        "texts": rows["text"],
        "image_keys": [[]] * len(rows),
        "thumbnail": pa.nulls(len(rows)),
        "image_features": group_vectors(images.drop_null(), images.is_valid().to_numpy()),
        "text_features": rows["text_features"].cast(FEATURES_TYPE),
        "retrieval_features": no_vectors,
    }
    if store.encoders.text.kind != "ready":  # label names stand in for missing texts in training only
        columns["text_features"] = pc.if_else(text_counts > 0, columns["text_features"], no_vectors)
    if store.encoders.retrieval:
        texts = pc.list_flatten(rows["text"]).to_pylist()
        fill_feature_cache(store, (), texts)
        columns["retrieval_features"] = group_vectors(
            store.encode_texts(texts, "retrieval")["features"], text_counts
        )
    return pa.table(columns).select(ENCODED_ITEM_SCHEMA.names).cast(ENCODED_ITEM_SCHEMA)


def _create_feature_queries(items: pa.Table, sources: np.ndarray, encoders: EncoderPair) -> list[QuerySet]:
    """Items' own images, and ready text features, as queries for the other items with the same labels."""
    label_sets = [frozenset(labels) for labels in items["labels"].to_pylist()]
    members: dict[frozenset[str], list[int]] = {}
    for index, labels in enumerate(label_sets):
        members.setdefault(labels, []).append(index)
    query_sets = []
    for modality in MODALITIES if encoders.text.kind == "ready" else MODALITIES[:1]:
        column = items[f"{modality}_features"]
        usable = [
            i for i in sources.tolist() if label_sets[i] and members[label_sets[i]][1:] and len(column[i])
        ]
        if usable:
            features = QueryFeatures(modality, np.array([column[i][0].values.to_numpy() for i in usable]))
            gains = [{other: 1.0 for other in members[label_sets[i]] if other != i} for i in usable]
            query_sets.append(QuerySet("generated", features, gains, usable))
    return query_sets
