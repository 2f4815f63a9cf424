"""The closed-form solvers against dense float64 references."""

import itertools

import numpy as np
import pytest
import scipy.optimize
from sklearn.linear_model import LogisticRegression

from tests.methods.cases import compute_cosine
from tests.samples import make_synthetic_arrays
from xmr.methods import jfssl, linear_algebra, scm, seph
from xmr.methods.configs import Config
from xmr.model.model import compute_kernel_matrix, normalize_rows
from xmr.training.rankings.hash_codes import fit_rotation

ARRAYS = make_synthetic_arrays(items=40)
IMAGE, TEXT = (x[:, :7] - x[:, :7].mean(axis=0, dtype=np.float64) for x in (ARRAYS["image"], ARRAYS["text"]))
LABELS = ARRAYS["labels"].astype(np.float64)
LABEL_COSINES = np.array([[compute_cosine(a, b) for b in LABELS] for a in LABELS])


def test_scm_equals_the_solver_that_forms_the_similarity_matrix():
    residual = 6 * (2 * LABEL_COSINES - 1)
    image_weight, text_weight = scm.solve_projections(IMAGE, TEXT, LABELS, 6)
    for bit in range(6):
        left, _, right = np.linalg.svd(IMAGE.T @ residual @ TEXT)
        actual = np.outer(image_weight[:, bit], text_weight[:, bit])
        assert actual == pytest.approx(np.outer(left[:, 0], right[0]), abs=1e-6)
        residual -= np.outer(np.sign(IMAGE @ left[:, 0]), np.sign(TEXT @ right[0]))


def test_the_seph_loss_over_label_sets_equals_the_loss_over_items():
    sets, set_indices, counts = np.unique(LABELS, axis=0, return_inverse=True, return_counts=True)
    start = np.random.default_rng(0).normal(size=(len(sets), 3))
    i, j = np.array(list(itertools.permutations(range(len(LABELS)), 2))).T

    def compute_reference(flat):
        codes = flat.reshape(start.shape)[set_indices]
        p, q = LABEL_COSINES[i, j], 1 / (1 + np.square(codes[i] - codes[j]).sum(axis=1) / 4)
        return -(p / p.sum()) @ np.log(q / q.sum()) + 0.3 * np.mean((np.abs(codes) - 1) ** 2)

    loss, gradient = seph.compute_code_loss(start, sets, counts, 0.3)
    assert loss == pytest.approx(compute_reference(start.ravel()))
    assert gradient.ravel() == pytest.approx(
        scipy.optimize.approx_fprime(start.ravel(), compute_reference), abs=1e-6
    )


def test_jfssl_reaches_a_stationary_point_of_its_objective(monkeypatch):
    monkeypatch.setattr(jfssl, "BLOCK_ROWS", 16)
    config = jfssl.JFSSLConfig(method="jfssl", sparsities=[0.02], graph=0.5, neighbours=3, iterations=300)
    count = len(LABELS)
    edges = np.zeros((2 * count, 2 * count))  # each undirected edge is listed once
    edges[:count, count:] = LABEL_COSINES / LABEL_COSINES.sum(axis=1).mean()
    for offset, rows in ((0, IMAGE), (count, TEXT)):
        for i in range(count):
            nearest = np.argsort([-compute_cosine(rows[i], row) for row in rows])[1:4]
            edges[offset + i, offset + nearest] = 1 / 3

    def compute_objective(flat):
        weights = flat.reshape(2, 7, -1)
        outputs = np.vstack([IMAGE @ weights[0], TEXT @ weights[1]])
        error = np.square(outputs - np.tile(LABELS - LABELS.mean(axis=0), (2, 1))).sum()
        smoothness = (edges * np.square(outputs[:, None] - outputs).sum(axis=2)).sum()
        return (error + 0.5 * smoothness) / count + 0.02 * np.linalg.norm(weights, axis=2).sum()

    [weights] = jfssl.solve_projections(config, (IMAGE, TEXT), LABELS)
    assert np.abs(scipy.optimize.approx_fprime(np.ravel(weights), compute_objective)).max() < 1e-4


@pytest.mark.parametrize("exclusive", [False, True])
def test_logistic_regression_agrees_with_scikit_learn(exclusive):
    classes = LABELS.argmax(axis=1) if exclusive else LABELS[:, 0]
    targets = np.eye(5)[classes] if exclusive else classes[:, None]
    reference = LogisticRegression(alpha=4, tol=1e-8, max_iter=1000).fit(IMAGE + 1, classes)
    actual = linear_algebra.fit_logistic_regression(IMAGE + 1, targets, 4, exclusive)
    assert actual(IMAGE + 1).squeeze() == pytest.approx(reference.decision_function(IMAGE + 1), abs=0.03)


def test_nystrom_features_reproduce_the_kernel_at_the_landmarks():
    landmarks = normalize_rows(IMAGE).T
    features, _ = linear_algebra.compute_nystrom_features(IMAGE, landmarks, 2)
    assert features @ features.T == pytest.approx(compute_kernel_matrix(IMAGE, landmarks, 2), abs=2e-3)


def test_a_repeated_row_does_not_become_a_landmark():
    rows = np.repeat(np.random.default_rng(0).normal(size=(30, 20)), 5, axis=0)
    assert (normalize_rows(rows) @ linear_algebra.fit_landmarks(rows, 100, 3, 5)).max() < 0.95


@pytest.mark.parametrize("width", [4, 8, 20])
def test_iterative_quantization_is_semi_orthogonal_and_lowers_the_error(width):
    rows = ARRAYS["image"][:, :width]
    random, fitted = (
        fit_rotation(rows, Config(method="cca", hash_bits=8, hash_iterations=n)) for n in (0, 50)
    )
    assert np.linalg.svd(fitted, compute_uv=False) == pytest.approx(1, abs=1e-4)
    assert np.abs(rows @ fitted).sum() > 1.01 * np.abs(rows @ random).sum()
