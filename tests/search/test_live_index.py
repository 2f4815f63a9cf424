"""Writes through a live index, and the stored index behind it."""

import errno
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.samples import make_synthetic_arrays, publish_arrays
from tests.search.models import open_unregistered_retriever
from tests.servers import wait_until
from xmr.core import locks, workspace
from xmr.core.errors import NotFound, UserError
from xmr.data.collection import store
from xmr.data.collection.snapshot import CollectionUnreadable
from xmr.data.item import Item
from xmr.search import index_store, live_index
from xmr.search.live_index import LiveIndex
from xmr.search.retriever import Retriever

ARRAYS = make_synthetic_arrays(items=30)
INITIAL_IDS = set(map(str, range(30)))


@pytest.fixture
def dataset(home):
    return publish_arrays("toy", ARRAYS)


@pytest.fixture
def index(dataset):
    return open_unregistered_retriever(dataset).index


def make_item(item_id, row=0, **fields):
    features = {f"{modality}_features": [ARRAYS[modality][row].tolist()] for modality in ("image", "text")}
    return Item(id=item_id, **features | fields)


def get_scores(index):
    results = Retriever(index).search(features=ARRAYS["image"][0], target="text", focus=1, k=1000)["results"]
    scores = {result["id"]: result["score"] for result in results}
    assert len(scores) == len(results) == len(index.gallery)
    return scores


def list_index_directories():
    return sorted(Path(workspace.get_home().path).glob("models/toy/indexes/*/*"))


def test_writes_are_searchable_at_once_and_in_every_version(dataset, index):
    counts = index.put([make_item("new", labels=["Fresh"], metadata={"price": 3}), make_item("4", row=9)])
    assert (counts.added, counts.changed, index.remove(["5"]).removed) == (1, 1, 1)
    for reader in (index, LiveIndex.open(index.version), open_unregistered_retriever(dataset, seed=1).index):
        scores = get_scores(reader)
        assert set(scores) == INITIAL_IDS - {"5"} | {"new"}
        assert scores["4"] == pytest.approx(scores["9"], abs=1e-5)
        assert Retriever(reader).get_item("new")["metadata"] == {"price": 3}


def test_an_emptied_collection_has_an_empty_index(dataset, index):
    index.remove(sorted(INITIAL_IDS))
    assert get_scores(index) == get_scores(open_unregistered_retriever(dataset, seed=1).index) == {}


def test_a_refused_write_changes_nothing(index):
    version = index.collection_version
    with pytest.raises(UserError, match="24 numbers, not 1"):
        index.put([make_item("good"), make_item("bad", image_features=[[1.0]])])
    with pytest.raises(UserError, match="needs image_features or text_features"):
        index.put([Item(id="bad", texts=["no features"])])
    with pytest.raises(NotFound):
        index.remove(["1", "nobody"])
    assert LiveIndex.open(index.version).collection_version == version


def test_concurrent_writes_share_one_commit_and_fail_separately(index):
    version = index.collection_version
    with ThreadPoolExecutor(10) as pool:
        with locks.hold_lock("collections/toy@commit"):
            futures = [pool.submit(index.put, [make_item("first")])]
            wait_until(lambda: index.collection._is_committing)
            futures += [pool.submit(index.put, [make_item(f"new{number % 4}")]) for number in range(8)]
            refused = pool.submit(index.remove, ["nobody"])
            wait_until(lambda: len(index.collection._pending) == 9)
        counts = [future.result() for future in futures]
    assert isinstance(refused.exception(), NotFound)
    assert (sum(c.added for c in counts), sum(c.changed for c in counts)) == (5, 4)
    assert (index.collection_version, len(index.gallery)) == (version + 2, 35)


@pytest.mark.parametrize("workspace_fixture", ["home", "s3_home"])
def test_two_writers_lose_nothing_and_count_truly(request, workspace_fixture, monkeypatch):
    request.getfixturevalue(workspace_fixture)
    monkeypatch.setattr(store, "MAX_SMALL_FRAGMENTS", 5)
    first = open_unregistered_retriever(publish_arrays("toy", ARRAYS)).index
    writers = [first, LiveIndex.open(first.version)]

    def write_items(number):
        changes = ([make_item(f"{number}-{n}", n), make_item(f"both-{n}", number)] for n in range(6))
        return sum(writers[number].put(items).added for items in changes)

    with ThreadPoolExecutor(2) as pool:
        assert sum(pool.map(write_items, range(2))) == 18
    assert len(first.collection.read_snapshot().table.get_fragments()) <= 5
    for writer in writers:
        writer.refresh()
        assert len(writer.gallery) == 48
        assert get_scores(writer) == pytest.approx(get_scores(LiveIndex.open(first.version)), abs=1e-5)


def test_features_of_another_width_are_reported_and_deletions_hold(index):
    index.remove(["5"])
    narrower = open_unregistered_retriever(
        publish_arrays("narrower", ARRAYS | {"text": ARRAYS["text"][:, :8]}), "toy"
    ).index
    assert "cannot search 29 of the items" in narrower.problems[0]
    narrower.put([make_item("1", text_features=[[1.0] * 8])])
    assert "cannot search 28 of the items" in narrower.problems[0]
    index.refresh()
    assert set(get_scores(index)) == INITIAL_IDS - {"1", "5"}


def test_deletions_apply_while_new_items_cannot_be_encoded(index, monkeypatch):
    writer = LiveIndex.open(index.version)
    writer.put([make_item("new")])
    writer.remove(["5"])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(index.encoder, "encode", lambda *_: 1 / 0)
        index.refresh()
    assert set(get_scores(index)) == INITIAL_IDS - {"5"}
    index.refresh()
    assert "new" in index.gallery


def test_compaction_replaces_the_stored_index_and_other_replicas_load_it(index, monkeypatch):
    monkeypatch.setattr(index_store, "MIN_REBUILD_CHANGES", 3)
    monkeypatch.setattr(live_index, "INDEX_POLL_SECONDS", 0)
    replica, [old_directory] = LiveIndex.open(index.version), list_index_directories()
    index.put([make_item(f"new{row}", row) for row in range(3)])
    assert not index.compact_if_needed()
    index.remove(["5"])
    expected = get_scores(index)
    assert index.compact_if_needed()
    assert len(list_index_directories()) == 1 and not old_directory.exists()
    replica.refresh()
    for thread in threading.enumerate():
        if thread.name == "xmr-index":
            thread.join()
    for reader in (index, replica):
        assert [len(view.segment) for view in reader.gallery.views] == [32]
        assert get_scores(reader) == pytest.approx(expected, abs=1e-5)


def damage_file(file, kind):
    content = file.read_bytes()
    file.unlink()  # a mapped file must not change under its reader
    if kind == "truncate":
        file.write_bytes(content[: len(content) // 2])
    elif kind == "alter":
        file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize("kind", ["truncate", "alter", "delete"])
@pytest.mark.parametrize("name", ["manifest.json", "items.arrow", "text.item.f32"])
def test_a_damaged_index_is_rebuilt(index, name, kind):
    expected, [directory] = get_scores(index), list_index_directories()
    damage_file(directory / name, kind)
    assert get_scores(LiveIndex.open(index.version)) == expected
    assert len(list_index_directories()) == 1 and not directory.exists()


@pytest.mark.parametrize(
    ("pattern", "kind"),
    [("data/*", "truncate"), ("data/*", "delete"), ("data/*", "rename"), ("_versions/*.manifest", "delete")],
)
def test_damage_to_the_last_write_is_named(index, pattern, kind):
    table = Path(index.collection.directory.path, "items.lance")
    old_files = set(table.glob(pattern))
    index.put([make_item(item_id := uuid.uuid4().hex)])
    [file] = set(table.glob(pattern)) - old_files
    if kind == "rename":
        file.write_bytes(file.read_bytes().replace(item_id.encode(), item_id[::-1].encode()))
    else:
        damage_file(file, kind)
    with pytest.raises(CollectionUnreadable, match="collections/toy is damaged"):
        LiveIndex.open(index.version)


def test_a_read_only_workspace_serves_without_a_stored_index(index, monkeypatch):
    def refuse_lock(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    index.remove(["5"])
    index_store.get_indexes_directory("toy").delete()
    monkeypatch.setattr(locks, "hold_lock", refuse_lock)
    assert get_scores(LiveIndex.open(index.version)) == pytest.approx(get_scores(index), abs=1e-5)
    assert list_index_directories() == []
