"""A run that is interrupted by a fault ends with the same weights as an uninterrupted one."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests import servers
from tests.commands import filter_running, run_command, start_command, wait_for_result
from tests.samples import make_synthetic_arrays, publish_arrays
from tests.servers import wait_until
from xmr import tracking
from xmr.core import workspace
from xmr.core.errors import RunError
from xmr.pipelines.resumable_run import open_resumable_run
from xmr.tracking.store import open_client

pytestmark = pytest.mark.usefixtures("skip_report")

EPOCHS = 100
TRAIN = ("train", "shop", "--workers", 2, "--set", f"epochs={EPOCHS}", "--set", "keep=last")


def read_weights(model="shop"):
    return (tracking.resolve_version(model).bundle / "model.safetensors").read_bytes()


def read_attempt_epochs(home):
    [progress] = home.glob("runs/*/progress.json")
    return [record["epoch"] for record in json.loads(progress.read_text())]


def wait_for_training(home, driver=None):
    wait_until(lambda: read_attempt_epochs(home)[-1] > 5, process=driver)


def assert_one_complete_run(result):
    with open_client() as client:
        [run] = client.search_runs([client.get_experiment_by_name("shop").experiment_id])
        epochs = sorted(metric.step for metric in client.get_metric_history(run.info.run_id, "loss"))
    assert (run.info.run_id, run.info.status) == (result["run_id"], "FINISHED")
    assert epochs == list(range(1, EPOCHS + 1))
    assert [model["aliases"] for model in tracking.list_versions()] == [["champion"]]
    assert (workspace.get_home() / "runs").list_children() == []


@pytest.fixture(scope="module")
def expected_weights(ray_cluster, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XMR_HOME", str(tmp_path_factory.mktemp("expected_weights")))
        publish_arrays("shop")
        assert_one_complete_run(run_command(*TRAIN))
        return read_weights()


def test_workers_listen_on_loopback_and_a_killed_one_is_replaced(expected_weights, home):
    publish_arrays("shop")

    def kill_a_worker():
        wait_for_training(home)
        descendants = psutil.Process().children(recursive=True)
        workers = [p for p in filter_running(descendants) if "RayTrainWorker" in " ".join(p.cmdline())]
        hosts = {c.laddr.ip for p in workers for c in p.net_connections() if c.status == psutil.CONN_LISTEN}
        workers[0].kill()
        assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}
        wait_until(lambda: read_attempt_epochs(home)[0] > 1)  # it resumed, and did not start over

    with ThreadPoolExecutor() as pool:
        killer = pool.submit(kill_a_worker)
        assert_one_complete_run(run_command(*TRAIN))
        killer.result()
    assert read_weights() == expected_weights


def test_a_killed_driver_and_an_mlflow_outage(expected_weights, home, tmp_path, monkeypatch):
    publish_arrays("shop")
    [port] = servers.find_free_ports(1)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")

    with ThreadPoolExecutor() as pool, servers.start_mlflow_server(tmp_path, port):  # the server ends first
        with start_command(*TRAIN) as driver:
            wait_for_training(home, driver)
            descendants = psutil.Process(driver.pid).children(recursive=True)
            driver.kill()
        wait_until(lambda: not filter_running(descendants))
        retry = pool.submit(run_command, *TRAIN)
        wait_until(lambda: read_attempt_epochs(home)[0] > 1)
    with pytest.raises(RunError, match="MLflow"):
        retry.result()

    with servers.start_mlflow_server(tmp_path, port):
        assert tracking.list_versions() == []
        monkeypatch.setattr(
            "xmr.pipelines.distributed.fit_on_cluster", None
        )  # the finished training was kept
        assert_one_complete_run(run_command(*TRAIN))
        assert read_weights() == expected_weights


@pytest.fixture
def small_disk(home):
    home.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", home], capture_output=True
    ).returncode:
        pytest.skip("mounting a small file system needs root on Linux")
    yield home
    subprocess.run(["umount", "--lazy", home], check=True)


def test_a_full_disk(expected_weights, small_disk):
    publish_arrays("shop")

    def fill_disk():
        wait_for_training(small_disk)
        with (small_disk / "filler").open("wb", buffering=0) as filler:
            while not done.done():  # also take what the run frees
                with pytest.raises(OSError, match="No space"):
                    while True:
                        filler.write(bytes(4096))
                time.sleep(0.01)

    with ThreadPoolExecutor() as pool:
        done = pool.submit(run_command, *TRAIN)
        fill_disk()
    with pytest.raises((RunError, OSError), match=r"space|full"):
        done.result()
    (small_disk / "filler").unlink()
    assert tracking.list_versions() == []
    assert_one_complete_run(run_command(*TRAIN))
    assert read_weights() == expected_weights


def test_two_runs_at_once_in_a_new_workspace_and_ctrl_c(home):
    publish_arrays("shop")
    short = ("train", "shop", "--set", "epochs=2")
    with start_command(*short) as first, start_command(*short) as second:
        results = [wait_for_result(first), wait_for_result(second)]
    assert sorted(result["version"] for result in results) == [1, 2]
    assert [result["champion"] for result in results].count(True) == 1

    with start_command("train", "shop", "--set", "epochs=100000", "--workers", 2, process_group=0) as driver:
        wait_for_training(home, driver)
        descendants = psutil.Process(driver.pid).children(recursive=True)
        os.killpg(driver.pid, signal.SIGINT)
        output, messages = driver.communicate(timeout=60)
    assert (driver.returncode != 0, output, "Traceback" in messages) == (True, "", False)
    wait_until(lambda: not filter_running(descendants), seconds=10)


def test_only_the_same_settings_on_the_same_data_resume(home):
    def interrupt_run(dataset, settings):
        with pytest.raises(KeyboardInterrupt), open_resumable_run("train", "shop", dataset, settings) as work:
            raise KeyboardInterrupt
        return work

    dataset = publish_arrays("shop")
    first = interrupt_run(dataset, {"lr": 1})
    assert interrupt_run(dataset, {"lr": 1}) == first
    changed = [
        interrupt_run(dataset, {"lr": 2}),
        interrupt_run(publish_arrays("shop", make_synthetic_arrays(seed=1)), {"lr": 1}),
    ]
    assert all(work.directory != first.directory and work.run != first.run for work in changed)
