import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import ndcg_score

from xmr.core.errors import UserError
from xmr.data.sources.judged_queries import JudgedQuery
from xmr.evaluation import judged


@given(st.lists(st.sampled_from([0, 0, 0, 0.5, 1, 2]), min_size=2, max_size=30).filter(any))
def test_the_metrics_equal_their_references(gains):
    ids = [str(rank) for rank in range(len(gains))]
    ndcg, *others = judged.score_ranking(ids, {i: gain for i, gain in zip(ids, gains, strict=True) if gain})
    assert ndcg == pytest.approx(ndcg_score([gains], [-np.arange(len(gains))], k=10))
    assert others == [any(gains[:1]), any(gains[:10]), 1 / (1 + np.flatnonzero(gains)[0])]


def test_the_interval_is_students():
    rows = np.random.default_rng(0).random((12, len(judged.METRICS)))
    expected = stats.ttest_1samp(rows[:, 0], 0).confidence_interval()
    assert judged._summarize_scores(rows.tolist())["intervals"]["ndcg@10"] == pytest.approx(expected)


def test_a_query_for_removed_items_does_not_count_as_unanswerable():
    gains = {"kept": {"a": 1, "gone": 1}, "dropped": {"gone": 1}, "unanswerable": {}}
    queries = [JudgedQuery(text, None, "", each) for text, each in gains.items()]
    kept, unknown_count = judged.drop_unknown_ids(queries, "a".__eq__)
    assert ({q.text: q.gains for q in kept}, unknown_count) == ({"kept": {"a": 1}, "unanswerable": {}}, 1)
    with pytest.raises(UserError, match="No id in the queries file"):
        judged.drop_unknown_ids(queries, "b".__eq__)
