import itertools

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from tests.samples import compute_all_scores
from xmr.data.pairs import Pairs
from xmr.model import pair_metrics
from xmr.model.model import Model, normalize_rows

MODEL = Model.build_zero_shot(["a", "b", "c"])


def make_pairs(image, text, labels, counts=None, keys=None):
    return Pairs(
        ids=np.arange(len(image)).astype(str),
        labels=np.array(labels, dtype=bool),
        image=np.array(image, dtype=np.float32),
        text=np.array(text, dtype=np.float32),
        text_counts=np.array(counts or [1] * len(image)),
        text_keys=np.array(keys or range(len(text))),
    )


def make_unit_vectors(*degrees):
    return [[np.cos(angle), np.sin(angle)] for angle in np.radians(degrees)]


def make_random_pairs(count, seed=0, label_probability=0.3):
    rng = np.random.default_rng(seed)
    image = rng.normal(size=(count, 5))
    return make_pairs(image, image + rng.normal(size=image.shape), rng.random((count, 3)) < label_probability)


def test_a_case_worked_by_hand():
    # The images find the texts 0 1 2, 0 1 2 and 2 1 0. The texts find the images 0 1 2, 1 2 0 and 2 1 0.
    pairs = make_pairs(
        make_unit_vectors(0, 25, 90), make_unit_vectors(10, 50, 80), [[1, 0, 0], [0, 1, 0], [1, 1, 0]]
    )
    result = pair_metrics.evaluate_rankings(MODEL, pairs)
    assert result["labels"] is None and result["item"] is None and result["default"] == result["embedding"]
    metrics = result["default"]
    assert metrics["map_i2t"] == pytest.approx(np.mean([(1 + 2 / 3) / 2, (1 / 2 + 2 / 3) / 2, 1]))
    assert metrics["map_t2i"] == pytest.approx(np.mean([(1 + 2 / 3) / 2, 1, 1]))
    assert metrics["map"] == pytest.approx((metrics["map_i2t"] + metrics["map_t2i"]) / 2)
    assert metrics["recall@1"] == pytest.approx(5 / 6)
    ndcg = pair_metrics.evaluate_per_query(MODEL, pairs)["i2t"]["ndcg@10"]
    assert ndcg[1] == pytest.approx((1 / np.log2(3) + 0.5 / 2) / (1 + 0.5 / np.log2(3)))
    assert pair_metrics.describe_gallery(pairs)["chance"] == pytest.approx((2 * 29 / 36 + 1) / 3)


def test_map_agrees_with_scikit_learn_across_blocks_and_leaves_out_unlabelled_queries(monkeypatch):
    monkeypatch.setattr(pair_metrics, "BLOCK_SCORES", 1)
    pairs = make_random_pairs(150)
    scores, relevant = (
        normalize_rows(pairs.image) @ normalize_rows(pairs.text).T,
        pairs.labels @ pairs.labels.T,
    )
    labelled = np.flatnonzero(pairs.labels.any(axis=1))
    metrics = pair_metrics.evaluate_ranking(MODEL, pairs)
    for name, matrix in (("map_i2t", scores), ("map_t2i", scores.T)):
        expected = np.mean([average_precision_score(relevant[i], matrix[i]) for i in labelled])
        assert metrics[name] == pytest.approx(expected, abs=1e-5)
    assert pair_metrics.describe_gallery(pairs)["unlabelled"] == 150 - len(labelled) > 0


def test_the_order_of_items_changes_nothing_even_when_most_scores_tie():
    pairs = make_random_pairs(60)
    pairs = make_pairs(
        make_unit_vectors(*np.arange(60) % 3 * 40), make_unit_vectors(*np.arange(60) % 2 * 25), pairs.labels
    )
    shuffled = pairs.take(np.random.default_rng(0).permutation(60))
    assert pair_metrics.evaluate_ranking(MODEL, shuffled) == pytest.approx(
        pair_metrics.evaluate_ranking(MODEL, pairs)
    )


def test_identical_texts_count_as_the_same_item():
    image, text, labels = make_unit_vectors(0, 20, 90), make_unit_vectors(1, 1, 90), np.eye(3)
    assert (
        pair_metrics.evaluate_ranking(MODEL, make_pairs(image, text, labels, keys=[7, 7, 8]))["recall@1"] == 1
    )
    assert pair_metrics.evaluate_ranking(MODEL, make_pairs(image, text, labels))["recall@1"] == pytest.approx(
        2 / 3
    )


def test_every_caption_is_a_query_and_an_item_scores_as_its_best_caption():
    pairs = make_pairs(
        make_unit_vectors(0, 90), make_unit_vectors(80, 5, 170, 60), [[1, 0, 0], [0, 1, 0]], counts=[3, 1]
    )
    assert compute_all_scores(MODEL, pairs, "i2t") == pytest.approx(np.cos(np.radians([[5, 60], [10, 30]])))
    actual = pair_metrics.evaluate_per_query(MODEL, pairs)
    assert actual["i2t"]["recall@1"].tolist() == [1, 0]
    assert actual["t2i"]["recall@1"].tolist() == [0, 1, 0, 1]


def test_another_gallery_has_no_partners_and_a_query_with_no_hit_scores_zero():
    queries = make_pairs(make_unit_vectors(0, 90), make_unit_vectors(0, 90), [[1, 0, 0], [0, 0, 1]])
    gallery = make_pairs(
        make_unit_vectors(10, 5, 80),
        make_unit_vectors(10, 5, 80),
        [[1, 0, 0], [0, 1, 0], [0, 1, 0]],
        keys=[7, 8, 9],
    )
    metrics = pair_metrics.evaluate_rankings(MODEL, queries, gallery)["default"]
    assert metrics["map"] == pytest.approx((1 / 2 + 0) / 2)
    assert metrics["recall@10"] is None
    assert pair_metrics.describe_gallery(queries, gallery)["gallery"] == 3


@pytest.mark.parametrize(("probability", "metric"), [(0.3, "map"), (0.9, "ndcg@10"), (0, "recall@10")])
def test_the_selection_metric_depends_on_the_relevant_fraction(probability, metric):
    pairs = make_random_pairs(80, label_probability=probability)
    metrics = pair_metrics.evaluate_ranking(MODEL, pairs)
    assert pair_metrics.describe_gallery(pairs)["selected_by"] == metric
    assert pair_metrics.compute_selection_score(MODEL, pairs) == (metrics[metric], metrics["recall@10"])


@pytest.mark.parametrize("seed", range(3))
def test_the_random_map_is_the_mean_over_all_permutations(seed):
    rng = np.random.default_rng(seed)
    queries, gallery = rng.random((9, 3)) < 0.4, rng.random((5, 3)) < 0.3
    precisions = [
        np.sum(np.cumsum(order) / np.arange(1, 6) * order) / max(sum(order), 1)
        for labels in queries[queries.any(axis=1)]
        for order in itertools.permutations(gallery @ labels)
    ]
    assert pair_metrics.compute_random_map(queries, gallery) == pytest.approx(np.mean(precisions))
    assert pair_metrics.compute_random_map(queries[:, :0], gallery[:, :0]) is None
