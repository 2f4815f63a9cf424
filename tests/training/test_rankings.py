import numpy as np
import pytest

from tests.samples import compute_all_scores, make_synthetic_arrays, publish_arrays
from tests.training.runs import TOWERS_ONLY, train_model
from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data.dataset import Dataset
from xmr.methods.configs import RankingConfig
from xmr.model import pair_metrics
from xmr.model.model import Model
from xmr.training.rankings.label_sets import factorize_overlap
from xmr.training.rankings.selection import select_candidate


def test_the_factors_multiply_to_whether_two_sets_overlap():
    sets = np.array([[1, 0, 0], [1, 1, 0], [0, 1, 1], [0, 0, 1], [1, 1, 1]], dtype=np.float32)
    image, text = factorize_overlap(sets, np.array([50, 9, 4, 2, 1], dtype=np.float32), 5, 0.1)
    members = [set(np.flatnonzero(row)) for row in sets]
    expected = [[0.9 * bool(a & b) + 0.1 * len(a & b) / len(a | b) for b in members] for a in members]
    assert image @ text.T == pytest.approx(np.array(expected), abs=1e-5)


@pytest.fixture(scope="module")
def model_and_test(session_home):
    dataset = publish_arrays("rankings", make_synthetic_arrays(items=900, noise=1.5))
    return train_model(dataset, epochs=12, **TOWERS_ONLY).model, dataset.read("test")


def test_the_default_ranking_has_the_recall_of_item_and_nearly_the_map_of_labels(model_and_test):
    metrics = pair_metrics.evaluate_rankings(*model_and_test)
    default, labels, item = metrics["default"], metrics["labels"], metrics["item"]
    assert labels["recall@10"] + 0.2 < default["recall@10"] > item["recall@10"] - 0.06
    assert item["map"] + 0.1 < default["map"] > labels["map"] - 0.03

    model, test = model_and_test
    without_bonus = model.replace(ranker=model.ranker.model_copy(update={"weight": 0, "slope": 0}))
    assert pair_metrics.evaluate_ranking(without_bonus, test)["recall@10"] < item["recall@10"] - 0.2
    untrained = train_model(Dataset.open("rankings"), epochs=1, lr=1e-12, **TOWERS_ONLY).model
    assert pair_metrics.evaluate_ranking(untrained, test)["map"] < item["map"] + 0.1


def test_items_with_all_of_the_querys_labels_come_before_those_with_one(home):
    rng = np.random.default_rng(0)
    labels = np.hstack([np.eye(4)[rng.integers(4, size=400)] for _ in ("kind", "colour")])
    image, text = (np.hstack([labels, rng.normal(size=(400, 8))]).astype(np.float32) for _ in range(2))
    arrays = make_synthetic_arrays(items=400, labels=8)
    dataset = publish_arrays("sure", arrays | {"image": image, "text": text, "labels": labels})
    test = dataset.read("test")
    shared = test.labels.astype(int) @ test.labels.T

    def compute_margin(**settings):
        scores = compute_all_scores(
            train_model(dataset, "untrained", **settings).model, test, "t2i", "labels"
        )
        return np.median(scores[shared == 2]) - np.median(scores[shared == 1])

    assert compute_margin() > 0.09 > 0.01 > compute_margin(overlap_weights=[0], selection_margin=1)


def test_focus_moves_from_labels_to_item(model_and_test):
    curve = [pair_metrics.evaluate_ranking(*model_and_test, focus) for focus in (0.0, 0.25, 0.5, 0.75, 1.0)]
    assert (curve[0], curve[-1]) == (
        pair_metrics.evaluate_ranking(*model_and_test, "labels"),
        pair_metrics.evaluate_ranking(*model_and_test, "item"),
    )
    assert curve[0]["recall@1"] < curve[1]["recall@1"] <= curve[2]["recall@1"] + 0.01
    assert curve[2]["map"] > curve[3]["map"] > curve[4]["map"]


def test_a_pair_space_too_weak_to_help_is_left_out_of_the_default(home):
    arrays = make_synthetic_arrays(items=1500, labels=2)
    noise = np.random.default_rng(1).normal(size=(1500, 2))
    model = train_model(
        publish_arrays("weak", arrays | {"text": arrays["labels"] + 0.3 * noise}), epochs=2
    ).model
    assert model.ranker.default_focus == 0 and model.ranker.get_spaces() == ("labels",)


def test_aligned_encoders_with_few_pairs_keep_their_own_cosine_as_the_item_ranking(home):
    arrays = make_synthetic_arrays()
    dataset = publish_arrays("aligned", arrays | {"text": arrays["image"] + 1, "aligned": np.array(True)})
    model, test = train_model(dataset).model, dataset.read("test")
    expected = compute_all_scores(Model.build_zero_shot(model.label_names), test, "t2i")
    assert compute_all_scores(model, test, "t2i", "item") == pytest.approx(expected)


def test_with_enough_pairs_a_learned_residual_improves_on_aligned_encoders(home):
    arrays = make_synthetic_arrays(items=1200)
    loosely_aligned = 0.3 * arrays["image"] + np.tile(arrays["text"], 2)[:, :24]
    dataset = publish_arrays("aligned", arrays | {"text": loosely_aligned, "aligned": np.array(True)})
    model, test = train_model(dataset, epochs=1).model, dataset.read("test")
    pretrained_scores, trained_scores = (
        compute_all_scores(m, test, "t2i", r)
        for m, r in ((Model.build_zero_shot([]), "default"), (model, "item"))
    )
    assert np.corrcoef(pretrained_scores.ravel(), trained_scores.ravel())[0, 1] > 0.8
    untrained = pair_metrics.evaluate_ranking(Model.build_zero_shot([]), test)["recall@10"]
    assert pair_metrics.evaluate_ranking(model, test, "item")["recall@10"] > untrained + 0.05


def test_the_first_candidate_wins_within_the_margin():
    errors = {"usual": 0.100, "other": 0.098}
    assert [
        select_candidate(list(errors), errors.get, items, RankingConfig(method="dscgcn"))
        for items in (100, 10_000)
    ] == [
        "usual",
        "other",
    ]


def test_an_items_vectors_do_not_depend_on_its_batch_or_on_storage(model_and_test, tmp_path, monkeypatch):
    model, test = model_and_test
    model.save(Location.of(tmp_path))
    together = model.project(test.text, "text")
    monkeypatch.setattr("xmr.model.model.BLOCK_ROWS", 1)
    alone = Model.load(Location.of(tmp_path)).project(test.text, "text")
    for space, vectors in together.spaces.items():
        assert vectors.dtype == np.float32 and alone.spaces[space] == pytest.approx(vectors, abs=1e-4)
    assert len(model.project(test.text[:0], "text")) == 0


def test_a_model_of_a_newer_format_is_refused(model_and_test, tmp_path):
    model_and_test[0].replace(format_version=99).save(Location.of(tmp_path))
    with pytest.raises(UserError, match="Upgrade xmr"):
        Model.load(Location.of(tmp_path))
