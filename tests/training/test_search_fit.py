"""The fusion's weights, the calibration and the query adapters."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from tests.search import shop
from tests.search.shop import encode_text, list_ids, make_row
from xmr.search.fusion import PRIOR_WEIGHTS
from xmr.training.search import calibration
from xmr.training.search.candidates import CandidateList
from xmr.training.search.data import QueryFeatures, QuerySet, SearchData
from xmr.training.search.fit import fit_search
from xmr.training.search.generated_queries import generate_queries, list_unrelated_queries
from xmr.training.search.listwise import fit_weights
from xmr.training.search.settings import SearchFitConfig

CONFIG = SearchFitConfig()


def create_text_set(kind, gains_by_text):
    texts = list(gains_by_text)
    features = QueryFeatures("text", np.array([encode_text(text) for text in texts]), texts)
    return QuerySet(kind, features, list(gains_by_text.values()))


def fit_retriever(rows, query_sets):
    fit = fit_search(shop.MODEL, SearchData(shop.build_table(rows), shop.SPECS, query_sets), CONFIG)
    return shop.open_retriever(rows, fit.model), fit


def test_the_weights_minimize_listnets_loss():
    rng, prior = np.random.default_rng(0), {"good": 0.1, "weak": 1.0, "harmful": 1.0}
    lists = []
    for size in rng.integers(3, 30, size=40):
        gains = np.append(1, rng.integers(3, size=size - 1)).astype(np.float32)
        columns = {
            name: slope * gains + rng.normal(size=size)
            for name, slope in zip(prior, (2, 0.2, -1), strict=True)
        }
        lists.append(CandidateList(columns, gains, np.arange(size), 1.0))
    fitted = fit_weights(lists, prior, penalty=3)
    weights = torch.tensor(list(fitted.values()), dtype=torch.float64, requires_grad=True)
    loss = 3 / 2 * (weights - torch.tensor(list(prior.values()))).square().sum()
    for each in lists:
        logits = torch.tensor(each.build_matrix(list(prior))) @ weights
        loss = loss + torch.nn.functional.cross_entropy(logits, torch.tensor(each.gains / each.gains.sum()))
    loss.backward()
    assert weights.grad[:2].tolist() == pytest.approx([0, 0], abs=0.05)
    assert fitted["harmful"] == 0 < weights.grad[2]  # held at its bound


def test_the_calibration_equals_scikit_learns_logistic_regression():
    rng = np.random.default_rng(0)
    matrix = rng.normal([5, -2], [3, 0.1], size=(500, 2))
    standardized = (matrix - matrix.mean(axis=0)) / matrix.std(axis=0)
    targets = standardized @ [2, 1] + rng.logistic(size=500) > 1
    weights, bias = calibration._fit_logistic(matrix, targets)
    reference = LogisticRegression(alpha=calibration.PENALTY, tol=1e-8).fit(standardized, targets)
    assert matrix @ weights + bias == pytest.approx(reference.decision_function(standardized), abs=0.01)


def test_generated_queries_come_from_the_given_items_and_match_them():
    rows = shop.make_products()
    queries = generate_queries(shop.build_gallery(rows), range(10), 30)
    assert len(queries) == 30
    assert all(relevant.min() < 10 for relevant in queries.values())
    for kind in queries.keys() & set(shop.KINDS):
        assert queries[kind].tolist() == [n for n, row in enumerate(rows) if row["labels"] == [kind]]


def test_has_match_separates_unseen_unrelated_queries_from_synonyms():
    rows = shop.make_products()
    gallery = shop.build_gallery(rows)
    generated = generate_queries(gallery, range(100), CONFIG.generated_queries)
    retriever, _ = fit_retriever(
        rows,
        [
            create_text_set("generated", {t: dict.fromkeys(found, 1.0) for t, found in generated.items()}),
            create_text_set("unrelated", {text: {} for text in list_unrelated_queries(gallery)}),
        ],
    )
    assert all(retriever.search(text)["has_match"] for text in (*shop.KINDS, "rucksack", "crimson shirt"))
    assert np.mean([retriever.search(f"thing{'s' * n} zq")["has_match"] for n in range(40)]) <= 0.3


def test_judged_queries_correct_a_misleading_signal():
    """Sellers stuff their titles with keywords, and only the images tell what an item is."""
    rows = [make_row(str(n), f"plain word{(n + 1) % 60}", shows=[f"word{n}"]) for n in range(60)]
    judged = create_text_set("judged", {f"word{n}": {n: 1.0} for n in range(40)})
    trained, fit = fit_retriever(rows, [judged])
    for retriever, expected in ((shop.open_retriever(rows), 0), (trained, 20)):
        assert sum(list_ids(retriever.search(f"word{n}"))[0] == str(n) for n in range(40, 60)) == expected
    assert fit.weights["text"]["keywords.bm25"] < PRIOR_WEIGHTS["text"]["keywords.bm25"]


@pytest.mark.parametrize("is_learnable", [True, False])
def test_example_images_teach_and_their_score_is_cross_validated(is_learnable):
    """A photo of a product looks nothing like its catalogue image."""
    rng = np.random.default_rng(0)
    rows = [make_row(str(n), shows=[f"studio{n}"]) for n in range(40)]
    products = np.tile(np.arange(40), 5)
    photos = np.array([encode_text(f"shelf{n}") * is_learnable for n in products])
    photos = (photos + rng.normal(size=photos.shape)).astype(np.float32)
    order = rng.permutation(160)
    judged = QuerySet("judged", QueryFeatures("image", photos[order]), [{n: 1.0} for n in products[order]])
    retriever, fit = fit_retriever(rows, [judged])
    found = [list_ids(retriever.search(features=photo, modality="image"))[0] for photo in photos[160:]]
    accuracy = np.mean(np.array(found, dtype=int) == products[160:])
    assert (accuracy > 0.9, fit.judged_ndcg > 0.3) == (is_learnable, is_learnable)
    assert len(retriever.gallery) == 40
