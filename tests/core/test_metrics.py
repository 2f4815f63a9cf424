import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, ndcg_score

from xmr.core.metrics import SortedScores, compute_ideal_dcg


def sort_scores(scores, relevant):
    return SortedScores(np.array([scores], dtype=np.float32), np.array([relevant], dtype=bool))


def compute_reference_ap(hits):
    precisions = [sum(hits[: rank + 1]) / (rank + 1) for rank, hit in enumerate(hits) if hit]
    return sum(precisions) / len(precisions) if precisions else 0.0


def enumerate_orders(scores):
    """Every order of the gallery that agrees with the scores."""
    ties = [[i for i, s in enumerate(scores) if s == level] for level in sorted(set(scores), reverse=True)]
    return [sum(parts, ()) for parts in itertools.product(*map(itertools.permutations, ties))]


def test_average_precision_worked_by_hand():
    result = sort_scores([0.9, 0.8, -0.1, -0.5, -0.7], [0, 1, 1, 0, 1])
    assert result.compute_average_precision() == pytest.approx([(1 / 2 + 2 / 3 + 3 / 5) / 3])
    assert result.compute_average_precision(3) == pytest.approx(
        [(1 / 2 + 2 / 3) / 2]
    )  # by the hits in the top 3
    assert result.compute_average_precision(1) == [0]
    assert result.compute_average_precision(50) == result.compute_average_precision()


def test_a_query_with_no_hit_scores_zero():
    assert sort_scores([3, 2, 1], [0, 0, 0]).compute_average_precision() == [0]


@pytest.mark.parametrize("partner", [0, 17, 39])
def test_a_constant_score_does_no_better_than_chance_wherever_the_partner_is(partner):
    result = sort_scores([0.5] * 40, np.arange(40) == partner)
    assert result.compute_recall((np.array([0]), np.array([partner])), 10) == pytest.approx([10 / 40])
    assert result.compute_average_precision() == pytest.approx([np.mean(1 / np.arange(1, 41))])


def test_zero_ties_with_negative_zero():
    assert sort_scores([0.0, -0.0], [1, 0]).compute_average_precision() == pytest.approx([0.75])


galleries = st.lists(
    st.tuples(st.sampled_from([-2.5, 0.0, 0.25, 7.0]), st.sampled_from([0, 0, 0.5, 1]), st.booleans()),
    min_size=1,
    max_size=6,
)


@given(st.lists(galleries, min_size=1, max_size=3), st.integers(1, 7))
def test_each_metric_is_the_mean_over_all_orders_of_ties(queries, k):
    width = min(map(len, queries))
    scores, gains, partners = np.array([query[:width] for query in queries]).transpose(2, 0, 1)
    result = SortedScores(scores, gains > 0)
    found = np.transpose(
        [
            result.compute_average_precision(),
            result.compute_average_precision(k),
            result.compute_dcg(gains, k),
            result.compute_recall(partners.nonzero(), k),
        ]
    )
    for query, figures in enumerate(found):
        expected = [
            (
                compute_reference_ap([gains[query, i] > 0 for i in order]),
                compute_reference_ap([gains[query, i] > 0 for i in order[:k]]),
                sum(gains[query, i] / np.log2(rank + 2) for rank, i in enumerate(order[:k])),
                any(partners[query, i] for i in order[:k]),
            )
            for order in enumerate_orders(list(scores[query]))
        ]
        assert figures == pytest.approx(np.mean(expected, axis=0), abs=1e-6)


def test_average_precision_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    scores, relevant = rng.normal(size=(20, 3000)).astype(np.float32), rng.random((20, 3000)) < 0.2
    expected = [average_precision_score(hits, row) for hits, row in zip(relevant, scores, strict=True)]
    assert SortedScores(scores, relevant).compute_average_precision() == pytest.approx(expected, abs=1e-5)


def test_ndcg_agrees_with_scikit_learn_with_ties():
    rng = np.random.default_rng(1)
    scores, gains = rng.integers(-20, 20, size=(30, 200)) / 4, rng.integers(4, size=(30, 200)) / 3
    found = SortedScores(scores, gains > 0).compute_dcg(gains, 10) / compute_ideal_dcg(gains, 10)
    assert found.mean() == pytest.approx(ndcg_score(gains, scores, k=10))
