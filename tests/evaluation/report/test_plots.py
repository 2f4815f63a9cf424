import io

import numpy as np
import pytest
from PIL import Image

from xmr.evaluation.report import study, sweep


@pytest.fixture
def drawn(monkeypatch):
    """The panels of the figure that was saved last."""
    panels, save = [], sweep.render_png

    def keep(figure):
        panels[:] = figure.axes
        content = save(figure)
        assert Image.open(io.BytesIO(content)).format == "PNG"
        return content

    for module in (study, sweep):
        monkeypatch.setattr(module, "render_png", keep)
    return panels


def test_the_best_so_far_counts_only_finished_trials(drawn):
    outcomes = [(0.5, "finished"), (None, "pruned"), (None, "failed"), (0.4, "finished"), (0.7, "finished")]
    trials = [{"number": n, "method": "smcr", "score": s, "status": f} for n, (s, f) in enumerate(outcomes)]
    sweep.plot_progress(trials[::-1])
    lines = {line.get_label(): line.get_xydata().tolist() for line in drawn[0].lines}
    assert lines["best so far"][:3] == [[0, 0.5], [3, 0.5], [4, 0.7]]
    assert lines["pruned"][0][0] == 1 and lines["failed"][0][0] == 2
    content, image = drawn[0].get_tightbbox(), drawn[0].figure.bbox  # with the legend and the axes' names
    assert image.contains(*content.min) and image.contains(*content.max)


def test_importances_are_sorted_for_each_method(drawn):
    sweep.plot_importances({"dscgcn": {"lr": 0.7, "dropout": 0.3}, "smcr": {}})
    assert [bar.get_width() for bar in drawn[0].patches] == [0.3, 0.7] and not drawn[1].patches


def test_an_empty_sweep_still_gives_images():
    assert sweep.plot_progress([])[:4] == sweep.plot_importances({})[:4] == b"\x89PNG"


@pytest.mark.parametrize("kind", ["ablation", "sensitivity"])
def test_a_study_shows_means_and_leaves_a_gap_for_a_failure(drawn, kind):
    def summary(mean):
        return {"test": {"embedding": {"map@50": {"mean": mean, "spread": 0.01}}, "labels": None}}

    groups = {"alpha": {"0.1": summary(0.6), "1": {"failure": "diverged"}, "10": summary(0.4)}}
    study.plot_study({"study": kind, "metric": "map@50", "dataset": "d", "groups": groups})
    [series] = drawn[0].containers
    np.testing.assert_array_equal(series.lines[0].get_ydata().astype(float), [0.6, np.nan, 0.4])
    assert "failed" in drawn[0].get_xticklabels()[1].get_text()
