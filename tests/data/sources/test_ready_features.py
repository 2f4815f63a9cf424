import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse

from tests.data.sources.reading import read_source, write_file
from tests.samples import make_synthetic_arrays
from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data.sources import ready


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(ready, "BLOCK_BYTES", 40_000)


@pytest.fixture
def arrays():
    return make_synthetic_arrays(1000)


def assert_holds(reading, arrays):
    np.testing.assert_array_equal(reading.image, arrays["image"])
    np.testing.assert_array_equal(reading.text, arrays["text"])
    np.testing.assert_array_equal(reading.label_matrix, arrays["labels"] > 0)


def write_npz(directory, arrays):
    np.savez_compressed(directory / "features.npz", **{k: v for k, v in arrays.items() if v is not None})
    return directory / "features.npz"


def save_v5(file, variables):
    scipy.io.savemat(file, variables)


def save_v5_sparse_columns(file, variables):
    scipy.io.savemat(file, {name: scipy.sparse.csc_array(value.T * 1.0) for name, value in variables.items()})


def save_v73(file, variables):
    with h5py.File(file, "w", userblock_size=512) as content:
        for name, value in variables.items():
            content.create_dataset(name, data=value.T, compression="gzip")


def save_v73_sparse(file, variables):
    with h5py.File(file, "w", userblock_size=512) as content:
        for name, value in variables.items():
            matrix, group = scipy.sparse.csc_array(value), content.create_group(name)
            group.attrs["MATLAB_sparse"] = len(value)
            group.update(data=matrix.data, ir=matrix.indices.astype("u8"), jc=matrix.indptr.astype("u8"))


@pytest.mark.parametrize("name", ["wikipedia", "emoji"])
def test_the_real_npz_files(data, name):
    arrays, reading = np.load(data / f"features/{name}.npz"), read_source(data / f"features/{name}.npz")
    assert_holds(reading, arrays)
    assert reading.get_column("split") == arrays["split"].tolist()
    assert reading.source.label_names == arrays["label_names"].tolist()
    assert reading.source.aligned == (name == "emoji")
    np.testing.assert_array_equal(reading.source.label_vectors, arrays["label_vectors"])


def test_other_storage_orders_and_types(tmp_path, arrays):
    stored = {
        "image": np.asfortranarray(arrays["image"]),
        "text": arrays["text"].astype(">f8"),
        "labels": arrays["labels"].astype(np.int8) * 2 - 1,
        "split": arrays["split"].astype("S"),
        "id": np.arange(1000) + 5,
    }
    reading = read_source(write_npz(tmp_path, stored))
    assert_holds(reading, arrays)
    assert (reading.items[4].id, reading.items[4].split) == ("9", "val")


@pytest.mark.parametrize(
    ("classes", "names", "expected"),
    [
        ([0, 1, -1], ["a", "b"], [["a"], ["b"], []]),
        ([[1.0], [2.0], [2.0]], ["a", "b"], [["a"], ["b"], ["b"]]),
        ([10, 2, 2], None, [["10"], ["2"], ["2"]]),
        (["cat", "", "dog"], None, [["cat"], [], ["dog"]]),
    ],
)
def test_one_class_for_each_item(tmp_path, classes, names, expected):
    stored = {"image": np.eye(3), "text": np.eye(3), "labels": classes, "label_names": names}
    assert read_source(write_npz(tmp_path, stored)).get_column("labels") == expected


def test_bad_rows_are_rejected(tmp_path, arrays):
    arrays["text"] = arrays["text"].astype(np.float64)
    arrays["image"][1, 3], arrays["text"][500, 0], arrays["labels"][999, 0] = np.nan, 1e300, 7
    reading = read_source(write_npz(tmp_path, arrays))
    assert reading.causes == {
        2: "The image features are not finite.",
        501: "The text features are not finite.",
        1000: "The labels are not all 0 or 1.",
    }
    assert_holds(
        reading, {k: np.delete(arrays[k], [1, 500, 999], axis=0) for k in ("image", "text", "labels")}
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text": None}, "no array 'text'. Its arrays: image, labels"),
        ({"text": np.zeros((999, 4))}, "1,000 in image, 999 in text"),
        ({"split": ["train"]}, "1 in the splits"),
        ({"image": np.zeros((1000, 2, 2))}, "image must be numbers with a row"),
        ({"text": np.full((1000, 2), "a")}, "text must be numbers"),
        ({"split": np.full(1000, "train", dtype=object)}, "pickled"),
        ({"label_names": ["a", "b"]}, "2 label names for the 5 columns"),
        ({"label_names": list("abcdA")}, "same name"),
        ({"labels": np.full(1000, 2)}, "from 0 or from 1"),
        ({"label_vectors": np.zeros((4, 3))}, "label_vectors"),
        ({"aligned": True}, "differ in width"),
        ({"id": np.zeros(1000, dtype=int)}, "Lines 1 and 2 have the same id '0'"),
    ],
)
def test_an_unusable_npz_is_explained(tmp_path, arrays, change, message):
    with pytest.raises(UserError, match=message):
        read_source(write_npz(tmp_path, arrays | change))


@pytest.mark.parametrize(("name", "save"), [("a.npz", None), ("a.mat", save_v5), ("b.mat", save_v73)])
def test_an_interrupted_download_is_explained(tmp_path, arrays, name, save):
    whole = write_npz(tmp_path, arrays)
    if save:
        save(
            whole := tmp_path / name,
            {"LAll": arrays["labels"], "YAll": arrays["text"], "XAll": arrays["image"]},
        )
    with pytest.raises(UserError, match="not a valid"):
        read_source(write_file(tmp_path / name, whole.read_bytes()[:-5000]))


def test_column_options_are_not_ignored(tmp_path, arrays):
    with pytest.raises(UserError, match="not a catalogue"):
        read_source(write_npz(tmp_path, arrays), group_column="author")


@pytest.mark.parametrize("save", [save_v5, save_v5_sparse_columns, save_v73, save_v73_sparse])
def test_an_algcn_pack(tmp_path, arrays, save):
    # The test split has as many items as its images have features, so only the file's kind shows the axis.
    test_items = 30 if save is save_v5_sparse_columns else arrays["image"].shape[1]
    for split, rows in (("train", slice(-test_items)), ("test", slice(-test_items, None))):
        for short, key in (("img", "image"), ("txt", "text"), ("lab", "labels")):
            save(tmp_path / f"{split}_{short}.mat", {f"{split}_{short}": arrays[key][rows]})
    reading = read_source(tmp_path)
    assert_holds(reading, arrays)
    assert reading.get_column("split") == ["train"] * (1000 - test_items) + ["test"] * test_items


def test_one_hdf5_file_here_and_on_s3(tmp_path, arrays, s3_home):
    with h5py.File(tmp_path / "pack.h5", "w") as content:
        content.update(XAll=arrays["image"], YAll=arrays["text"].T, LAll=arrays["labels"])
    write_npz(tmp_path, arrays)
    Location.of(tmp_path).copy_to(Location.of(s3_home))
    for source in (tmp_path / "pack.h5", f"{s3_home}/pack.h5", f"{s3_home}/features.npz"):
        assert_holds(read_source(source), arrays)


def test_the_real_dscmr_pack(data):
    reading = read_source(data / "pascal_dscmr")
    image, text, classes = (
        scipy.io.loadmat(data / f"pascal_dscmr/{name}.mat")[name]
        for name in ("test_img", "test_txt", "test_img_lab")
    )
    assert_holds(reading, {"image": image, "text": text, "labels": np.eye(20)[classes.ravel()]})
    assert set(reading.get_column("split")) == {"test"}


def test_the_real_mirflickr_pack(data, tmp_path):
    with pytest.raises(UserError, match="no image features: no variable is named XAll"):
        read_source(data / "mirflickr25k")
    for name in ("mirflickr25k-lall.mat", "mirflickr25k-yall.mat", "label_names.txt"):
        (tmp_path / name).symlink_to(data / "mirflickr25k" / name)
    save_v73(tmp_path / "mirflickr25k-xall.mat", {"XAll": np.arange(40_030.0).reshape(-1, 2)})
    reading = read_source(tmp_path)
    assert (reading.source.benchmark, reading.source.test_items) == ("mirflickr", 2000)
    assert reading.text.shape == (20_015, 1386)
    assert len({tuple(labels) for labels in reading.get_column("labels")}) == 2582
    assert (reading.label_matrix == scipy.io.loadmat(tmp_path / "mirflickr25k-lall.mat")["LAll"]).all()
    assert reading.source.label_names[:2] == ["animals", "baby"]


def test_the_real_wikipedia_release(data):
    reading, released = read_source(data / "wikipedia"), scipy.io.loadmat(data / "wikipedia/raw_features.mat")
    assert reading.get_column("split") == ["train"] * 2173 + ["test"] * 693
    np.testing.assert_allclose(reading.image, np.vstack([released["I_tr"], released["I_te"]]), rtol=1e-6)
    np.testing.assert_allclose(reading.text, np.vstack([released["T_tr"], released["T_te"]]), rtol=1e-6)
    first_tested = reading.items[2173]
    assert (first_tested.id, first_tested.labels) == ("7e214fda4b30c95084e94fbec71ebde1", ["biology"])
