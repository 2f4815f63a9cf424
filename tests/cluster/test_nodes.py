"""Two Ray nodes that share no disk, each in a network namespace. `make test-nodes` runs this."""

import contextlib
import csv
import itertools
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests import servers
from tests.commands import XMR
from tests.servers import submit_job, wait_until
from xmr import tracking
from xmr.core import environment, workspace
from xmr.core.storage import Location

pytestmark = pytest.mark.nodes

HEAD = "192.0.2.1"
LINK = "nodes"
NUMBERS = itertools.count(2)


def run_shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


@pytest.fixture(scope="module")
def network(namespaces):
    run_shell(f"ip link add {LINK} type bridge; ip address add {HEAD}/24 dev {LINK}")
    run_shell(f"ip link set {LINK} up")


@contextlib.contextmanager
def start_second_node(cluster, log):
    """Empty directories hide the head's home and temporary files from it. Leaving the block kills it."""
    number = next(NUMBERS)
    script = f"""
        mount -t tmpfs tmpfs "$HOME"; mount -t tmpfs tmpfs "$RAY_TMPDIR"
        until ip link set far{number} name {LINK} 2>/dev/null; do sleep 0.1; done
        ip link set lo up; ip address add 192.0.2.{number}/24 dev {LINK}; ip link set {LINK} up
        ray start --block --address "$RAY_ADDRESS" --node-ip-address 192.0.2.{number} --num-cpus 1
    """
    with servers.run_process(["unshare", "--net", "--mount", "sh", "-ec", script], log, env=cluster) as node:
        wait_until(lambda: os.readlink(f"/proc/{node.pid}/ns/net") != os.readlink("/proc/self/ns/net"))  # noqa: PTH115
        run_shell(f"ip link add near{number} type veth peer name far{number} netns {node.pid}")
        run_shell(f"ip link set near{number} master {LINK} up")
        wait_until(lambda: "Ray runtime started" in log.read_text(), process=node)
        yield f"192.0.2.{number}"


def upload_catalogue(data, directory):
    with (data / "ucm" / "small.csv").open() as file:
        for row in csv.DictReader(file):
            Location.of(data / "ucm" / row["image"]).copy_to(directory / row["image"])
    Location.of(data / "ucm" / "small.csv").copy_to(directory / "pairs.csv")
    return directory / "pairs.csv"


def read_attempt_epochs():
    [directory] = (workspace.get_home() / "runs").list_children()
    return [record["epoch"] for record in (directory / "progress.json").read_json()]


def test_prepare_train_tune_and_serve_on_two_nodes(network, data, tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:
        (tmp_path / "s3").mkdir()
        settings = stack.enter_context(servers.start_s3_server(tmp_path / "s3", HEAD))
        monkeypatch.setenv("MLFLOW_SERVER_ALLOWED_HOSTS", f"{HEAD}:5000")
        settings["MLFLOW_TRACKING_URI"] = stack.enter_context(
            servers.start_mlflow_server(tmp_path, 5000, HEAD)
        )
        settings |= {"XMR_HOME": f"s3://{servers.BUCKET}/home", "HF_HUB_OFFLINE": "1", "XMR_API_KEY": "key"}
        for name in environment.LOCAL_RAY_SETTINGS:
            monkeypatch.delenv(name)
        for name, value in (settings | {"GLOO_SOCKET_IFNAME": LINK}).items():
            monkeypatch.setenv(name, value)
        cluster = stack.enter_context(
            servers.start_ray_head(tmp_path, {"TMPDIR": str(tmp_path)}, HEAD, cpus=1)
        )
        catalogue = upload_catalogue(data, Location(f"s3://{servers.BUCKET}/catalogue"))
        pool = stack.enter_context(ThreadPoolExecutor())

        with start_second_node(cluster, tmp_path / "first.log"):
            for local, advice in (
                ({"XMR_HOME": str(tmp_path / "home")}, "Set XMR_HOME"),
                ({"MLFLOW_TRACKING_URI": ""}, "Set MLFLOW_TRACKING_URI"),
            ):
                command = [*XMR, "prepare", data / "ucm" / "small.csv", "--name", "x", "--encoders", "light"]
                process = subprocess.run(command, env=cluster | local, capture_output=True, text=True)
                assert (process.returncode, advice in process.stderr) == (2, True), process.stderr

            assert (
                submit_job(cluster, "prepare", catalogue, "--name", "ucm", "--encoders", "light")["items"]
                == 210
            )
            train = ("train", "ucm", "--workers", 2, "--set", "epochs=200", "--set", "keep=last")
            submit_job(cluster, *train, "--name", "undisturbed")
            disturbed = pool.submit(submit_job, cluster, *train)
            wait_until(lambda: read_attempt_epochs()[-1] > 5)
        with start_second_node(cluster, tmp_path / "second.log") as address:
            wait_until(lambda: read_attempt_epochs()[0] > 1)
            assert disturbed.result()["test"]["labels"]["map"] > 0.8
            weights = [
                tracking.resolve_version(name).bundle / "model.safetensors" for name in ("ucm", "undisturbed")
            ]
            assert weights[0].read_bytes() == weights[1].read_bytes()

            tuned = submit_job(cluster, "tune", "ucm", "--name", "tuned", "--trials", 4)
            assert (tuned["trials_at_once"], len(tuned["trials"])) == (2, 4)
            assert "failed" not in {trial["status"] for trial in tuned["trials"]}

            log = tmp_path / "serve.log"
            with servers.run_process(
                [*XMR, "serve", "ucm", "--host", "0.0.0.0", "--replicas", 2], log, env=cluster
            ):
                wait_until(lambda: "Serving" in log.read_text())
                for host in (HEAD, address):
                    response = httpx2.post(
                        f"http://{host}:8000/search",
                        json={"text": "boats docked in a harbor", "k": 3},
                        headers={"Authorization": "Bearer key"},
                        trust_env=False,
                        timeout=60,
                    )
                    assert all("ship" in result["labels"] for result in response.json()["results"])
