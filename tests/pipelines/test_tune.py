import json

import pytest
import yaml

from tests.commands import run_command, start_command
from tests.samples import publish_arrays
from tests.servers import wait_until
from xmr import tracking
from xmr.core.errors import RunError, UserError
from xmr.pipelines.tuning import sweep
from xmr.pipelines.tuning.config import ValueRange, build_sweep_config
from xmr.tracking.store import open_client
from xmr.training.config import resolve_config

pytestmark = pytest.mark.usefixtures("skip_report")


def build_config(tmp_path, text, methods=("dscgcn",), fixed=None):
    (tmp_path / "space.yaml").write_text(text)
    return build_sweep_config(
        publish_arrays("shop").manifest, methods, "default", fixed or {}, str(tmp_path / "space.yaml")
    )


def test_a_space_takes_each_settings_own_type(home, tmp_path):
    text = "lr: [1e-3, 0.01]\nnoise: {low: 0, high: 1}\nk: {low: 1, high: 5}\ndropout: [0.1]\n"
    sweep_config = build_config(tmp_path, text, ["dscgcn", "smcr"], {"dropout": "0.3"})
    assert sweep_config.spaces["dscgcn"] == {"lr": [0.001, 0.01], "noise": ValueRange(low=0.0, high=1.0)}
    assert (type(sweep_config.spaces["smcr"]["noise"].high), type(sweep_config.spaces["smcr"]["k"].high)) == (
        float,
        int,
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must map each setting"),
        ("lr: [0.1", "not valid YAML"),
        ("lr: 0.1", "list of choices"),
        ("lr: {low: 0, high: 1, log: true}", "positive"),
        ("learning: [1]", "no setting 'learning'"),
        ("dropout: {low: 0, high: 2}", "dropout cannot be 2"),
        ("lr: " + "[" * 5000, "not valid YAML"),
        ("#" * 20_000, "larger than"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_space_is_refused(home, tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        build_config(tmp_path, text)


def test_a_killed_sweep_resumes_and_outlives_failed_trials(ray_cluster, home, tmp_path):
    dataset = publish_arrays("shop")
    (tmp_path / "space.yaml").write_text("lr: [1.0e-7, 1.0e-3, 1.0e+30]\nimage_layers: [[16], [32, 16]]\n")
    command = ("tune", "shop", "--method", "dscgcn", "--method", "smcr", "--set", "epochs=16")
    command += ("--space", tmp_path / "space.yaml", "--trials")
    with start_command(*command, 1000) as driver:
        wait_until(lambda: len(list(home.glob("runs/*/journal/*.json"))) >= 3, process=driver)
    earlier = [json.loads(file.read_text()) for file in home.glob("runs/*/journal/*.json")]

    result = run_command(*command, count := len(earlier) + 14)
    trials = {trial["number"]: trial for trial in result["trials"]}
    assert len(trials) == count
    assert all(trials[trial["number"]]["seconds"] == trial["seconds"] for trial in earlier)
    unchanged = [(t["method"], t["status"]) for t in trials.values() if not t["values"]]
    assert sorted(unchanged) == [("dscgcn", "finished"), ("smcr", "finished")]
    assert trials[0]["values"] == {}
    assert {trial["status"] for trial in trials.values()} == {"finished", "pruned", "failed"}
    assert all("non-finite" in t["failure"] for t in trials.values() if t["status"] == "failed")

    best = trials[result["best_trial"]]
    assert best["score"] == max(t["score"] for t in trials.values() if t["status"] == "finished")
    assert result["validation"]["score"] == best["score"]
    assert tracking.resolve_version("shop").run_id == result["run_id"]
    recipe = resolve_config(best["method"], result["recipe"], {}, dataset.manifest)
    assert recipe == resolve_config(
        best["method"], "default", best["values"] | {"epochs": 16}, dataset.manifest
    )

    with open_client() as client:
        parent = client.get_run(result["run_id"])
        experiment = parent.info.experiment_id
        children = client.search_runs([experiment], f"tags.mlflow.parentRunId = '{result['run_id']}'")
        files = {file.path for file in client.list_artifacts(result["run_id"])}
    assert {run.info.run_id for run in children} >= {trial["run_id"] for trial in trials.values()}
    assert not any(key.startswith("test") for run in children for key in run.data.metrics)
    assert files - {"importance.png"} == {"progress.png", "recipe.yaml", "report.html"}
    assert [run.info.run_id for run in children if "BEST" in run.info.run_name] == [best["run_id"]]
    assert parent.info.run_name.startswith(f"shop/1 sweep of {count} trials")
    runs = {run.info.run_id: run for run in children}
    for trial in trials.values():
        info, metrics = runs[trial["run_id"]].info, runs[trial["run_id"]].data.metrics
        assert info.end_time - info.start_time == pytest.approx(1000 * trial["seconds"], abs=2)
        assert ("score" in metrics) == (trial["score"] is not None) == (trial["status"] == "finished")


def test_ddp_trials_are_pruned_and_a_time_budget_still_tries_the_recipe(ray_cluster, home, tmp_path):
    publish_arrays("shop")
    (tmp_path / "space.yaml").write_text(yaml.safe_dump({"lr": [1e-9], "epochs": [120]}))
    (tmp_path / "recipe.yaml").write_text("epochs: 12\n")
    options = ("--space", tmp_path / "space.yaml", "--recipe", tmp_path / "recipe.yaml")
    result = run_command("tune", "shop", "--workers", 2, "--trials", 2, *options)
    assert [trial["status"] for trial in result["trials"]] == ["finished", "pruned"]

    result = run_command("tune", "shop", "--minutes", 1e-9, *options)
    assert [(trial["values"], trial["status"]) for trial in result["trials"]] == [({}, "finished")]


def test_an_interrupted_release_resumes_with_a_better_trial(ray_cluster, home, tmp_path, monkeypatch):
    publish_arrays("shop")
    (tmp_path / "space.yaml").write_text("lr: [0.003]")
    (tmp_path / "recipe.yaml").write_text("{epochs: 8, lr: 1.0e-12, heads: false}")
    command = ("tune", "shop", "--space", tmp_path / "space.yaml", "--recipe", tmp_path / "recipe.yaml")
    release_model = sweep.release_model

    def release_and_fail(*arguments, **options):
        release_model(*arguments, **options)
        raise RunError("interrupted")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="interrupted"):
        patch.setattr(sweep, "release_model", release_and_fail)
        run_command(*command, "--trials", 1)
    result = run_command(*command, "--trials", 2)
    assert (result["best_trial"], result["version"], result["champion"]) == (1, 2, True)
    with open_client() as client:
        assert client.get_run(result["run_id"]).data.params["lr"] == "0.003"
        tags = [client.get_run(trial["run_id"]).data.tags for trial in result["trials"]]
    assert [(tag["mlflow.parentRunId"], tag["xmr.best_trial"]) for tag in tags] == [
        (result["run_id"], "false"),
        (result["run_id"], "true"),
    ]
