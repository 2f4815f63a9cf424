"""Workspaces that release 0.1.0 wrote. `1` has images and texts, and `1-ready-features` has two versions."""

import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.sources.reading import make_image, write_file
from tests.data.stub_encoders import STUB_ENCODERS, compute_vector
from tests.pipelines.collection.catalogue import open_index, read_served
from tests.pipelines.collection.conftest import empty_database, encoded_inputs  # noqa: F401
from tests.pipelines.collection.stored_files import find_in_workspace
from xmr import tracking
from xmr.core import locks, workspace
from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data.collection.store import Collection
from xmr.data.dataset import Dataset
from xmr.model import migration
from xmr.model.bundle import Bundle, write_bundle
from xmr.model.model import normalize_rows
from xmr.pipelines.prune import prune_workspace
from xmr.pipelines.sync import sync_collection
from xmr.search.live_index import LiveIndex
from xmr.tracking.registry import BUNDLE_TAG
from xmr.tracking.store import open_client

FIXTURES = Path(__file__).parent
SHAPE_COUNT = 24 + 6 - 1  # trained on, added and removed
TOY_IDS = set(map(str, range(48))) - {"7"} | {"new"}


def restore_workspace(fixture, name):
    """Returns the versions, the one with the most items first."""
    Location.of(FIXTURES / fixture).copy_to(workspace.get_home())
    bundles = (workspace.get_model_directory(name) / "bundles").list_children()
    bundles.sort(key=lambda bundle: -(bundle / "manifest.json").read_json()["items"])
    return [workspace.ModelVersion(name, number, "", bundle) for number, bundle in enumerate(bundles, 1)]


def register_versions(versions, database):
    """As 0.1.0 did. The first version is the champion."""
    workspace.get_local_directory().mkdir(parents=True, exist_ok=True)
    shutil.copy(database, workspace.get_local_directory())
    with open_client() as client:
        client.create_registered_model(name := versions[0].name)
        for version in versions:
            client.create_model_version(name, version.bundle.url, tags={BUNDLE_TAG: version.bundle.name})
        client.set_registered_model_alias(name, tracking.CHAMPION, "1")


def assert_same_items_and_vectors(index, bundle, removed_id):
    """Against the files of the format 1 bundle."""
    items = pa.ipc.open_file((bundle / "items.arrow").read_bytes()).read_all().to_pylist()
    starts = {"image": np.arange(len(items) + 1), "text": np.cumsum([0, *(i["text_rows"] for i in items)])}
    assert removed_id not in index.gallery
    for entry in (bundle / "manifest.json").read_json()["vectors"]:
        space, modality = f"{entry['modality']}.{entry['space']}", entry["modality"]
        vectors = np.frombuffer((bundle / f"{space}.f32").read_bytes(), "<f4").reshape(entry["shape"])
        for row, item in enumerate(items):
            if item["id"] != removed_id:
                segment, position = index.gallery.locate_id(item["id"])
                [served] = segment.items.slice(position, 1).to_pylist()
                assert [served[k] for k in ("texts", "labels", "metadata", "thumbnail")] == [
                    item[k] for k in ("text", "labels", "metadata", "thumbnail")
                ]
                actual = segment.vectors[space][slice(*segment.get_starts(space)[position : position + 2])]
                assert actual == pytest.approx(vectors[slice(*starts[modality][row : row + 2])], abs=1e-4)


@pytest.mark.parametrize("has_originals", [False, True])
def test_items_and_edits_migrate_without_encoding(home, tmp_path, has_originals):
    [version] = restore_workspace("1", "shapes")
    if has_originals:
        [file] = Dataset.open("shapes").files
        table = pq.read_table(file.path)
        paths = [str(write_file(tmp_path / f"{row}.png", make_image(row))) for row in range(len(table))]
        pq.write_table(table.set_column(table.column_names.index("image"), "image", [paths]), file.path)
    index = LiveIndex.open(version, load=lambda *_, **__: pytest.fail("an encoder was loaded"))
    assert (len(index.gallery), index.problems) == (SHAPE_COUNT, [])
    assert_same_items_and_vectors(index, version.bundle, "small-red-square")
    assert read_served(index)["small-black-hexagon"] == "a small black hexagon"
    stored_images = {file.read_bytes() for file in (index.collection.directory / "images").list_children()}
    assert (make_image(0) in stored_images) == has_originals


def test_without_any_dataset_the_thumbnails_become_the_images(home):
    [version] = restore_workspace("1", "shapes")
    (workspace.get_home() / "datasets").delete()
    collection = migration.open_collection(version)
    rows = {row["id"]: row for batch in collection.read_snapshot().read_items() for row in batch.to_pylist()}
    assert len(rows) == SHAPE_COUNT
    row = rows["large-red-triangle"]
    assert row["texts"] == ["a large red triangle", "3 red sides"]
    assert collection.locate_image(row["image_keys"][0]).read_bytes() == row["thumbnail"]


@pytest.mark.parametrize("deleted", ["nothing", "old version", "all versions"])
def test_ready_features_keep_their_vectors_when_datasets_were_deleted(home, deleted):
    champion, other = restore_workspace("1-ready-features", "toy")
    current = Dataset.open("toy").directory
    for directory in current.parent.list_children():
        if deleted == "all versions" or (deleted == "old version" and directory != current):
            directory.delete()
    index = LiveIndex.open(champion)
    assert_same_items_and_vectors(index, champion.bundle, "7")
    assert set(read_served(index, "id")) == set(read_served(LiveIndex.open(other), "id")) == TOY_IDS
    [rows] = index.collection.read_snapshot().read_items()
    estimated_count = len(rows) - rows["projections"].null_count
    assert estimated_count == {"nothing": 0, "old version": 3 + 6, "all versions": 47}[deleted]


@pytest.mark.parametrize("workspace_fixture", ["home", "s3_home"])
def test_any_version_first_migrates_the_champions_items(request, workspace_fixture, empty_database):  # noqa: F811
    request.getfixturevalue(workspace_fixture)
    register_versions(restore_workspace("1-ready-features", "toy"), empty_database)
    assert set(read_served(open_index("toy/2"), "id")) == TOY_IDS


def test_prune_erases_what_format_1_kept(home, empty_database):  # noqa: F811
    register_versions(restore_workspace("1", "shapes"), empty_database)
    (home / "expected.json").unlink()
    traces = [b"small-red-square", b"a small red square"]
    assert list(find_in_workspace(traces)) == traces
    assert prune_workspace()["skipped"] == []
    assert find_in_workspace(traces) == {}
    assert not list(home.glob("models/shapes/bundles/*/items.arrow"))
    assert len(open_index("shapes").gallery) == SHAPE_COUNT


def test_the_first_sync_does_not_empty_fields_whose_options_are_unknown(home, tmp_path, empty_database):  # noqa: F811
    register_versions(restore_workspace("1", "shapes"), empty_database)
    write_file(tmp_path / "a.png", make_image(0))
    lines = [f"{item_id},a.png,a shape" for item_id in read_served(open_index("shapes"))]
    with pytest.raises(UserError, match="recorded no column options"):
        sync_collection("shapes", write_file(tmp_path / "a.csv", "\n".join(["id,image,text", *lines])))


@pytest.mark.parametrize("step", ["store_images", "commit", "write_head"])
def test_an_interrupted_migration_is_completed(home, monkeypatch, step):
    [version] = restore_workspace("1", "shapes")

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Collection, step, interrupt)
        migration.open_collection(version)
    assert migration.is_pending("shapes")
    assert len(LiveIndex.open(version).gallery) == SHAPE_COUNT


def test_two_processes_migrate_once(home):
    [version] = restore_workspace("1", "shapes")
    script = (
        "import sys; from xmr.model import migration as m; print(flush=True); input();"
        "version = m.ModelVersion('shapes', 1, '', m.Location(sys.argv[1]));"
        "print(m.open_collection(version).read_snapshot().version)"
    )
    command = [sys.executable, "-c", script, version.bundle.uri]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        print(file=process.stdin, flush=True)
        snapshot = migration.open_collection(version).read_snapshot()
        assert json.loads(process.stdout.read()) == snapshot.version == 2
    assert snapshot.count_items() == SHAPE_COUNT


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_damaged_edit_is_named_and_later_ones_count(home, is_deleted):
    [version] = restore_workspace("1", "shapes")
    file = home / "models/shapes/edits/000000000001.parquet"
    file.unlink() if is_deleted else file.write_bytes(file.read_bytes()[:100])
    index = LiveIndex.open(version)
    assert len(index.gallery) == 24 - 1
    assert "000000000001.parquet is missing or damaged" in index.problems[0]


def test_a_read_only_workspace_serves_without_changing(home, monkeypatch):
    def refuse_lock(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    [version] = restore_workspace("1", "shapes")
    files = workspace.get_home().list_files().keys()
    monkeypatch.setattr(locks, "hold_lock", refuse_lock)
    assert len(LiveIndex.open(version).gallery) == SHAPE_COUNT
    assert workspace.get_home().list_files().keys() == files


def test_a_later_version_encodes_only_what_the_migrated_rows_lack(home, encoded_inputs):  # noqa: F811
    [version] = restore_workspace("1", "shapes")
    migration.open_collection(version)
    bundle, directory = Bundle.open(version.bundle), workspace.get_bundle_directory("shapes", "later")
    encoders = bundle.manifest.encoders.model_copy(update={"retrieval": STUB_ENCODERS.text})
    write_bundle(directory, bundle.model, encoders, {})
    index = LiveIndex.open(workspace.ModelVersion("shapes", 2, "", directory))
    assert_same_items_and_vectors(index, version.bundle, "small-red-square")
    segment = index.gallery.views[0].segment
    texts = [text for row in segment.items["texts"].to_pylist() for text in row]
    assert sorted(encoded_inputs) == sorted(set(texts))
    expected = normalize_rows(np.array([compute_vector(text) for text in texts]))
    assert segment.vectors["text.retrieval"] == pytest.approx(expected, abs=1e-6)
