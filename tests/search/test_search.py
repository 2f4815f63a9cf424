"""Searches of one modality, by a trained model."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.samples import compute_all_scores, make_synthetic_arrays, publish_arrays
from tests.search.models import open_unregistered_retriever
from tests.search.shop import list_ids
from xmr.core import workspace
from xmr.core.errors import NotFound, UserError
from xmr.model.bundle import write_bundle
from xmr.model.model import Model
from xmr.pipelines.sync import sync_from_dataset
from xmr.search.query import Query, Selection
from xmr.search.retriever import Retriever

TOLERANCE = 1e-3  # as docs/search.md states


@pytest.fixture(scope="module")
def dataset():
    return publish_arrays("searched")


@pytest.fixture(scope="module")
def pairs(dataset):
    return dataset.read("train", "val", "test")


@pytest.fixture(scope="module")
def retriever(dataset):
    return open_unregistered_retriever(dataset)


@pytest.mark.parametrize("focus", [0.0, 0.25, None, 0.8, 1.0])
@pytest.mark.parametrize(("direction", "target"), [("t2i", "image"), ("i2t", "text")])
def test_search_equals_the_offline_ranking(retriever, pairs, direction, target, focus):
    offline = compute_all_scores(retriever.model, pairs, direction, "default" if focus is None else focus)
    features = pairs.text if target == "image" else pairs.image
    for row in range(0, len(pairs), 17):
        for query in ({"id": str(row)}, {"features": features[row]}):
            results = retriever.search(**query, target=target, focus=focus, k=20)["results"]
            found = [result["score"] for result in results]
            assert found == pytest.approx(np.sort(offline[row])[::-1][:20], abs=TOLERANCE)
            assert found == pytest.approx([offline[row, int(r["id"])] for r in results], abs=TOLERANCE)


@given(st.sets(st.integers(0, 4), min_size=1, max_size=3), st.integers(1, 100))
def test_a_filter_returns_the_best_k_of_the_items_with_all_its_labels(retriever, pairs, labels, k):
    having = {str(row) for row in np.flatnonzero(pairs.labels[:, list(labels)].all(axis=1))}
    everything = list_ids(retriever.search(id="3", focus=1, k=len(pairs)))
    filtered = retriever.search(id="3", focus=1, k=k, labels=[f" LABEL{label}" for label in labels])
    assert list_ids(filtered) == [id_ for id_ in everything if id_ in having][:k]


def test_a_batch_of_different_queries_gives_each_its_own_response(retriever):
    queries = [
        Query(id=str(n), k=1 + n, focus=(0, 1, None)[n % 3], labels=["label1"] * (n % 2)) for n in range(12)
    ]
    batch = [retriever.validate_query(query) for query in queries]
    assert retriever.search_batch(batch) == [retriever.search_batch([query])[0] for query in batch]


def test_the_width_of_features_tells_their_modality(retriever, pairs):
    for modality in ("image", "text"):
        expected = list_ids(retriever.search(id="5", modality=modality))
        assert list_ids(retriever.search(features=getattr(pairs, modality)[5])) == expected
    assert list_ids(retriever.search(features=pairs.image[5], target="image", focus=1))[0] == "5"


def test_query_labels_are_the_models_likeliest(retriever, pairs):
    probabilities = retriever.model.project(pairs.text[7:8], "text").probabilities[0]
    predicted = retriever.search(id="7", modality="text")["query_labels"]
    assert [each["label"] for each in predicted] == [f"label{i}" for i in np.argsort(-probabilities)]
    assert predicted[0]["probability"] == pytest.approx(probabilities.max(), abs=1e-5)


def test_a_model_without_a_label_head_ignores_focus():
    arrays = make_synthetic_arrays()
    dataset = publish_arrays("aligned", arrays | {"text": arrays["image"] + 0.1, "aligned": True})
    directory = workspace.get_bundle_directory("aligned", "key")
    write_bundle(
        directory, Model.build_zero_shot(dataset.manifest.label_names), dataset.manifest.encoders, {}
    )
    sync_from_dataset("aligned", dataset)
    retriever = Retriever.open(workspace.ModelVersion("aligned", 1, "run", directory))
    responses = [retriever.search(id="9", focus=focus) for focus in (0, 0.5, 1)]
    assert responses[0] == responses[1] == responses[2]
    assert (list_ids(responses[0])[0], responses[0]["query_labels"]) == ("9", [])


def test_a_low_focus_ranks_whole_items_by_their_labels(retriever, pairs):
    def count_shared_labels(focus):
        rows = [[int(i) for i in list_ids(retriever.search(id=str(n), focus=focus))] for n in range(40)]
        return sum((pairs.labels[found] @ pairs.labels[n]).sum() for n, found in enumerate(rows))

    assert count_shared_labels(0) > count_shared_labels(1)


def test_a_larger_sample_extends_a_smaller_one(retriever):
    everything = [item["id"] for item in retriever.sample_items(Selection(k=1000))["results"]]
    assert sorted(everything, key=int) == [str(n) for n in range(240)]
    assert [item["id"] for item in retriever.sample_items(Selection(k=24))["results"]] == everything[:24]


@pytest.mark.parametrize(
    ("query", "error", "cause"),
    [
        ({}, UserError, "Search by a text"),
        ({"id": "1", "features": [1.0]}, UserError, "Search by a text"),
        ({"id": "nobody"}, NotFound, "no item 'nobody'"),
        ({"text": "a cat"}, UserError, "ready features"),
        ({"text": "  "}, UserError, "Invalid text: it is blank"),
        ({"features": [1.0, 2.0]}, UserError, "16 numbers, not 2"),
        ({"features": [float("nan")] * 16}, UserError, "finite"),
        ({"features": [1e30] * 16}, UserError, "Invalid features"),
        ({"id": "1", "ranking": "embedding"}, UserError, "needs `target`"),
        ({"id": "1", "ranking": "hash", "target": "image"}, UserError, "hash_bits"),
        ({"id": "1", "offset": 10_001}, UserError, "Invalid offset"),
        ({"id": "1", "k": 1001}, UserError, "Invalid k"),
        ({"id": "1", "focus": float("nan")}, UserError, "Invalid focus"),
        ({"id": "1", "labels": ["lable1"]}, UserError, "Did you mean 'label1'"),
        ({"image": "/no/such/file.png"}, NotFound, "no image file"),
    ],
)
def test_a_bad_query_names_its_cause(retriever, query, error, cause):
    with pytest.raises(error, match=cause):
        retriever.search(**query)
