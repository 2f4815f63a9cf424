"""Encoding on Ray Data."""

import os
import signal

import numpy as np
import pyarrow as pa
import pytest
import ray

from tests.commands import kill_with_children, start_command
from tests.servers import wait_until
from xmr.core.errors import RunError
from xmr.data.dataset import SPLITS, Dataset
from xmr.pipelines import runtime
from xmr.pipelines.prepare import encoding, pool, prepare
from xmr.pipelines.prepare.worker import BatchEncoder


@pytest.fixture
def on_ray(ray_cluster, monkeypatch):
    monkeypatch.setattr(encoding, "MAX_LOCAL_IMAGES", 0)
    monkeypatch.setattr(encoding, "BATCH_SIZE_RANGE", (4, 4))


def test_a_pool_that_loses_a_worker_gives_the_same_vectors_as_threads(
    shop, tmp_path, monkeypatch, request, capfd
):
    expected = prepare(shop.save(), "shop", encoders="light").read(*SPLITS)
    died = tmp_path / "died"

    class CrashingOnceEncoder(BatchEncoder):
        def __call__(self, batch):
            contents = batch["content"].to_pylist()
            assert not any(content.endswith(".png") for content in contents)
            if "thing 1" in contents and not died.exists():
                died.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(batch)

    request.getfixturevalue("on_ray")
    monkeypatch.setattr(pool, "BatchEncoder", CrashingOnceEncoder)
    monkeypatch.setattr(
        pool.runtime, "is_private_cluster", lambda: False
    )  # so the images must travel through the workspace
    monkeypatch.setenv("XMR_HOME", str(tmp_path / "another home"))
    capfd.readouterr()
    pairs = prepare(shop.save(), "shop", encoders="light").read(*SPLITS)
    assert died.exists()
    assert not list(tmp_path.glob("another home/cache/staging/*"))
    np.testing.assert_allclose(pairs.image, expected.image, atol=1e-4)
    np.testing.assert_allclose(pairs.text, expected.text, atol=1e-4)
    assert "Traceback" not in capfd.readouterr().err


def test_a_worker_that_always_dies_is_an_error(shop, on_ray, monkeypatch):
    class CrashingEncoder(BatchEncoder):
        def __call__(self, batch):
            os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(pool, "BatchEncoder", CrashingEncoder)
    with pytest.raises(RunError, match="keeps dying"):
        prepare(shop.save(), "shop", encoders="light")
    wait_until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 30)


def test_a_full_cluster_still_works_and_reports_a_workers_error_plainly(shop, on_ray, monkeypatch):
    class FullDisk(BatchEncoder):
        def __call__(self, batch):
            raise OSError("No space left")

    monkeypatch.setattr(pool, "BatchEncoder", FullDisk)
    everything = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
    try:
        wait_until(lambda: "CPU" not in ray.available_resources())
        with pytest.raises(OSError) as raised:
            prepare(shop.save(), "shop", encoders="light")
        assert str(raised.value) == "No space left"
    finally:
        ray.util.remove_placement_group(everything)


@pytest.mark.parametrize(
    ("nodes", "free", "expected"),
    [
        ([(2, 0)], {"CPU": 2}, (1, 0, 2)),
        ([(64, 0)] * 2, {"CPU": 128}, (8, 0, 16)),
        ([(16, 2)], {"CPU": 16, "GPU": 2}, (1, 1, 2)),
        ([(4, 1)], {"CPU": 3}, (1, 0, 8)),
        ([(64, 0)] * 2, {"CPU": 9}, (1, 0, 128)),
    ],
)
def test_actors_fit_the_cluster(monkeypatch, nodes, free, expected):
    cluster = [runtime.Node(*node) for node in nodes]
    gpus = sum(node.gpus for node in cluster)
    present = {"CPU": sum(node.cpus for node in cluster), "GPU": gpus}
    capacity = 4 * gpus or present["CPU"]
    monkeypatch.setattr(runtime, "list_nodes", lambda: cluster)
    monkeypatch.setattr(
        runtime, "get_task_resources", lambda: runtime.WorkerResources(1, 0.25 * bool(gpus), capacity)
    )
    monkeypatch.setattr(pool, "RELEASE_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(ray, "nodes", lambda: cluster)
    monkeypatch.setattr(ray, "available_resources", lambda: free)
    monkeypatch.setattr(ray, "cluster_resources", lambda: present)
    assert pool._choose_actor_resources() == runtime.WorkerResources(*expected)


def test_a_killed_run_continues(shop, home, encoded):
    first = prepare(shop.save(), "shop", encoders="light")
    cached = set(home.glob("cache/features/*/[!.]*"))
    shop.add(*range(12, 108))
    one_core = os.environ | {"OMP_NUM_THREADS": "1"}
    with start_command(
        "prepare", shop.save(), "--name", "shop", "--encoders", "light", env=one_core
    ) as process:
        wait_until(lambda: set(home.glob("cache/features/*/[!.]*")) - cached)
        kill_with_children(process.pid)
    assert Dataset.open("shop") == first
    kept = sum(
        len(pa.ipc.open_file(file).read_all()) for file in set(home.glob("cache/features/*/[!.]*")) - cached
    )
    encoded.clear()
    assert sum(prepare(shop.save(), "shop", encoders="light").manifest.splits.values()) == 108
    assert 0 < len(encoded) == 96 - kept < 96
