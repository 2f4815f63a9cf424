import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.samples import make_synthetic_arrays, publish_arrays
from tests.search.models import open_unregistered_retriever
from tests.search.shop import list_ids
from xmr.data.item import Item
from xmr.model.model import normalize_rows
from xmr.search import ranking, segment_files
from xmr.search.ann import build_ann_index, frontier, load_ann_index, pack_bitmap, quantized

ROWS = 4000


def sample_dense(rng, count, offset):
    """Two modalities see the same twelve traits, each from its own offset."""
    traits = rng.normal(size=(count, 12)) @ np.random.default_rng(1).normal(size=(12, 48))
    return normalize_rows(traits + rng.normal(size=traits.shape) + 4 * offset).astype(np.float32)


def sample_mixtures(rng, count, _offset):
    """Mixtures of twenty signed vectors, each nearly pure."""
    pure = np.random.default_rng(1).normal(size=(20, 24)) / 5
    return (rng.dirichlet(np.full(20, 0.05), count) @ pure).astype(np.float32)


@pytest.fixture(scope="module", params=[sample_dense, sample_mixtures])
def built_index(request, tmp_path_factory):
    rng = np.random.default_rng(0)
    vectors, stem = request.param(rng, ROWS, 1), tmp_path_factory.mktemp("index") / "image.item"
    index = build_ann_index(
        vectors, [request.param(rng, 400, -1)], "labels" if request.param is sample_mixtures else "item"
    )
    index.save(stem)
    return load_ann_index(stem, index.settings, vectors), vectors, request.param(rng, 100, -1)


def measure_recall(index, vectors, queries, mask, k, depth=None):
    allowed = None if mask.all() else pack_bitmap(mask)
    found = []
    for query in queries:
        rows = index.find_candidates(query, depth or k, allowed)
        assert len(rows) < ROWS / 4
        found.append(min(k, np.sum(vectors[rows] @ query >= np.sort(vectors[mask] @ query)[-k] - 2e-6)) / k)
    return np.mean(found)


@pytest.mark.parametrize(("fraction", "k"), [(1, 10), (1, 100), (0.2, 10)])
def test_unseen_queries_find_their_best_rows(built_index, fraction, k):
    index, vectors, queries = built_index
    mask = np.random.default_rng(2).random(ROWS) < fraction
    assert measure_recall(index, vectors, queries, mask, k) >= (
        0.99 if index.settings.kind == "frontier" else 0.95
    )


@given(st.sets(st.integers(0, ROWS - 1), max_size=30))
def test_a_narrow_filter_yields_its_rows_and_never_a_padding_id(built_index, rows):
    index, _, queries = built_index
    found = index.find_candidates(queries[0], 10, pack_bitmap(np.isin(np.arange(ROWS), list(rows)))).tolist()
    assert set(found) <= rows
    assert len(found) == len(set(found)) >= min(10, len(rows))


def test_a_label_too_rare_for_a_plain_sample_still_finds_its_items(monkeypatch):
    monkeypatch.setattr(frontier, "ROUND_QUERIES", 32)
    rng = np.random.default_rng(0)

    def sample_probabilities(count):
        """Eight common labels, and twelve items for each of four rare ones."""
        labels = np.concatenate([np.repeat(np.arange(8, 12), 12), rng.integers(8, size=count - 48)])
        return (np.eye(12)[labels] + 0.02 * rng.random((count, 12))).astype(np.float32)

    vectors = sample_probabilities(50_000)
    index = build_ann_index(vectors, [sample_probabilities(50_000)], "labels")
    assert index.ends[index.settings.depth] < len(vectors) / 20
    assert measure_recall(index, vectors, sample_probabilities(48), np.ones(len(vectors), bool), 10) == 1


def test_there_is_no_index_where_the_target_is_out_of_reach(monkeypatch):
    monkeypatch.setattr(quantized, "CANDIDATE_COUNTS", (10,))
    rng = np.random.default_rng(0)
    assert build_ann_index(sample_dense(rng, ROWS, 1), [sample_dense(rng, 50, -1)], "item") is None


def test_the_stated_recall_is_that_of_unseen_queries(built_index):
    index, vectors, queries = built_index
    measured = measure_recall(index, vectors, queries, np.ones(ROWS, bool), 10, depth=ranking.SERVED_DEPTH)
    assert index.settings.recall == pytest.approx(measured, abs=0.02)


def test_the_binary_index_finds_the_least_hamming_distances(tmp_path):
    rng = np.random.default_rng(0)
    codes, mask = np.sign(rng.normal(size=(500, 24))).astype(np.float32), rng.random(500) < 0.5
    index = build_ann_index(codes, [], "hash")
    index.save(tmp_path / "hash")
    for query in codes[:20]:
        rows = load_ann_index(tmp_path / "hash", index.settings, codes).find_candidates(
            query, 10, pack_bitmap(mask)
        )
        assert mask[rows].all()
        assert sorted(codes[rows] @ query) == sorted(codes[mask] @ query)[-10:]


def test_an_indexed_gallery_ranks_like_an_exact_one_through_writes_and_filters(home, monkeypatch):
    arrays = make_synthetic_arrays(items=3000)
    dataset = publish_arrays("large", arrays)
    exact = open_unregistered_retriever(dataset)
    monkeypatch.setattr(segment_files, "MAX_EXACT_ROWS", 1000)
    monkeypatch.setattr(ranking, "MAX_EXACT_ITEMS", 0)
    indexed = open_unregistered_retriever(dataset)
    assert (len(exact.describe()["index_recall"]), len(indexed.describe()["index_recall"])) == (0, 6)
    exact.index.remove([str(n) for n in range(100, 600)])
    features = {f"{modality}_features": arrays[modality][:1].tolist() for modality in ("image", "text")}
    exact.index.put([Item(id="new", **features)])
    indexed.index.refresh()
    for options in (
        {},
        {"modality": "text", "k": 50},
        {"labels": ["label1", "label2"]},
        {"focus": 0, "target": "image"},
        {"target": "image"},
        {"focus": 1, "target": "text"},
    ):
        hit_count = 0
        for n in range(40):
            expected, found = (set(list_ids(each.search(id=str(n), **options))) for each in (exact, indexed))
            assert len(found) == options.get("k", 10)
            hit_count += len(expected & found) / len(found)
        assert hit_count / 40 >= 0.95, options
    pages = [list_ids(indexed.search(id="0", k=900, offset=start)) for start in (0, 900, 1800)]
    assert len({item_id for page in pages for item_id in page}) == sum(map(len, pages)) == 2501
