"""`xmr sync`, `xmr index`, `xmr promote` and `xmr export`."""

import json
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.commands import run_command
from tests.data.sources.reading import make_image, write_file
from tests.pipelines.collection.catalogue import Catalogue, open_index, read_served
from tests.samples import make_synthetic_arrays
from xmr import tracking
from xmr.core.errors import UserError
from xmr.data.item import Item
from xmr.pipelines.export import export_vectors
from xmr.pipelines.importing import SourceImporter
from xmr.pipelines.prepare import prepare
from xmr.pipelines.sync import sync_collection, sync_from_dataset
from xmr.search.index_store import get_indexes_directory
from xmr.search.retriever import Retriever


def test_a_sync_encodes_only_new_content_and_every_version_follows(catalogue, encoded_inputs):
    old_dataset = catalogue.prepare()
    catalogue.release(old_dataset)
    replica = open_index()
    assert catalogue.sync() == {"added_count": 0, "changed_count": 0, "removed_count": 0, "item_count": 12}
    del catalogue.rows["sku-001"], catalogue.rows["sku-002"]
    catalogue.rows["sku-003"]["text"] = "renamed"
    catalogue.rows["sku-004"]["Price"] = "$99"
    catalogue.add_rows(20)
    encoded_inputs.clear()
    assert catalogue.sync() == {"added_count": 1, "changed_count": 2, "removed_count": 2, "item_count": 11}
    assert read_served(replica) == catalogue.get_texts()
    assert json.loads(read_served(replica, "metadata")["sku-004"]) == {"Price": "$99"}
    assert len(encoded_inputs) == 3

    catalogue.release(old_dataset)  # training on an old dataset does not roll the catalogue back
    assert read_served(open_index()) == catalogue.get_texts()
    del catalogue.rows["sku-005"]
    catalogue.release(promote=False)
    run_command("promote", "shop/1")
    for index in (replica, open_index("shop/2"), open_index("shop/3")):
        assert read_served(index) == catalogue.get_texts()


def test_a_training_does_not_sync_from_another_source_or_remove_most_items(catalogue, tmp_path):
    catalogue.release()
    expected, other = catalogue.get_texts(), Catalogue(tmp_path / "other")
    other.add_rows(*range(1, 13))
    assert "xmr sync shop" in sync_from_dataset("shop", other.prepare("other"))["message"]
    catalogue.rows = dict(list(catalogue.rows.items())[:5])
    assert "--force" in sync_from_dataset("shop", catalogue.prepare())["message"]
    with pytest.raises(UserError, match="lacks 7 of the 12"):
        catalogue.sync()
    assert read_served(open_index()) == expected
    assert catalogue.sync(force=True)["removed_count"] == 7
    assert sync_collection("shop", other.write())["item_count"] == 12  # with the remembered options
    other.add_rows(13)
    other.write()
    assert sync_collection("shop")["added_count"] == 1


def test_rows_whose_images_fail_stay_served_and_are_named(catalogue):
    catalogue.release()
    expected = catalogue.get_texts()
    (catalogue.directory / "1.png").unlink()
    write_file(catalogue.directory / "2.png", b"not an image")
    result = catalogue.sync()
    assert [reject["id"] for reject in result["rejects"]] == ["sku-001", "sku-002"]
    assert sync_from_dataset("shop", catalogue.prepare())["synced"]
    assert read_served(open_index()) == expected


def test_a_dataset_whose_images_are_gone_is_served_with_its_features(catalogue, encoded_inputs):
    dataset = catalogue.prepare()
    (catalogue.directory / "1.png").unlink()
    encoded_inputs.clear()
    catalogue.release(dataset)
    assert read_served(open_index(), "thumbnail")["sku-001"].startswith(b"\xff\xd8")
    assert encoded_inputs == []
    catalogue.add_rows(1)
    assert catalogue.sync()["changed_count"] == 1  # the original replaces the thumbnail


def test_index_uses_the_remembered_options_and_lasts_until_the_row_changes(catalogue, tmp_path):
    catalogue.release()
    edits = Catalogue(tmp_path / "edits")
    edits.add_rows(1, 2, 30)
    edits.rows["sku-001"]["text"] = edits.rows["sku-002"]["text"] = "edited"
    result = run_command("index", "shop", edits.write())
    assert (result["added"], result["replaced"], result["items"]) == (1, 2, 13)
    item = Retriever(open_index()).get_item("sku-030")
    assert (item["labels"], item["metadata"]) == (["kind 0"], {"Price": "$30"})
    catalogue.rows["sku-002"]["text"] = "changed in the catalogue"
    catalogue.release()
    assert read_served(open_index()) == catalogue.get_texts() | {"sku-001": "edited", "sku-030": "product030"}

    edits.rows = {"sku-030": {"image": "30.png", "text": "no price column", "Type": "kind 1"}}
    run_command("index", "shop", edits.write())
    assert Retriever(open_index()).get_item("sku-030")["labels"] == ["kind 1"]


def test_index_without_ids_replaces_no_unrelated_item(catalogue, tmp_path):
    catalogue.has_ids = False
    catalogue.release()
    expected, other = read_served(open_index()), Catalogue(tmp_path / "other", has_ids=False)
    other.add_rows(1, 2, first_seed=100)
    other.rows["sku-001"]["text"] = "unrelated"
    assert run_command("index", "shop", other.write())["added"] == 2
    assert run_command("index", "shop", other.write())["added"] == 0
    assert read_served(open_index()).items() > expected.items()


def test_ready_features_without_ids_replace_nothing(catalogue, tmp_path):
    for seed in (0, 1):
        np.savez(tmp_path / f"{seed}.npz", **make_synthetic_arrays(12, seed=seed))
    catalogue.release(prepare(tmp_path / "0.npz", "shop"))
    assert sync_collection("shop")["changed_count"] == 0
    result = run_command("index", "shop", tmp_path / "1.npz")
    assert (result["added"], result["replaced"], result["items"]) == (12, 0, 24)
    with pytest.raises(UserError, match="ready features of 24 and 16"):
        run_command("index", "shop", catalogue.write(), "--labels", "Type")
    script = "import sys; from xmr.pipelines.sync import sync_collection as s; s('shop'); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert not {"torch", "ray"} & set(modules.split())


def test_a_refused_index_changes_nothing(catalogue, tmp_path):
    catalogue.release()
    more = Catalogue(tmp_path / "more")
    more.add_rows(*range(20, 30))
    for number in range(26, 30):
        write_file(more.directory / f"{number}.png", f"not image {number}")
    with pytest.raises(UserError, match="4 of 10 rows are unusable"):
        run_command("index", "shop", more.write())
    assert read_served(open_index()) == catalogue.get_texts()


def test_index_counts_only_its_own_rows(catalogue, tmp_path, monkeypatch):
    catalogue.release()
    more, replica, import_rows = Catalogue(tmp_path / "more"), open_index(), SourceImporter.import_rows
    more.add_rows(1, 20, 21)

    def import_during_puts(*arguments):
        replica.put([Item(id=item_id, images=[make_image(50)]) for item_id in ("a", "b", "c", "sku-020")])
        return import_rows(*arguments)

    monkeypatch.setattr(SourceImporter, "import_rows", import_during_puts)
    result = run_command("index", "shop", more.write())
    assert (result["added"], result["replaced"], result["items"]) == (1, 2, 17)


def test_promotion_builds_the_index_first_and_refuses_a_damaged_bundle(catalogue):
    catalogue.release()
    second = catalogue.release(promote=False)
    weights = second.bundle / "model.safetensors"
    weights.write_bytes((content := weights.read_bytes())[:-100] + bytes(100))
    with pytest.raises(UserError, match="does not match its checksum"):
        run_command("promote", "shop/2")
    assert tracking.resolve_version("shop").version == 1
    weights.write_bytes(content)
    assert run_command("promote", "shop/2") == {"model": "shop", "version": 2}
    assert (get_indexes_directory("shop") / second.bundle.name).list_children()
    assert "xmr promote" in tracking.list_versions()[1]["promotion"]


def test_export_writes_the_vectors_that_queries_get(catalogue, tmp_path):
    catalogue.release()
    index = open_index()
    index.put([Item(id="texts only", texts=["one", "two"])])
    index.remove(["sku-001"])
    assert export_vectors("shop", tmp_path / "vectors.parquet")["item_count"] == 12
    rows = {row["id"]: row for row in pq.read_table(tmp_path / "vectors.parquet").to_pylist()}
    assert rows.keys() == read_served(index).keys()
    assert rows["texts only"]["image_embedding"] == []
    features = np.array(index.encoder.feature_store.encode_texts(["one", "two"])["features"].to_pylist())
    expected = index.bundle.model.project(features, "text").spaces["item"]
    assert np.array(rows["texts only"]["text_item"]) == pytest.approx(expected, abs=1e-5)
