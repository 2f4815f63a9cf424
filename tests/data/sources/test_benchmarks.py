"""Each official layout, filled with the real labels and tags where only those can be had."""

import json

import numpy as np
import pytest
import scipy.io

from tests.data.sources.reading import read_source, write_file
from xmr.core.errors import UserError
from xmr.core.storage import Location


def lines(entries):
    return "".join(f"{entry}\r\n" for entry in entries)


def test_the_real_coco_sample(data):
    reading = read_source(data / "coco")
    instances, captions = (
        json.loads((data / f"coco/annotations/{kind}_val2017.json").read_text())
        for kind in ("instances", "captions")
    )
    labelled = {annotation["image_id"] for annotation in instances["annotations"]}
    assert reading.get_column("id") == [str(key) for key in sorted(labelled)]
    names = reading.source.label_names
    assert (len(names), names[:2], names[-1]) == (80, ["person", "bicycle"], "toothbrush")
    first = reading.items[0]
    assert first.image_uris[0] == str(data / "coco/val2017/000000000139.jpg")
    assert {"tv", "chair", "person", "vase"} <= set(first.labels)
    assert first.texts == [c["caption"].strip() for c in captions["annotations"] if c["image_id"] == 139]


def test_coco_reads_one_year_and_the_subsets_that_were_downloaded(tmp_path):
    for key, subset in enumerate(("train2014", "val2014", "train2017", "val2017")):
        images = [{"id": key, "file_name": f"{key}.jpg"}, {"id": 9, "file_name": "unlabelled.jpg"}]
        annotations = [{"image_id": key, "category_id": 90, "caption": "A brush. "}]
        content = {"images": images, "annotations": annotations, "categories": [{"id": 90, "name": "brush"}]}
        for kind in ("instances", "captions"):
            write_file(tmp_path / f"annotations/{kind}_{subset}.json", json.dumps(content))
    found = []
    for key, subset in ((1, "val2014"), (0, "train2014"), (2, "train2017"), (3, "val2017")):
        write_file(tmp_path / f"{subset}/{key}.jpg", subset)
        found.append(read_source(tmp_path).get_column("id"))
    assert found == [["1"], ["0", "1"], ["0", "1"], ["2", "3"]]


@pytest.fixture
def mirflickr(data, tmp_path):
    """The first 30 real items, then one with no label and one with no common tag."""
    real, directory = data / "mirflickr25k", tmp_path / "flickr"
    labels = scipy.io.loadmat(real / "mirflickr25k-lall.mat")["LAll"][:30] > 0
    tags = [line.split() for line in (real / "tags.txt").read_text("utf-8").split("\n")[:30]]
    write_file(directory / "mirflickr/doc/common_tags.txt", (real / "common_tags.txt").read_bytes())
    for number, words in enumerate([*tags, ["sky"], ["unheardof"]], 1):
        write_file(directory / f"mirflickr/im{number}.jpg", str(number))
        write_file(directory / f"mirflickr/meta/tags/tags{number}.txt", lines(words))
    for name, column in zip((real / "label_names.txt").read_text().split(), labels.T, strict=True):
        write_file(directory / f"annotations_v080/{name}.txt", lines([*np.flatnonzero(column) + 1, 32]))
    write_file(directory / "annotations_v080/README.txt", "About these files")
    write_file(directory / "annotations_v080/dog_r1.txt", "31")
    return directory, labels, tags


def test_mirflickr(mirflickr):
    directory, labels, tags = mirflickr
    for reading in map(read_source, (directory, directory / "mirflickr")):
        np.testing.assert_array_equal(reading.label_matrix, labels)
        assert reading.get_column("texts") == [[" ".join(words)] for words in tags]
        assert (reading.items[0].id, reading.source.benchmark, reading.rejects) == ("im1", "mirflickr", [])


def test_mirflickr_without_its_annotations(tmp_path):
    write_file(tmp_path / "mirflickr/doc/common_tags.txt", "sky 845")
    with pytest.raises(UserError, match=r"annotations .* are missing"):
        read_source(tmp_path)


def test_nuswide(data, tmp_path):
    real, count = data / "nuswide", 1500
    names, common = (
        (real / name).read_text("utf-8").split() for name in ("label_names.txt", "TagList1k.txt")
    )
    labels = np.loadtxt(real / "labels.txt", dtype=int, max_rows=count)
    tags = [line.split() for line in (real / "tags.txt").read_text("utf-8").split("\n")[:count]]
    labels[0], tags[1] = 0, ["unheardof"]
    for concept in (real / "Concepts81.txt").read_text().split():
        column = labels[:, names.index(concept)].tolist() if concept in names else [1] + [0] * (count - 1)
        column[0] = -1130179 if concept == "lake" else column[0]
        write_file(tmp_path / f"Groundtruth/AllLabels/Labels_{concept}.txt", lines(column))
    for row in range(count):
        write_file(tmp_path / f"Flickr/actor/{row}.jpg", str(row))
    write_file(tmp_path / "ImageList/Imagelist.txt", lines(f"actor\\{row}.jpg" for row in range(count)))
    write_file(
        tmp_path / "NUS_WID_Tags/All_Tags.txt", lines(f"{n}      {' '.join(t)}" for n, t in enumerate(tags))
    )
    bits = np.array([np.isin(common, words) for words in tags], dtype=int)
    write_file(
        tmp_path / "NUS_WID_Tags/AllTags1k.txt", lines("\t".join(map(str, row)) for row in bits.tolist())
    )

    reading, kept = read_source(tmp_path), np.flatnonzero(labels.any(axis=1) & bits.any(axis=1))
    assert kept[0] >= 2
    assert reading.get_column("id") == [f"actor/{row}" for row in kept]
    counts = [labels[:, names.index(name)].sum() for name in reading.source.label_names]
    assert counts == sorted(labels.sum(axis=0), reverse=True)
    assert reading.get_column("labels") == [sorted(np.array(names)[labels[row] > 0]) for row in kept]
    assert reading.get_column("texts") == [[" ".join(tags[row])] for row in kept]

    write_file(tmp_path / "NUS_WID_Tags/All_Tags.txt", "0 sky")
    with pytest.raises(UserError, match=r"All_Tags.txt has 1 lines, but .* has 1,500"):
        read_source(tmp_path)


def test_raw_wikipedia_on_s3(tmp_path, s3_home):
    write_file(tmp_path / "categories.list", "art\nbiology\n")
    write_file(tmp_path / "trainset_txt_img_cat.list", "t-1\ti1\t2\nt-2\ti2\t1\n")
    write_file(tmp_path / "testset_txt_img_cat.list", "t-3\ti3\t1\n")
    for path in ("biology/i1", "art/i2", "art/i3"):
        write_file(tmp_path / f"images/{path}.jpg", path)
    write_file(
        tmp_path / "texts/t-1.xml", "<document><name>Oak</name><text>\nRoots &amp;\nleaves</text></document>"
    )
    write_file(tmp_path / "texts/t-3.xml", "<document><text>Arts & crafts</text></document>")
    Location.of(tmp_path).copy_to(Location.of(s3_home))
    reading = read_source(s3_home, max_rejects=0.5)
    assert [(i.id, i.texts, i.labels, i.split) for i in reading.items] == [
        ("i1", ["Roots & leaves"], ["biology"], "train"),
        ("i3", ["Arts & crafts"], ["art"], "test"),
    ]
    assert reading.causes == {2: f"{s3_home}/texts/t-2.xml is missing."}
