"""Erasure is checked by searching every stored file, both as bytes and decoded."""

import pytest

from tests.data.sources.reading import make_image
from tests.pipelines.collection.catalogue import open_index, read_served
from tests.pipelines.collection.stored_files import find_in_workspace
from xmr import tracking
from xmr.core import locks, workspace
from xmr.data.dataset import Dataset
from xmr.data.item import Item
from xmr.model.bundle import Bundle
from xmr.pipelines.provenance import Provenance
from xmr.pipelines.prune import prune_workspace


def write_report(version, content):
    (workspace.get_model_directory("shop") / "reports" / f"{version.version}-shop.html").write_bytes(content)
    tracking.Run(version.run_id).log_file("report.html", content)


@pytest.mark.parametrize("catalogue", ["home", "s3_home"], indirect=True)
def test_nothing_of_a_deleted_item_is_left(catalogue):
    write_report(catalogue.release(), b"sku-001 product002")
    replica = open_index()
    replica.put([Item(id="sku-050", images=[make_image(50)], texts=["product050"])])
    (catalogue.directory / "1.png").unlink()
    catalogue.release(promote=False)  # both rejects.csv and the manifest now list sku-001
    catalogue.sync()
    thumbnails = read_served(replica, "thumbnail")
    traces = {
        number: [item_id.encode(), f"product{number:03}".encode(), make_image(number), thumbnails[item_id]]
        for number, item_id in {1: "sku-001", 2: "sku-002", 3: "sku-003", 50: "sku-050"}.items()
    }
    del catalogue.rows["sku-001"]
    replica.remove(["sku-002", "sku-050"])
    catalogue.sync()
    erased, kept = traces[1] + traces[2] + traces[50], traces[3]
    files_before = workspace.get_home().list_files().keys()
    assert prune_workspace(dry_run=True)["erased_item_count"] == 3
    assert files_before <= workspace.get_home().list_files().keys()
    assert list(find_in_workspace(erased + kept)) == erased + kept

    result = prune_workspace()
    assert (result["erased_item_count"], len(result["rewritten_datasets"]), result["skipped"]) == (3, 2, [])
    found = find_in_workspace(erased + kept)
    assert list(found) == kept, {trace[:20]: files for trace, files in found.items()}

    expected = {key: text for key, text in catalogue.get_texts().items() if key != "sku-002"}
    catalogue.sync()  # the row of sku-002 is still in the catalogue
    assert read_served(replica) == read_served(open_index("shop/2")) == expected
    dataset = Provenance.of(Bundle.open(tracking.resolve_version("shop/1").bundle)).open_dataset()
    assert sum(dataset.manifest.splits.values()) == 10
    assert prune_workspace()["rewritten_datasets"] == []


def test_disk_use_does_not_grow_with_weekly_updates(catalogue):
    def measure_bytes():
        files = workspace.get_home().list_files()
        return sum(file.size for name, file in files.items() if not name.startswith("mlflow.db"))

    sizes = []
    for week in range(4):
        catalogue.rows.clear()
        catalogue.add_rows(*range(4 * week, 4 * week + 12))
        catalogue.release()
        result = prune_workspace(keep_versions=1)
        sizes.append(measure_bytes())
    assert result["deleted_versions"] == ["shop/3"]
    assert [row["version"] for row in tracking.list_versions()] == [4]
    assert sizes[3] < 1.05 * sizes[1]


def test_what_is_in_use_is_kept(catalogue):
    for _ in range(3):
        catalogue.release(promote=not tracking.list_versions())
    catalogue.release(name="outlet")
    dataset = Dataset.open("shop")
    (workspace.get_model_directory("shop") / "served" / "pinned.json").write_json({"version": 2})
    open_index().remove(["sku-001", "sku-002"])
    open_index("outlet").remove(["sku-002"])
    with locks.protect_from_prune("shop"):  # as a training does
        result = prune_workspace(keep_versions=1)
        assert len(Dataset.open("shop").read("train", "val", "test")) == 12
    assert (result["deleted_versions"], len(result["skipped"])) == ([], 2)
    assert prune_workspace()["rewritten_datasets"] == [f"shop/{dataset.directory.name}"]
    assert list(find_in_workspace([b"sku-001", b"sku-002"])) == [b"sku-001"]  # the outlet still serves it


def test_a_row_that_came_back_is_not_erased_from_a_newer_dataset(catalogue):
    catalogue.release()
    del catalogue.rows["sku-001"]
    catalogue.sync()
    catalogue.add_rows(1, 20)
    catalogue.prepare()
    prune_workspace()
    catalogue.release(Dataset.open("shop"))
    assert read_served(open_index()) == catalogue.get_texts()
