"""The real commands, on real Ray Serve."""

import contextlib
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx2
import psutil
import pytest
import yaml

from tests.commands import XMR, filter_running
from tests.servers import run_process, wait_until
from tests.serving.server import encode_drawing, open_stalled_uploads
from xmr.core.errors import NotFound, UserError
from xmr.pipelines.runtime import Node
from xmr.serving.access import is_loopback
from xmr.serving.launch import find_free_ports, serve
from xmr.serving.sizing import ApplicationArguments, build_scaling_options, choose_cpu_count

ROOT = Path(__file__).parents[2]
SERVE_CLI_SCRIPT = """
import sys
from xmr.core import environment
environment.configure()
from ray.serve.scripts import cli
from xmr.pipelines import runtime
with runtime.connect_to_ray():
    cli(sys.argv[1:])
"""


@contextlib.contextmanager
def run_server(command, port, log, **options):
    """Yields the process and a client that opens a connection for each request."""
    limits = httpx2.Limits(max_keepalive_connections=0)
    with (
        run_process(command, log, cwd=ROOT, **options) as process,
        httpx2.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=60, limits=limits, trust_env=False
        ) as http,
    ):
        wait_until(lambda: process.poll() is not None or http.get("/health").status_code == 200, 180)
        assert process.poll() is None, log.read_text()
        yield process, http


def list_replica_processes(process):
    descendants = filter_running(psutil.Process(process.pid).children(recursive=True))
    return [child for child in descendants if child.name().startswith("ray::ServeRepl")]


def check_public_ports_need_the_token(process):
    """Ray fixes the bind address of HAProxy's metrics port and of each replica's gRPC port."""
    public_ports = [
        (child.name(), connection.laddr.port)
        for child in filter_running(psutil.Process(process.pid).children(recursive=True))
        for connection in child.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN and not is_loopback(connection.laddr.ip)
    ]
    assert len(public_ports) == 3, public_ports
    for process_name, port in public_ports:
        if process_name.startswith("ray::ServeRepl"):
            with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
                with pytest.raises(grpc.RpcError) as raised:
                    channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=60)
                assert raised.value.code() == grpc.StatusCode.UNAUTHENTICATED
        else:
            assert httpx2.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).status_code == 401


@pytest.mark.skipif(os.cpu_count() < 2, reason="two replicas need two cores")
def test_killed_replicas_come_back_with_every_acknowledged_write(model, tmp_path):
    (port,), log = find_free_ports(1), tmp_path / "log"
    with run_server([*XMR, "serve", model, "--port", port, "--replicas", 2], port, log) as (process, http):
        wait_until(lambda: f"http://127.0.0.1:{port}/" in log.read_text())
        assert all(line.startswith(("Starting", "Still", "Serving")) for line in log.read_text().splitlines())
        wait_until(lambda: http.get("/metrics").text.count("\nxmr_items{") == 2, 30)
        check_public_ports_need_the_token(process)
        with open_stalled_uploads(port, 300):
            assert http.post("/search", json={"text": "red"}).status_code == 200
        for index in range(6):
            body = {"image": encode_drawing("purple"), "text": f"purple {index}", "labels": ["new"]}
            assert http.put(f"/items/new%2F{index}", json=body).status_code == 200
            assert http.get(f"/items/new%2F{index}").json()["text"] == f"purple {index}"
        assert http.delete("/items/new%2F0").status_code == 200
        killed = list_replica_processes(process)
        assert len(killed) == 2
        for replica in killed:
            replica.kill()

        found = wait_until(lambda: http.get("/search?text=purple&labels=new").json()["results"], 300)
        assert {result["id"] for result in found} == {f"new/{index}" for index in range(1, 6)}

        descendants = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert process.wait(60) == 0
        wait_until(lambda: not filter_running(descendants), 5)
        assert "Traceback" not in log.read_text()


@pytest.mark.skipif(os.cpu_count() < 2, reason="two replicas need two cores")
def test_serve_run_takes_the_config_and_adds_a_replica_under_load(model, tmp_path):
    config, (port,) = yaml.safe_load((ROOT / "serve" / "config.yaml").read_text()), find_free_ports(1)
    config["http_options"]["port"] = port
    scaling = {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 1, "upscale_delay_s": 0}
    sizing = {"name": "Search", "ray_actor_options": {"num_cpus": 1}, "autoscaling_config": scaling}
    config["applications"][0] |= {"args": {"model": model}, "deployments": [sizing]}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-c", SERVE_CLI_SCRIPT, "run", tmp_path / "config.yaml"]
    with run_server(command, port, tmp_path / "log") as (process, http), ThreadPoolExecutor(8) as pool:

        def has_scaled_up():
            for response in pool.map(
                lambda _: http.post("/search", json={"image": encode_drawing("red")}), range(16)
            ):
                statuses.add(response.status_code)
            return len(list_replica_processes(process)) == 2

        statuses = set()
        try:
            wait_until(has_scaled_up)
        finally:
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        assert statuses == {200}


def test_a_port_in_use_and_an_unknown_model_are_refused_before_ray_starts():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(UserError, match=f"Port {port} is in use"):
            serve("nobody", port=port)
    with pytest.raises(NotFound, match="no model 'nobody'"):
        serve("nobody", port=port)


@pytest.mark.parametrize(
    ("nodes", "replica_count", "gpus", "expected_cpus"),
    [
        ([Node(2, 0)], 1, 0, 2),
        ([Node(2, 0)], 2, 0, 1),
        ([Node(16, 0), Node(6, 0)], 5, 0, 4),
        ([Node(16, 0), Node(6, 1)], 2, 0.5, 3),
        ([], 1, 0, 1),
    ],
)
def test_a_replica_gets_the_most_cpus_that_fit(nodes, replica_count, gpus, expected_cpus):
    assert choose_cpu_count(nodes, replica_count, gpus) == expected_cpus


def test_only_a_cluster_that_cannot_grow_limits_the_replica_count():
    def get_max_replicas(capacity, **arguments):
        options = build_scaling_options(ApplicationArguments(model="shop", **arguments), capacity)
        return options["autoscaling_config"]["max_replicas"]

    assert (get_max_replicas(2), get_max_replicas(None), get_max_replicas(8, max_replicas=3)) == (2, 16, 3)
