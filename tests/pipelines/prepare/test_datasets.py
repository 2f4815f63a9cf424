"""Stored datasets: items of every shape, damage and repair. The encoders are stubs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.data.sources.reading import format_csv, make_image, write_file
from tests.data.stub_encoders import compute_vector
from tests.samples import make_synthetic_arrays
from xmr.cli.prepare import format_summary
from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data.dataset import SPLITS, DamagedDataset, Dataset
from xmr.pipelines.prepare import prepare, read_source
from xmr.pipelines.prepare.api import check_same_source, prepare_dataset

pytestmark = pytest.mark.usefixtures("stub_encoders")


def read_rows(dataset):
    return {row["id"]: row for row in pq.read_table(dataset.directory.path + "/items").to_pylist()}


def test_a_text_only_catalogue_uses_the_light_preset_and_has_no_pairs(home, tmp_path, stub_encoders):
    file = write_file(tmp_path / "a.csv", format_csv([["id", "text"], *([n, f"tap {n}"] for n in range(40))]))
    dataset = prepare(file, "taps")
    row = read_rows(dataset)["7"]
    assert (row["image"], row["thumbnail"], row["image_features"], row["images"]) == (None, None, None, [])
    assert row["text_features"] == [compute_vector("tap 7").tolist()]
    assert (stub_encoders, len(dataset.read(*SPLITS))) == (["light"], 0)
    assert min(dataset.manifest.splits.values()) > 0 == sum(dataset.manifest.pair_counts.values())


def test_label_names_stand_in_for_texts(shop):
    rows = [["id", "image", "labels"], *([n, f"{n}.png", "red|oak" if n else ""] for n in range(12))]
    dataset = prepare(write_file(shop.directory / "a.csv", format_csv(rows)), "shop")
    pairs = dataset.read(*SPLITS)
    assert (len(pairs), sum(dataset.manifest.pair_counts.values()), len(read_rows(dataset))) == (11, 11, 12)
    assert (read_rows(dataset)["1"]["text"], len(set(pairs.text_keys))) == ([], 1)
    np.testing.assert_array_equal(pairs.text[0], compute_vector("oak, red"))


def test_an_item_keeps_its_sound_images_and_sync_reads_the_same(shop):
    write_file(shop.directory / "broken.png", "html")
    write_file(shop.directory / "extra.png", make_image(50))
    shop.rows[0][0] = "broken.png"
    file = Path(shop.save())
    file.write_text(file.read_text() + "0,0.png,,\n0,extra.png,,\n")
    dataset = prepare(file, "shop")
    row = read_rows(dataset)["0"]
    assert [Path(image["uri"]).name for image in row["images"]] == ["0.png", "extra.png"]
    assert (Path(row["image"]).name, dataset.manifest.rejected_ids) == ("0.png", ["0"])
    with read_source(file) as items:
        [batch] = items.iter_batches()
    assert batch["image_keys"][0].as_py()[1:] == [image["key"] for image in row["images"]]
    assert batch["metadata"][0].as_py() == row["metadata"]


def flip_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def truncate(file):
    file.write_bytes(file.read_bytes()[:200])


@pytest.mark.parametrize("damage", [Path.unlink, truncate, flip_bit])
def test_damage_is_named_and_prepare_repairs_it(shop, damage):
    dataset = prepare(shop.save(), "shop")
    expected = read_rows(dataset)
    damage(Path(dataset.files[0].path))
    with pytest.raises(DamagedDataset, match=r"items/000000\.parquet .* `xmr prepare"):
        Dataset.open("shop").read("train")
    repaired = prepare(shop.save(), "shop")
    assert read_rows(repaired) == expected
    assert repaired.manifest.read_at > dataset.manifest.read_at
    truncate(Path(dataset.directory.path) / "manifest.json")
    with pytest.raises(DamagedDataset, match=r"manifest\.json"):
        Dataset.open("shop")
    assert len(prepare(shop.save(), "shop").read(*SPLITS)) == 12


@pytest.mark.parametrize("damage", [Path.unlink, truncate])
def test_format_1_is_read_copied_and_checked_by_its_counts(home, damage):
    shutil.copytree(Path(__file__).parents[2] / "formats/1/datasets", home / "datasets")
    dataset = Dataset.open("shapes")
    [batch] = dataset.iter_batches(["id", "images", "image"])
    assert [images[0]["uri"] for images in batch["images"].to_pylist() if images] == [
        uri for uri in batch["image"].to_pylist() if uri
    ]
    copy = dataset.copy_without({batch["id"][0].as_py()}, Location.of(home / "copy"))
    assert Dataset.at(copy.directory).read(*SPLITS).ids.tolist() == batch["id"].to_pylist()[1:]
    assert sum(copy.manifest.pair_counts.values()) == sum(copy.manifest.splits.values()) == len(batch) - 1
    assert copy.manifest.fingerprint != dataset.manifest.fingerprint
    damage(Path(dataset.files[0].path))
    with pytest.raises(DamagedDataset):
        Dataset.open("shapes").require("train")


def test_an_outlier_past_float32_arithmetic_is_rejected(home, tmp_path):
    arrays = make_synthetic_arrays(24)
    arrays["image"][0, 0], arrays["split"] = 3e12, np.resize(["train", "val"], 24)
    np.savez(tmp_path / "a.npz", **arrays)
    result = prepare_dataset(tmp_path / "a.npz", "a")
    assert (result["items"], Dataset.open("a").evaluation_split) == (23, "val")
    assert "exceed the limit" in Path(result["rejects"]).read_text()
    with read_source(tmp_path / "a.npz") as items:
        [batch] = items.iter_batches()
    assert not any(batch["has_own_id"].to_pylist())
    np.testing.assert_array_equal(batch["image_features"][0].as_py(), arrays["image"][1:2])


def test_options_are_recorded_and_another_source_needs_a_name(shop, monkeypatch):
    check_same_source("shop", shop.save())
    monkeypatch.chdir(shop.directory)
    result = prepare_dataset("items.csv", "shop", text=["text"], image_folder=".")
    assert json.loads(json.dumps(result))["items"] == 12
    expected = {"text_columns": "text", "image_folder": str(shop.directory)}
    assert Dataset.open("shop").manifest.source_options == expected
    check_same_source("shop", shop.save())
    with pytest.raises(UserError, match=r"other/items\.csv.*--name"):
        check_same_source("shop", "other/items.csv")


def test_the_summary_says_what_is_missing_and_does_not_judge_by_few_items(shop):
    rows = [
        ["sku", "photo", "title", "split"],
        [1, "1.png, 2.png, 3.png", "x", "train"],
        [2, "", "y", "train"],
    ]
    file = write_file(shop.directory / "a.csv", format_csv([*rows, [3, "4.png", "z", "test"]]))
    result = prepare_dataset(file, "shop")
    assert (result["items"], result["pictures"], result["labels"]) == (3, 4, 0)
    for part in ("image: photo; text: title", "1 item has no image", "no labels", "1 test item is too few"):
        assert part in format_summary(result)
