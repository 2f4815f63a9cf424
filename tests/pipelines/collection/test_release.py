"""What a release stores and syncs, and promotions from two machines."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.data.sources.reading import write_file
from tests.pipelines.collection.catalogue import open_index, read_served
from tests.pipelines.collection.stored_files import find_in_workspace
from xmr import tracking
from xmr.core import workspace
from xmr.pipelines import champion, search_data
from xmr.pipelines.api import train_model
from xmr.pipelines.prepare import prepare


@pytest.fixture(autouse=True)
def use_only_stub_encoders(monkeypatch):
    monkeypatch.setattr("xmr.search.encoding.Encoders.is_dictionary_word", lambda *_: True)
    monkeypatch.setattr(search_data, "_add_retrieval_encoder", lambda encoders, *_: encoders)


def test_a_training_syncs_and_its_bundle_holds_no_item(catalogue, skip_report):
    catalogue.add_rows(*range(12, 30))
    catalogue.prepare()
    assert train_model("shop", method="cca")["sync"]["added_count"] == 30
    del catalogue.rows["sku-001"]
    catalogue.prepare()
    assert train_model("shop", method="cca")["sync"]["removed_count"] == 1
    assert read_served(open_index("shop/1")) == catalogue.get_texts()
    traces = [b"sku-0", b"product0", read_served(open_index(), "thumbnail")["sku-002"]]
    found = find_in_workspace(traces)  # an MLflow server gets the bundle and the report
    assert list(found) == traces
    assert not [name for names in found.values() for name in names if "/bundles/" in name]


def test_a_catalogue_without_pairs_is_released_with_null_metrics(catalogue, tmp_path):
    lines = ["id,text", *(f"{number},article number {number}" for number in range(20))]
    prepare(write_file(tmp_path / "texts.csv", "\n".join(lines)), "shop")
    result = train_model("shop")
    assert (result["test"], result["report"], result["champion"]) == (None, None, True)
    assert len(open_index().gallery) == 20
    assert "cannot be compared" in train_model("shop")["verdict"]


@pytest.mark.parametrize("catalogue", ["s3_home"], indirect=True)
def test_of_two_promotions_from_two_machines_the_better_wins(catalogue, tmp_path, monkeypatch):
    dataset = catalogue.prepare()
    _, worse, better = (catalogue.release(dataset, promote=number == 0) for number in range(3))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", workspace.get_tracking_uri())
    monkeypatch.setattr(Path, "home", lambda: tmp_path / threading.current_thread().name)
    is_comparing, has_better_finished = threading.Event(), threading.Event()

    def compare_versions(challenger, current):
        if challenger == worse:
            is_comparing.set()
            has_better_finished.wait(timeout=2)  # it cannot finish, if the lock holds
        return challenger.version > current.version, "it is newer"

    monkeypatch.setattr(champion, "_compare_versions", compare_versions)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(champion.promote_if_better, worse)
        is_comparing.wait()
        champion.promote_if_better(better)
        has_better_finished.set()
        future.result()
    assert tracking.resolve_version("shop") == better
    assert "it is newer" in tracking.list_versions()[2]["promotion"]
