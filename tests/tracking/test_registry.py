import shutil

import mlflow
import pytest

from tests.samples import publish_arrays
from tests.servers import wait_until
from xmr import tracking
from xmr.core import workspace
from xmr.core.errors import NotFound, UserError
from xmr.model.bundle import write_bundle
from xmr.model.model import Model
from xmr.tracking import store
from xmr.tracking.store import open_client


def add_version(name="shop"):
    manifest = publish_arrays("shop").manifest
    run = tracking.Run.start(name, manifest, "train")
    bundle = workspace.get_bundle_directory(name, run.id)
    write_bundle(bundle, Model.build_zero_shot([]), manifest.encoders, {"run": run.id})
    return tracking.register_version(name, bundle, run.id, "cca on shop")


def test_references_aliases_and_repeated_registration(home):
    first, second = add_version(), add_version()
    assert tracking.register_version("shop", second.bundle, second.run_id) == second
    assert tracking.find_champion("shop") is None
    tracking.set_champion("shop/2")
    assert tracking.resolve_version("shop") == tracking.resolve_version("shop@champion") == second
    tracking.set_champion("shop/1")
    assert tracking.resolve_version("shop") == first
    assert [(m["version"], m["aliases"]) for m in tracking.list_versions()] == [(1, ["champion"]), (2, [])]
    for missing in ("shop/3", "shop@other", "other"):
        with pytest.raises(NotFound, match="xmr list"):
            tracking.resolve_version(missing)
    for malformed in ("shop/latest", "shop@", "../shop", "a'b", ""):
        with pytest.raises(UserError, match="name"):
            tracking.resolve_version(malformed)


def test_a_workspace_with_an_awkward_path_works_and_can_be_copied(tmp_path, monkeypatch):
    old, new = tmp_path / "my files é #1 50%25?", tmp_path / "moved"
    monkeypatch.setenv("XMR_HOME", str(old))
    version = add_version()
    tracking.set_champion(str(version))
    tracking.Run(version.run_id).log_file("note.txt", "kept")
    assert [path.read_text() for path in old.rglob("note.txt")] == ["kept"]
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", workspace.get_tracking_uri())
        copy = mlflow.artifacts.download_artifacts("models:/shop@champion")
    assert version.run_id in (tmp_path / copy / "manifest.json").read_text()

    assert list(tmp_path.iterdir()) == [old]
    shutil.copytree(old, new)
    monkeypatch.setenv("XMR_HOME", str(new))
    assert tracking.resolve_version("shop").bundle.path.startswith(str(new))
    tracking.Run(add_version().run_id).log_file("later.txt", "")
    assert [path.is_relative_to(new) for path in tmp_path.rglob("later.txt")] == [True]
    with open_client() as client:
        uris = (
            client.get_run(version.run_id).info.artifact_uri,
            client.get_model_version_download_uri("shop", "1"),
        )
    assert all(uri.startswith(new.as_uri()) for uri in uris)


def test_a_deleted_experiment_is_restored(home):
    add_version()
    with open_client() as client:
        client.delete_experiment(client.get_experiment_by_name("shop").experiment_id)
    assert tracking.Run(add_version().run_id).exists()


def test_listing_describing_and_deleting_cover_every_page(home, monkeypatch):
    monkeypatch.setattr(store, "PAGE_SIZE", 2)
    versions = [add_version() for _ in range(3)]
    for reason in ("An earlier reason.", "It scored higher."):
        tracking.set_champion("shop/3", reason)
    assert [row["promotion"] for row in tracking.list_versions()] == ["", "", "It scored higher."]
    for version in versions:
        tracking.Run(version.run_id).log_file("report.html", "")
        tracking.Run(version.run_id).log_file("recipe.yaml", "")
    with open_client() as client:
        assert client.get_model_version("shop", "3").description == "cca on shop\n\nIt scored higher."
        assert client.get_run(versions[2].run_id).data.tags["xmr.promotion"] == "It scored higher."
        client.delete_run(versions[0].run_id)
    tracking.delete_version(versions[1])
    assert len(list(home.rglob("report.html"))) == 2
    tracking.delete_artifacts("shop", ["report.html", "missing/file"])
    assert (len(list(home.rglob("report.html"))), len(list(home.rglob("recipe.yaml")))) == (0, 3)
    tracking.delete_version(versions[1])
    assert [row["version"] for row in tracking.list_versions()] == [1, 3]


def test_a_run_logs_its_dataset_and_system_metrics(home, monkeypatch):
    monkeypatch.setenv("MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL", "0.05")
    manifest = publish_arrays("shop").manifest
    run = tracking.Run.start("shop", manifest, "train")
    with open_client() as client, run.log_system_metrics():
        wait_until(lambda: "system/system_memory_usage_megabytes" in client.get_run(run.id).data.metrics, 60)
        [logged] = client.get_run(run.id).inputs.dataset_inputs
    assert logged.dataset.digest == manifest.fingerprint
    assert mlflow.data.get_source(logged).to_dict()["uri"].endswith("/datasets/shop")


def test_epochs_are_logged_once_with_their_own_times(home):
    run = tracking.Run.start("shop", publish_arrays("shop").manifest, "train")
    records = [{"epoch": epoch, "val/recall@10": epoch / 10, "seconds": 2 * epoch} for epoch in (1, 2, 3)]
    run.log_epochs(records[1:2], start_time=100)
    run.log_epochs(records, start_time=100)
    with open_client() as client:
        history = client.get_metric_history(run.id, "val/recall_at_10")
    assert sorted((metric.step, metric.value) for metric in history) == [(1, 0.1), (2, 0.2), (3, 0.3)]
    assert sorted(metric.timestamp for metric in history) == [102_000, 104_000, 106_000]
