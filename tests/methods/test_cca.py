import numpy as np
import pytest
import scipy.linalg

from tests.methods.cases import build_statistics
from xmr.methods import linear_algebra


def make_statistics(image_width, items=400):
    rng = np.random.default_rng(0)
    common = rng.normal(size=(items, 3)) * [3, 1, 0.3]
    modalities = [common @ rng.normal(size=(3, w)) + rng.normal(size=(items, w)) for w in (image_width, 5)]
    return build_statistics(
        *(features.astype(np.float32) for features in modalities), labels=np.zeros((items, 5))
    )


def compute_correlations(statistics, ridge):
    [(to_image, to_text)] = linear_algebra.fit_canonical_projections(statistics, 3, [ridge])
    image = to_image(statistics.scalers["image"](statistics.sample.image))
    text = to_text(statistics.scalers["text"](statistics.sample.text))
    return [np.corrcoef(image[:, i], text[:, i])[0, 1] for i in range(3)]


def test_the_correlations_are_the_cosines_of_the_principal_angles():
    statistics = make_statistics(7)
    angles = scipy.linalg.subspace_angles(
        *(x - x.mean(axis=0) for x in (statistics.sample.image, statistics.sample.text))
    )
    assert compute_correlations(statistics, 1e-6) == pytest.approx(np.cos(angles)[::-1][:3], abs=1e-3)


def test_reducing_wide_features_first_keeps_the_strong_correlations(monkeypatch):
    statistics = make_statistics(60)
    exact = compute_correlations(statistics, 1.0)
    monkeypatch.setattr(linear_algebra, "MAX_COMPONENTS", 10)
    assert compute_correlations(statistics, 1.0)[:2] == pytest.approx(exact[:2], abs=0.05)
