import contextlib
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import xmr
from tests.commands import run_command
from tests.search.models import draw_shape, register_model, write_shapes
from tests.servers import wait_until
from tests.serving.server import encode_drawing, get_error_message, start_server
from xmr import tracking
from xmr.core.errors import RunError
from xmr.data.item import Item
from xmr.pipelines.sync import sync_collection
from xmr.search import index_store
from xmr.serving import live_model
from xmr.serving.live_model import LiveModel

RED_CIRCLE = "shapes/red circle"
RED_CIRCLE_PATH = "/items/shapes%2Fred%20circle"


@contextlib.contextmanager
def run_clients(*functions):
    """Call each function repeatedly in its own thread during the block, and re-raise its failure."""
    stop_event = threading.Event()

    def run_loop(function):
        while not stop_event.wait(0.02):
            function()

    with ThreadPoolExecutor(len(functions)) as pool:
        futures = [pool.submit(run_loop, function) for function in functions]
        try:
            yield
        finally:
            stop_event.set()
            for future in futures:
                future.result()


def test_a_promotion_and_a_rollback_fail_no_request_and_mix_no_versions(shapes, model, writable_server):
    writable_server.http.delete(RED_CIRCLE_PATH)
    register_model(shapes, model, seed=1, promote=False)
    query = {"text": "a red circle", "target": "image"}

    def get_scores(response):
        return {result["id"]: result["score"] for result in response["results"]}

    expected = {version: get_scores(xmr.load(f"{model}/{version}").search(**query)) for version in (1, 2)}
    assert expected[1] != expected[2]
    assert RED_CIRCLE not in expected[2]
    served_versions = []

    def check_search():
        response = writable_server.search(**query)
        assert get_scores(response) == pytest.approx(expected[response["version"]], abs=1e-3)
        served_versions.append(response["version"])

    with run_clients(check_search, check_search):
        for version in (2, 1):
            tracking.set_champion(f"{model}/{version}")
            wait_until(lambda version=version: served_versions[-5:] == [version] * 5, 60)


def test_writes_and_searches_succeed_during_a_sync_and_a_promotion(shapes, model, writable_server, tmp_path):
    counter, written_ids = itertools.count(), []

    def put_and_find_item():
        item_id = f"code{next(counter)}"
        body = {"text": "a scarf", "metadata": {"code": item_id}}
        assert writable_server.http.put(f"/items/{item_id}", json=body).status_code == 200
        assert writable_server.search_ids(text="scarf", filter={"code": item_id}) == [item_id]
        written_ids.append(item_id)

    catalogue_path = write_shapes(tmp_path)
    catalogue_path.write_text(catalogue_path.read_text().replace(RED_CIRCLE, "renamed"))
    with run_clients(put_and_find_item, lambda: writable_server.search(text="red")):
        sync_collection(model, str(catalogue_path))
        wait_until(lambda: writable_server.search_ids(text="a red circle")[0] == "renamed", 60)
        register_model(shapes, model, seed=1)
        wait_until(lambda: writable_server.get_info()["version"] == 2 and written_ids, 60)
    assert writable_server.get_info()["items"] == 12 + len(written_ids)
    assert writable_server.http.get(RED_CIRCLE_PATH).status_code == 404


def test_a_write_that_overlaps_a_swap_is_in_the_new_version_on_return(shapes, model):
    served = LiveModel(model)
    register_model(shapes, model, seed=1)

    def swap_then_remove(old_index):
        served.follow_registry()
        old_index.remove([RED_CIRCLE])

    served.apply_write(swap_then_remove)
    assert (served.index.version.version, RED_CIRCLE in served.index.gallery) == (2, False)


def test_the_old_version_serves_until_the_new_index_is_built(shapes, model, writable_server, monkeypatch):
    version = register_model(shapes, model, seed=1, promote=False)
    (index_store.get_indexes_directory(model) / version.bundle.name).delete()
    write_segment, started, release = index_store.write_segment, threading.Event(), threading.Event()

    def write_after_release(*arguments):
        started.set()
        release.wait()
        write_segment(*arguments)

    monkeypatch.setattr(index_store, "write_segment", write_after_release)
    tracking.set_champion(str(version))  # only the alias moves, as in MLflow's UI
    try:
        assert started.wait(60)
        assert writable_server.http.delete(RED_CIRCLE_PATH).status_code == 200
        assert writable_server.search(text="a red circle")["version"] == 1
    finally:
        release.set()
    response = wait_until(
        lambda: (body := writable_server.search(text="red", k=20))["version"] == 2 and body, 60
    )
    assert len(response["results"]) == 11


def test_a_damaged_champion_leaves_the_old_one_serving_even_after_a_restart(shapes, model, writable_server):
    damaged = register_model(shapes, model, seed=1, promote=False)
    os.truncate((damaged.bundle / "model.safetensors").path, 8)
    tracking.set_champion(str(damaged))
    assert "damaged" in wait_until(lambda: writable_server.get_info()["problems"], 60)[0]
    with start_server(model) as restarted_server:
        for server in (writable_server, restarted_server):
            assert server.search_ids(text="a red circle")[0] == RED_CIRCLE
            assert (server.get_info()["version"], len(server.get_info()["problems"])) == (1, 1)
    tracking.set_champion(f"{model}/1")
    wait_until(lambda: not writable_server.get_info()["problems"], 60)


def test_an_unreachable_registry_is_reported_while_search_and_writes_continue(
    model, writable_server, monkeypatch
):
    def raise_unreachable(_):
        raise RunError("The MLflow server does not answer.")

    other_index = xmr.load(model).index
    with monkeypatch.context() as patch:
        patch.setattr(tracking, "resolve_version", raise_unreachable)
        assert "does not answer" in wait_until(lambda: writable_server.get_info()["problems"], 60)[0]
        other_index.remove([RED_CIRCLE])
        wait_until(lambda: RED_CIRCLE not in writable_server.search_ids(text="a red circle"), 60)
        assert writable_server.http.get("/health").status_code == 200
    wait_until(lambda: not writable_server.get_info()["problems"], 60)


def test_a_write_that_storage_refuses_is_not_acknowledged(writable_server, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(writable_server.service.model.index.collection, "write", raise_disk_full)
    body = {"image": encode_drawing("purple"), "text": "a purple square"}
    assert "No space left" in get_error_message(writable_server.http.put("/items/new", json=body), 503)
    assert writable_server.http.get("/items/new").status_code == 404


def test_concurrent_writes_share_commits(writable_server):
    def put_item(index):
        return writable_server.http.put(f"/items/{index}", json={"text": "a scarf"}).status_code

    initial_version = writable_server.get_info()["edits"]
    with ThreadPoolExecutor(24) as pool:
        assert set(pool.map(put_item, range(24))) == {200}
    info = writable_server.get_info()
    assert info["items"] == 36
    assert 0 < info["edits"] - initial_version < 24


def test_only_the_designated_replica_rebuilds_the_stored_index(model, monkeypatch):
    monkeypatch.setattr(live_model, "COMPACTION_POLL_SECONDS", 0.05)
    monkeypatch.setattr(index_store, "MIN_REBUILD_CHANGES", 1)
    is_owner, poll_counter = threading.Event(), threading.Semaphore(0)

    def list_index_manifests():
        return set(Path(index_store.get_indexes_directory(model).path).glob("*/*/manifest.json"))

    with start_server(model, should_compact=lambda: poll_counter.release() or is_owner.is_set()) as server:
        initial_manifests = list_index_manifests()
        server.service.model.index.put([Item(id=str(index), texts=["a scarf"]) for index in range(3)])
        while poll_counter.acquire(blocking=False):
            pass
        assert all(poll_counter.acquire(timeout=60) for _ in range(2))
        assert list_index_manifests() == initial_manifests
        is_owner.set()
        wait_until(lambda: list_index_manifests() - initial_manifests, 60)
        assert len(server.search_ids(text="scarf", k=20)) == 15


def test_xmr_index_changes_a_running_server(model, writable_server, tmp_path):
    (tmp_path / "purple.png").write_bytes(draw_shape("purple"))
    (tmp_path / "more.csv").write_text(
        f"id,image,text\n007,purple.png,purple\n{RED_CIRCLE},purple.png,changed"
    )
    run_command("index", model, tmp_path / "more.csv")
    assert writable_server.http.get(RED_CIRCLE_PATH).json()["texts"] == ["changed"]
    run_command("index", model, "--remove", RED_CIRCLE, "007")
    wait_until(lambda: len(writable_server.search_ids(text="purple", k=20)) == 11, 60)
