import pyarrow as pa
import pytest

from tests.data.sources.reading import make_image, write_file
from tests.data.stub_encoders import DIMENSION, STUB_ENCODERS, compute_vector, load_stub_encoder
from xmr.core.encoder_spec import EncoderSpec
from xmr.core.storage import Location
from xmr.data import feature_cache
from xmr.data.feature_cache import compute_content_key, retain_keys, write_entries
from xmr.data.item import ENCODED_ITEM_SCHEMA, ITEM_SCHEMA
from xmr.encoders.features import IMAGE_CHANGED, FeatureStore
from xmr.encoders.images import decode


@pytest.fixture
def encode(home, tmp_path):
    """Encodes items, given as (images, texts) by id."""

    def save_image(content):
        return write_file(tmp_path / compute_content_key(content), content).name

    def encode_items(store, **items):
        rows = [
            {
                "id": key,
                "texts": texts,
                "labels": [],
                "metadata": "{}",
                "image_keys": [*map(save_image, images)],
            }
            for key, (images, texts) in items.items()
        ]
        return store.encode_items(pa.Table.from_pylist(rows, ITEM_SCHEMA), Location.of(tmp_path).__truediv__)

    return encode_items


def open_store(encoders=STUB_ENCODERS):
    return FeatureStore(encoders, load=load_stub_encoder)


def test_each_image_and_text_gets_its_vector_and_a_broken_item_its_cause(encode):
    retrieval = EncoderSpec(kind="stub", dimension=DIMENSION, model="retrieval")
    store = open_store(STUB_ENCODERS.model_copy(update={"retrieval": retrieval}))
    images = [make_image(1), make_image(2)]
    table, errors = encode(store, a=([], ["x", "y"]), b=([b"html"], ["x"]), c=(images, []))
    assert (table.schema, list(errors)) == (ENCODED_ITEM_SCHEMA, ["b"])
    assert "not an image" in errors["b"]
    first, last = table.to_pylist()
    assert (first["thumbnail"], first["image_features"], last["text_features"]) == (None, [], [])
    assert first["text_features"] == [compute_vector(text).tolist() for text in "xy"]
    assert first["retrieval_features"] == [compute_vector(text, "retrieval").tolist() for text in "xy"]
    assert last["image_features"] == [compute_vector(decode(image), "image").tolist() for image in images]
    assert last["thumbnail"].startswith(b"\xff\xd8")
    assert len(encode(store)[0]) == 0


@pytest.mark.parametrize("text_count", [2, 40])
def test_another_process_reuses_the_entries(encode, text_count):
    item = ([make_image(1)], [f"text {number}" for number in range(text_count)])
    reader, writer = open_store(), open_store()
    encode(reader, other=([], ["other"]))
    assert encode(writer, a=item) == encode(reader, a=item)
    assert (writer.encoded_count, reader.encoded_count) == (1 + text_count, 1)


def test_one_row_does_not_scan_a_large_cache(encode, monkeypatch):
    monkeypatch.setattr(feature_cache, "SCANNED_FILES_PER_KEY", 4)
    for number in range(10):
        encode(open_store(), a=([], [f"text {number}"]))
    opened, read_file = [], feature_cache._read_file
    monkeypatch.setattr(feature_cache, "_read_file", lambda *args: opened.append(args[0]) or read_file(*args))
    store = open_store()
    encode(store, a=([], ["text 3", "new"]))
    assert (store.encoded_count, len(set(opened))) == (1, 2)


def test_retain_keys_erases_all_else_while_a_store_is_open(encode, home):
    store, images = open_store(), [make_image(1), make_image(2)]
    expected, _ = encode(store, a=(images[:1], ["kept"]), b=(images[1:], ["erased"]))
    assert retain_keys([compute_content_key(images[0])], ["kept"]) == 2
    stored = b"".join(file.read_bytes() for file in home.glob("cache/features/*/*"))
    assert compute_vector("kept").tobytes() in stored
    assert compute_vector("erased").tobytes() not in stored
    assert expected["thumbnail"][1].as_py() not in stored
    assert encode(store, a=(images[:1], ["kept"]), b=(images[1:], ["erased"]))[0] == expected
    assert store.encoded_count == 4 + 2


def test_an_error_from_an_older_decoder_is_retried(encode):
    store, image = open_store(), make_image(1)
    cache = store.caches["image"]
    entry = {"key": compute_content_key(image), "problem": "unsupported", "features": [0] * DIMENSION}
    write_entries(cache.directory, pa.Table.from_pylist([entry], cache.schema.remove_metadata()))
    assert encode(store, a=([image], []))[1] == {}


def test_a_replaced_file_gives_no_vector_and_an_unwritable_cache_no_error(
    encode, home, tmp_path, monkeypatch
):
    def refuse_write(*_):
        raise PermissionError

    monkeypatch.setattr(feature_cache, "write_entries", refuse_write)
    rows = pa.Table.from_pylist([{"id": "a", "texts": [], "image_keys": ["0" * 32]}], ITEM_SCHEMA)
    file = Location.of(write_file(tmp_path / "other.png", make_image(1)))
    assert open_store().encode_items(rows, lambda _: file)[1] == {"a": IMAGE_CHANGED}
    assert len(encode(open_store(), a=([make_image(1)], ["x"]))[0]) == 1
