"""What follows training: the record in MLflow, the champion rule and later evaluation."""

from pathlib import Path

import numpy as np
import pytest

from tests.commands import run_command
from tests.samples import make_synthetic_arrays, publish_arrays
from xmr import tracking
from xmr.core.errors import RunError, UserError
from xmr.model import pair_metrics
from xmr.pipelines import testing
from xmr.pipelines.release import release_model
from xmr.tracking.store import open_client
from xmr.training.config import resolve_config
from xmr.training.data import TrainingData
from xmr.training.loop import fit

UNTRAINED = {"epochs": 1, "lr": 1e-9, "heads": False}


def add_version(dataset, **settings):
    config = resolve_config("dscgcn", "default", {"epochs": 10} | settings, dataset.manifest)
    result = fit(config, TrainingData.load(dataset, config))
    return release_model(
        "shop", dataset, config, result, tracking.Run.start("shop", dataset.manifest, "train")
    )


def select_rows(arrays, selection):
    return {key: value if key.startswith("label_") else value[selection] for key, value in arrays.items()}


def test_the_champion_moves_only_to_a_better_model_on_common_items(home, skip_report):
    arrays = make_synthetic_arrays(360)
    first = publish_arrays("shop", select_rows(arrays, slice(240)))
    assert add_version(first, **UNTRAINED)["champion"]
    assert not add_version(first, **UNTRAINED)["champion"]  # a tie

    grown = add_version(publish_arrays("shop", arrays))
    assert grown["champion"]
    assert "on 40 validation items" in grown["verdict"]
    assert not add_version(first, **UNTRAINED)["champion"]
    assert tracking.resolve_version("shop").version == 3

    run_command("promote", "shop/1")
    other = add_version(publish_arrays("other", make_synthetic_arrays(seed=1)))
    assert "cannot be compared" in other["verdict"]
    unsplit = publish_arrays(
        "shop", arrays | {"split": np.where(arrays["split"] == "val", "train", arrays["split"])}
    )
    assert "no validation items" in add_version(unsplit, keep="last", heads=False)["verdict"]
    assert tracking.resolve_version("shop").version == 1


@pytest.mark.parametrize(("recall", "wins"), [(0.5, True), (0.49, False)])
def test_a_higher_score_must_keep_the_recall(home, skip_report, monkeypatch, recall, wins):
    dataset = publish_arrays("shop")
    add_version(dataset, **UNTRAINED)
    monkeypatch.setattr(
        pair_metrics,
        "compute_selection_score",
        lambda model, _: (0.9, recall) if "labels" in model.rankings else (0.1, 0.5),
    )
    assert add_version(dataset)["champion"] == wins


def test_evaluate_repeats_the_test_and_transfers(home, tmp_path):
    arrays = make_synthetic_arrays()
    trained = add_version(publish_arrays("shop", arrays))
    with open_client() as client:
        metrics = client.get_run(trained["run_id"]).data.metrics
    assert metrics["test/default/recall_at_10"] == trained["test"]["default"]["recall@10"]
    assert sum(key.startswith("loss/") for key in metrics) >= 4
    assert "shop/1" in Path(trained["report"]).read_text()

    coarse = np.stack([arrays["labels"][:, :2].any(1), arrays["labels"][:, 2:].any(1)], axis=1)
    publish_arrays("shop", select_rows(arrays, slice(120)))  # a newer version of the dataset changes nothing
    publish_arrays("coarse", arrays | {"labels": coarse, "label_names": np.array(["a", "b"])})
    again = run_command("evaluate", "shop", "--report", tmp_path / "report.html")
    assert again["test"] == trained["test"]
    assert (tmp_path / "report.html").exists()
    moved = run_command("evaluate", "shop", "coarse", "--gallery", "train")
    assert moved["gallery"] == 160
    assert trained["chance"] < moved["chance"] < moved["test"]["labels"]["map"]

    publish_arrays("narrow", arrays | {"image": arrays["image"][:, :8]})
    with pytest.raises(UserError, match="Ready features"):
        run_command("evaluate", "shop", "narrow")


def test_a_large_test_split_is_sampled_whatever_the_order(home, monkeypatch):
    dataset = publish_arrays("shop")
    monkeypatch.setattr(testing, "MAX_TEST_ITEMS", 10)
    whole = testing.read_test_pairs(dataset)
    monkeypatch.setattr("xmr.data.dataset.BATCH_ROWS", 30)
    assert len(whole) == 10
    assert testing.read_test_pairs(dataset).ids.tolist() == whole.ids.tolist()


def test_a_run_that_cannot_work_registers_nothing(ray_cluster, home):
    publish_arrays("shop")
    with pytest.raises(UserError, match="of the 10000 workers"):
        run_command("train", "shop", "--workers", 10_000)
    with pytest.raises(RunError, match=r"loss \w+.* non-finite"):
        run_command("train", "shop", "--set", "lr=1e30")
    with open_client() as client:
        [run] = client.search_runs([client.get_experiment_by_name("shop").experiment_id])
    assert (run.info.status, run.data.params["lr"], tracking.list_versions()) == ("FAILED", "1e+30", [])
