import csv
import io
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.io
from PIL import Image

from tests.commands import XMR, run_command
from tests.data.sources.reading import format_csv, make_image, write_file
from tests.samples import make_synthetic_arrays
from xmr.cli.prepare import format_summary
from xmr.core.errors import UserError
from xmr.data.dataset import SPLITS, Dataset
from xmr.data.sources.options import SourceOptions
from xmr.encoders import features
from xmr.encoders.base import Encoder
from xmr.encoders.images import decode
from xmr.encoders.registry import choose_encoders, load_encoder
from xmr.pipelines.prepare import prepare, reencode


def prepare_light(source, name="shop", **options):
    return prepare(source, name, SourceOptions(**options), encoders="light")


def read_rows(dataset):
    return {row["id"]: row for row in pq.read_table(dataset.directory.path + "/items").to_pylist()}


def read_rejects(result):
    return list(csv.DictReader(io.StringIO(Path(result["rejects"]).read_text("utf-8-sig"))))


def compute_cosines(a, b):
    return (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def test_real_photos_get_the_published_features(data, home, tmp_path):
    chosen = slice(None, None, 100)
    lines = (data / "ucm/pairs.jsonl").read_text().splitlines()[chosen]
    source = write_file(tmp_path / "pairs.jsonl", "\n".join(lines))
    run_command("prepare", source, "--name", "ucm", "--encoders", "light", "--image-folder", data / "ucm")
    dataset, expected = Dataset.open("ucm"), np.load(data / "features/ucm.npz")
    pairs, names = dataset.read(*SPLITS), expected["label_names"].tolist()
    columns = [names.index(name) for name in dataset.manifest.label_names]
    # The published image features come from other preprocessing, so they are only near.
    nearest = [compute_cosines(vector[None], expected["image"][chosen]).argmax() for vector in pairs.image]
    assert nearest == list(range(21))
    assert compute_cosines(pairs.text[pairs.text_starts], expected["text"][chosen]).min() > 0.97
    np.testing.assert_array_equal(pairs.labels, expected["labels"][chosen][:, columns])
    assert (
        compute_cosines(np.array(dataset.manifest.label_vectors), expected["label_vectors"][columns]).mean()
        > 0.9
    )


def test_plain_pyarrow_opens_items_with_their_own_vectors(shop):
    shop.rows[3][1] = '["one", "two"]'
    dataset = prepare_light(shop.save())
    row, encoders = read_rows(dataset)["3"], dataset.manifest.encoders
    assert (row["text"], row["labels"], row["image"]) == (
        ["one", "two"],
        ["kind 0"],
        str(shop.directory / "3.png"),
    )
    assert Image.open(io.BytesIO(row["thumbnail"])).format == "JPEG"
    image = load_encoder(encoders.image, "image").encode([decode(make_image(3))])[0]
    texts = load_encoder(encoders.text, "text").encode(["one", "two", "kind 2"])
    np.testing.assert_allclose(row["image_features"], image, atol=1e-4)
    np.testing.assert_allclose([*row["text_features"], dataset.manifest.label_vectors[2]], texts, atol=1e-4)


@pytest.mark.usefixtures("stub_encoders")
def test_only_new_content_is_encoded_and_old_versions_stay(shop, encoded):
    first = prepare_light(shop.save())
    before = read_rows(first)
    assert len(encoded) == 12 + 5 + 3  # images, distinct texts and label names
    encoded.clear()
    assert prepare_light(shop.save()).directory == first.directory
    assert encoded == []

    shop.add(12)
    del shop.rows[0]
    shop.rows[1][1] = "a new text"
    write_file(shop.directory / "2.png", make_image(99))
    (shop.directory / "4.png").rename(shop.directory / "renamed.png")
    shop.rows[4][0] = "renamed.png"
    second = prepare_light(shop.save())
    after = read_rows(second)
    assert sorted(encoded) == ["12.png", "2.png", "a new text"]
    assert list(after) == [str(number) for number in range(1, 13)]
    assert after["2"]["image_features"] != before["2"]["image_features"]
    assert after["4"]["image_features"] == before["4"]["image_features"]
    assert second.manifest.fingerprint != first.manifest.fingerprint
    assert (Dataset.open("shop"), read_rows(first)) == (second, before)


@pytest.mark.usefixtures("stub_encoders")
def test_a_moved_directory_keeps_its_fingerprint_and_points_to_the_new_location(shop, tmp_path, encoded):
    first = prepare_light(shop.save())
    encoded.clear()
    moved = prepare_light(shutil.move(shop.directory, tmp_path / "moved") / "items.csv")
    assert (moved.manifest.fingerprint, encoded) == (first.manifest.fingerprint, [])
    assert read_rows(moved)["0"]["image"] == str(tmp_path / "moved/0.png")


@pytest.mark.usefixtures("stub_encoders")
def test_a_failed_write_leaves_the_last_dataset_current(shop, monkeypatch):
    first = prepare_light(shop.save())
    shop.add(12)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(pq, "write_table", lambda *_, **__: 1 / 0)
        prepare_light(shop.save())
    assert Dataset.open("shop") == first
    assert len(read_rows(prepare_light(shop.save()))) == 13


@pytest.mark.usefixtures("stub_encoders")
def test_a_damaged_cache_file_is_encoded_again(shop, home):
    first = prepare_light(shop.save())
    for file in home.glob("cache/features/*/*.arrow"):
        file.write_bytes(file.read_bytes()[:100])
    assert read_rows(prepare_light(shop.save(), "again")) == read_rows(first)


@pytest.mark.usefixtures("stub_encoders")
def test_an_image_that_changes_during_the_run_gets_no_wrong_vector(shop, monkeypatch):
    read_image = features.read_image
    monkeypatch.setattr(
        features, "read_image", lambda file: make_image(99) if file.name == "5.png" else read_image(file)
    )
    (reject,) = read_rejects(run_command("prepare", shop.save(), "--name", "shop", "--encoders", "light"))
    assert (reject["id"], "changed" in reject["cause"]) == ("5", True)
    monkeypatch.setattr(features, "read_image", read_image)
    assert prepare_light(shop.save()).manifest.rejected == 0


@pytest.mark.usefixtures("stub_encoders")
def test_an_encoders_non_finite_output_is_rejected(shop, monkeypatch):
    def encode(encoder, inputs):
        return np.array([[np.nan if content == "thing 4" else 1] * encoder.dimension for content in inputs])

    monkeypatch.setattr(Encoder, "encode", encode)
    rejects = read_rejects(run_command("prepare", shop.save(), "--name", "shop", "--encoders", "light"))
    assert [(row["id"], row["cause"]) for row in rejects] == [
        ("4", features.NOT_FINITE),
        ("9", features.NOT_FINITE),
    ]


def test_odd_images(data, home, tmp_path, encoded):
    files = sorted((data / "odd_images").iterdir())
    rows = [["id", "image", "text", "labels"], *([f"={f.name}", f, "a picture", "odd"] for f in files)]
    command = ("prepare", tmp_path / "odd.csv", "--name", "odd", "--encoders", "light")
    write_file(tmp_path / "odd.csv", format_csv(rows))
    result = run_command(*command)
    assert (result["items"], result["rejected"]) == (len(files) - 4, 4)
    rejects = read_rejects(result)
    assert [(row["line"], row["id"]) for row in rejects] == [
        (str(n + 2), f"'={files[n].name}") for n in range(4)
    ]
    for row, cause in zip(rejects, ("megapixels", "empty", "not an image", "truncated"), strict=True):
        assert cause in row["cause"]
    pairs = Dataset.open("odd").read(*SPLITS)
    same = pairs.image[[key.startswith("=same") for key in pairs.ids]]
    assert (len(same), compute_cosines(same, pairs.image[pairs.ids == "=reference.png"]).min() > 0.9) == (
        6,
        True,
    )

    encoded.clear()
    assert (run_command(*command), encoded) == (result, [])
    write_file(tmp_path / "odd.csv", format_csv([rows[0], *rows[5:]]))
    assert run_command(*command)["fingerprint"] == result["fingerprint"]
    assert not Path(result["rejects"]).exists()


@pytest.mark.usefixtures("stub_encoders")
def test_many_broken_images_end_the_run_early(shop, home, encoded):
    for number in range(900):
        write_file(shop.directory / f"{number}.png", f"<html>{number}</html>")
        shop.rows[number] = [f"{number}.png", "a text", "a label"]
    with pytest.raises(UserError, match=r"of 900 rows are unusable .* not an image[^$]*rejects\.csv"):
        prepare_light(shop.save())
    assert len((home / "datasets/shop/rejects.csv").read_text().splitlines()) < 300
    assert Dataset.list_all() == []


@pytest.mark.usefixtures("stub_encoders")
def test_groups_and_duplicates_stay_together_and_the_seed_matters(shop):
    rows = [["image", "text", "labels", "maker"]]
    rows += [
        [f"{number}.png", "x", "y", f"Maker {number // 2}" if number < 8 else ""] for number in range(12)
    ]
    rows += [
        [write_file(shop.directory / f"copy{n}.png", make_image(n)), "x", "y", ""] for n in (0, 9, 10, 11)
    ]
    source, seen = write_file(shop.directory / "items.csv", format_csv(rows)), set()
    for seed in range(3):
        run_command(
            "prepare",
            source,
            "--name",
            "shop",
            "--encoders",
            "light",
            "--group",
            "maker",
            "--split-seed",
            seed,
        )
        splits = [row["split"] for row in read_rows(Dataset.open("shop")).values()]
        assert splits[0:8:2] == splits[1:8:2]
        assert splits[12:] == [splits[n] for n in (0, 9, 10, 11)]
        seen.add(tuple(splits))
    assert len(seen) == 3


def test_a_bag_of_words_knows_only_the_training_split(shop):
    for number, row in shop.rows.items():
        row[1] = f"word{number}"
    dataset = prepare(shop.save(), "shop", encoders="light", text_encoder="words")
    trained = [row["text"][0] for row in read_rows(dataset).values() if row["split"] == "train"]
    assert dataset.manifest.encoders.text.options["vocabulary"] == sorted(trained)
    assert dataset.manifest.label_vectors is None


def test_another_models_encoders(shop):
    dataset = prepare(shop.save(), "shop", encoders="light", text_encoder="words")
    other = choose_encoders("light", text="words", training_texts=lambda: ["zebra thing thing", "thing"])
    assert reencode(dataset, dataset.manifest.encoders) is dataset
    tested = reencode(dataset, other, ["test"]).read(*SPLITS)
    assert tested.ids.tolist() == dataset.read("test").ids.tolist()
    assert tested.text.tolist() == [[1, 0]] * len(tested)
    assert Dataset.open("shop") == dataset
    (shop.directory / "3.png").unlink()
    with pytest.raises(UserError, match=r"3\.png: The image file is missing"):
        reencode(dataset, other)


def test_ready_features(data, home):
    result = run_command("prepare", data / "features/movies.npz", "--name", "movies")
    dataset, arrays = Dataset.open("movies"), np.load(data / "features/movies.npz")
    assert (result["items"], result["rejected"], result["labels"]) == (4156, 0, 22)
    assert result["splits"] == {"train": 2756, "val": 400, "test": 1000}
    assert list(result["label_counts"].values()) == arrays["labels"].sum(axis=0).tolist()
    tested = arrays["labels"][arrays["split"] == "test"].astype(int)
    assert result["chance_map"] == pytest.approx((tested @ tested.T > 0).mean())
    assert "Drama 2,087" in format_summary(result)
    for split in SPLITS:
        for name in ("image", "text", "labels"):
            np.testing.assert_array_equal(
                getattr(dataset.read(split), name), arrays[name][arrays["split"] == split]
            )
    with pytest.raises(UserError, match=r"takes features from facebook/dinov2-small, but movies holds ready"):
        reencode(dataset, choose_encoders("light"))
    with pytest.raises(UserError, match="leave out the options that choose encoders"):
        prepare(data / "features/movies.npz", "movies", encoders="light")


def test_a_benchmark_is_split_as_in_the_paper(home, tmp_path):
    arrays = make_synthetic_arrays(10_500, labels=21)
    scipy.io.savemat(
        tmp_path / "nus-wide.mat", {"XAll": arrays["image"], "YAll": arrays["text"], "LAll": arrays["labels"]}
    )
    manifest = prepare(tmp_path / "nus-wide.mat", "nus").manifest
    assert Dataset.open("nus").read("val").image.shape == (0, 24)
    assert (manifest.benchmark, manifest.splits) == ("nuswide", {"train": 8500, "val": 0, "test": 2000})


@pytest.mark.usefixtures("stub_encoders")
def test_a_workspace_on_s3(shop, s3_home, encoded):
    dataset = prepare_light(shop.save())
    assert (dataset.directory.is_remote, len(dataset.read(*SPLITS))) == (True, 12)
    encoded.clear()
    assert (prepare_light(shop.save(), "again").read(*SPLITS).image == dataset.read(*SPLITS).image).all()
    assert encoded == []


def test_a_mistake_exits_with_its_cause_before_ray_or_torch_is_imported(shop):
    command = [
        sys.executable,
        "-X",
        "importtime",
        *XMR[1:],
        "prepare",
        shop.save(),
        "--name",
        "a",
        "--text",
        "title",
    ]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    *imports, message = process.stderr.splitlines()
    assert (process.returncode, process.stdout) == (2, "")
    assert message.startswith("Error: The catalogue has no column 'title'")
    assert {line.rpartition("|")[2].strip() for line in imports}.isdisjoint({"ray", "torch"})
