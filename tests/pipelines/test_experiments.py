import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import average_precision_score

from tests.commands import run_command
from tests.samples import make_synthetic_arrays, publish_arrays
from tests.training.runs import train_model
from xmr import tracking
from xmr.cli.compare import PAPER_TABLES, describe_comparison
from xmr.evaluation.comparison import RunResult, compare_runs, compute_label_precisions
from xmr.methods.registry import get_method_spec
from xmr.model.pair_metrics import project_pairs
from xmr.tracking.store import open_client


def list_child_runs(result):
    with open_client() as client:
        experiment = client.get_run(result["run_id"]).info.experiment_id
        return client.search_runs([experiment], f"tags.mlflow.parentRunId = '{result['run_id']}'")


def test_the_paired_test_matches_its_formula():
    rng = np.random.default_rng(0)
    base = rng.random(50)

    def make_runs(gain):
        runs = [base + gain + rng.normal(0, 0.05, 50) for _ in range(3)]
        return [RunResult({"embedding": {"map": run.mean()}, "labels": None}, run) for run in runs]

    methods = {
        "a": make_runs(0),
        "b": make_runs(0.015),
        "c": make_runs(-0.2),
        "d": [RunResult(failure="diverged")],
    }
    result = compare_runs(methods)
    gaps = np.mean(
        [b.item_precisions - a.item_precisions for a, b in zip(methods["a"], methods["b"], strict=True)], 0
    )
    t = gaps.mean() / (gaps.std(ddof=1) / 50**0.5)
    assert result["best"] == "b"
    assert result["methods"]["a"]["p_value"] == pytest.approx(3 * 2 * stats.t.sf(abs(t), 49))
    maps = [run_result.test["embedding"]["map"] for run_result in methods["a"]]
    expected = {"mean": np.mean(maps), "spread": np.std(maps, ddof=1)}
    assert result["methods"]["a"]["test"] == {"embedding": {"map": pytest.approx(expected)}, "labels": None}
    assert result["methods"]["d"] == {"failure": "diverged", "p_value": None}


def test_label_precisions_agree_with_scikit_learn(home):
    dataset = publish_arrays("labels", make_synthetic_arrays(noise=4))
    model, test = train_model(dataset, "untrained").model, dataset.read("test")
    per_label = np.mean(
        [
            average_precision_score(test.labels, vectors.probabilities, average=None)
            for vectors in project_pairs(model, test)
        ],
        axis=0,
    )
    expected = {
        "frequent": per_label[[0, 4]].mean(),
        "rare": per_label[[1, 3]].mean(),
        "unseen": per_label[2],
    }
    assert compute_label_precisions(model, test, np.array([50, 3, 0, 9, 20])) == pytest.approx(expected)


def test_a_papers_table_has_its_methods_and_cutoffs(ray_cluster, home):
    assert all(get_method_spec(name) for table in PAPER_TABLES.values() for name in table.methods)
    paper, column = "smcr", "map@25_i2t"
    publish_arrays("shop", make_synthetic_arrays(items=90))
    result = run_command("compare", "shop", "--paper", paper, "--seeds", 1, "--set", "hash_bits=16")
    assert list(result["methods"]) == [*PAPER_TABLES[paper].methods, "untrained"]
    assert all(
        summary["test"]["hash"]["map"]["mean"] > result["chance"] for summary in result["methods"].values()
    )
    header, *rows = (line.split("  ") for line in describe_comparison(result).splitlines()[1:])
    index = [cell.strip() for cell in header if cell].index(column)
    expected = result["methods"][paper]["test"]["embedding"][column]["mean"]
    assert float([cell for cell in rows[-2] if cell][index]) == pytest.approx(expected, abs=5e-4)


def test_compare_logs_every_seed_and_registers_nothing(ray_cluster, home, tmp_path):
    publish_arrays("shop")
    (tmp_path / "idle.yaml").write_text("lr: 1.0e-9\nepochs: 1\n")
    result = run_command("compare", "shop", "--methods", f"dscgcn, smcr:{tmp_path}/idle.yaml", "--seeds", 2)
    trained, idle, control = result["methods"].values()
    assert control["test"]["labels"]["map"]["mean"] > result["chance"] + 0.3
    assert result["best"] == "dscgcn"
    assert idle["p_value"] < 0.001
    logged = [
        run.data.metrics["test/embedding/map"]
        for run in list_child_runs(result)
        if "dscgcn" in run.info.run_name
    ]
    assert len(set(logged)) == 2
    assert trained["test"]["embedding"]["map"]["mean"] == pytest.approx(np.mean(logged))
    assert tracking.list_versions() == []


def test_studies_vary_what_the_papers_vary(ray_cluster, home):
    publish_arrays("shop")
    quick = ("--seeds", 1, "--set", "epochs=4")
    ablation = run_command("study", "ablation", "shop", *quick)
    maps = {name: v["test"]["embedding"]["map"]["mean"] for name, v in ablation["groups"]["dscgcn"].items()}
    assert len(maps) == len(set(maps.values())) == 6

    sensitivity = run_command("study", "sensitivity", "shop", "--method", "smcr", *quick)
    assert sensitivity["metric"] == "map@50"
    assert {float(run.data.params["alpha"]) for run in list_child_runs(sensitivity)} >= {0.1, 1, 10, 100}
    with open_client() as client:
        assert {file.path for file in client.list_artifacts(ablation["run_id"])} == {
            "results.json",
            "study.png",
        }
