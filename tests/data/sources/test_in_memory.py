import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

from tests.data.sources.reading import make_image, read_source, write_file
from xmr.core.errors import UserError

COLUMNS = {"sku": [1, 2], "photo": ["0.png", None], "title": ["x", "y"], "tags": [["a", "b"], []]}
EXPECTED = [("1", 1, ["x"], ["a", "b"]), ("2", 0, ["y"], [])]


@pytest.fixture(autouse=True)
def working_directory(home, tmp_path, monkeypatch):
    write_file(tmp_path / "0.png", make_image(0))
    monkeypatch.chdir(tmp_path)


def read_fields(source):
    return [(item.id, len(item.image_keys), item.texts, item.labels) for item in read_source(source).items]


def test_pandas_and_arrow_tables():
    table = pa.table(COLUMNS)
    frame = table.to_pandas()
    sources = (table, table.to_batches()[0], frame, frame.set_index("sku"), frame.convert_dtypes())
    assert list(map(read_fields, sources)) == [EXPECTED] * len(sources)


def test_images_as_objects_and_typed_metadata(tmp_path):
    pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    images = [Image.fromarray(pixels), pixels, tmp_path / "0.png"]
    columns = {"id": [1, 2, 3], "image": images, "added": pd.to_datetime(["2024-02-01", None, None])}
    items = read_source(pd.DataFrame(columns), metadata="all").items
    for item in items[:2]:
        np.testing.assert_array_equal(Image.open(item.image_uris[0]), pixels)
    assert items[2].image_uris == [str(tmp_path / "0.png")]
    assert [item.metadata["added"] for item in items] == ["2024-02-01", None, None]


def test_a_hugging_face_dataset_with_splits_and_class_names():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_dict(
        {"image": [Image.new("RGB", (4, 4), c) for c in ("red", "blue")], "label": [1, 0]}
    )
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["blue", "red"]))
    items = read_source(datasets.DatasetDict(train=dataset.select([1]), test=dataset.select([0]))).items
    assert [(item.split, item.labels) for item in items] == [("train", ["blue"]), ("test", ["red"])]
    assert Image.open(items[0].image_uris[0]).getpixel((0, 0)) == (0, 0, 255)
    assert read_fields(datasets.Dataset.from_dict(COLUMNS)) == EXPECTED


def test_a_ray_dataset(ray_cluster):
    import ray.data

    assert read_fields(ray.data.from_arrow(pa.table(COLUMNS))) == EXPECTED


def test_another_type_is_named():
    with pytest.raises(UserError, match="source has the type set"):
        read_source({1})
