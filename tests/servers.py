"""Real S3 and MLflow servers on loopback."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import boto3
import pytest
from botocore.config import Config

from tests.commands import kill_with_children
from xmr.serving.launch import find_free_ports

RAY = [str(Path(sys.executable).with_name("ray"))]
BUCKET = "xmr"
S3_KEYS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test-secret", "AWS_REGION": "us-east-1"}


class JobFailed(Exception):
    """Holds the job's log."""


def wait_until(condition, seconds=300, process=None):
    """The first true result. Errors count as "not yet", and the end of the process as "never"."""
    deadline, last_error = time.monotonic() + seconds, None
    while time.monotonic() < deadline:
        try:
            if result := condition():
                return result
        except Exception as error:
            last_error = error
        assert process is None or process.poll() is None, process.communicate()
        time.sleep(0.1)
    raise TimeoutError(f"still waiting after {seconds} s") from last_error


@contextlib.contextmanager
def run_process(command, log, **options):
    """A process that ends with the block, as do those it started."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            [str(part) for part in command], stdout=output, stderr=output, process_group=0, **options
        )
    try:
        yield process
    finally:
        kill_with_children(process.pid)
        process.wait()


@contextlib.contextmanager
def start_s3_server(directory, host="127.0.0.1"):
    """SeaweedFS with one bucket. Yields the environment that reaches it."""
    if shutil.which("weed") is None:
        pytest.skip("SeaweedFS (`weed`) is not on PATH")
    keys = {"accessKey": S3_KEYS["AWS_ACCESS_KEY_ID"], "secretKey": S3_KEYS["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, find_free_ports(len(names)), strict=True))
    command = [
        *(
            "weed",
            "server",
            f"-dir={directory}",
            f"-ip={host}",
            f"-ip.bind={host}",
            "-master.telemetry=false",
        ),
        *("-master.volumeSizeLimitMB=64", "-volume.max=100", "-s3", f"-s3.config={directory}/s3.json"),
        *("-s3.port.iceberg=0", *(f"-{name}={port}" for name, port in ports.items())),
    ]
    endpoint = f"http://{host}:{ports['s3.port']}"
    client = boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=endpoint,
        aws_access_key_id=keys["accessKey"],
        aws_secret_access_key=keys["secretKey"],
        config=Config(retries={"total_max_attempts": 1}),
    )
    with run_process(command, directory / "log", cwd=directory):
        wait_until(lambda: client.create_bucket(Bucket=BUCKET))
        wait_until(lambda: client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready"))
        yield S3_KEYS | {"AWS_ENDPOINT_URL": endpoint}


@contextlib.contextmanager
def start_mlflow_server(directory, port, host="127.0.0.1"):
    """Yields its address. Started again on the same directory, it has the same runs."""
    command = [
        *(sys.executable, "-m", "mlflow", "server", "--host", host, "--port", port, "--workers", 1),
        *(
            "--backend-store-uri",
            f"sqlite:///{directory}/server.db",
            "--artifacts-destination",
            directory / "files",
        ),
    ]
    settings = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with run_process(command, directory / "log", cwd=directory, env=settings):
        wait_until(lambda: socket.create_connection((host, port)).close() is None)
        yield f"http://{host}:{port}"


@contextlib.contextmanager
def start_ray_head(directory, settings, host="127.0.0.1", cpus=2, options=(), port=None):
    """A cluster as an operator starts it. Yields the environment for its other nodes and its clients."""
    names = ("port", "dashboard-port", "dashboard-agent-listen-port", "ray-client-server-port")
    ports = dict(zip(names, find_free_ports(len(names)), strict=True))
    ports["port"] = port or ports["port"]
    (directory / "ray_bootstrap_config.yaml").write_text("{}")  # or the head asks cloud metadata addresses
    with tempfile.TemporaryDirectory(
        prefix="xmr", dir="/tmp", ignore_cleanup_errors=True
    ) as temporary_directory:
        variables = os.environ | settings
        variables |= {
            "HOME": str(directory),
            "HF_HOME": os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")),  # noqa: PTH111
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "RAY_TMPDIR": temporary_directory,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
        }
        command = [*RAY, "start", "--head", "--block", f"--node-ip-address={host}", f"--num-cpus={cpus}"]
        command += [*options, *(f"--{name}={port}" for name, port in ports.items())]
        with run_process(command, directory / "head.log", env=variables):
            wait_until(lambda: "Ray runtime started" in (directory / "head.log").read_text())
            dashboard = f"http://127.0.0.1:{ports['dashboard-port']}"
            yield variables | {"RAY_ADDRESS": f"{host}:{ports['port']}", "RAY_API_SERVER_ADDRESS": dashboard}


def submit_job(cluster, script, *arguments):
    """`ray job submit` from the checkout. Returns the job's `--json` result."""
    command = [*RAY, "job", "submit", "--working-dir", ".", "--", "python", f"jobs/{script}.py"]
    job = subprocess.run(
        [*command, *map(str, arguments), "--json"],
        cwd=Path(__file__).parents[1],
        env=cluster,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    if job.returncode:
        raise JobFailed(job.stdout)
    return json.loads(next(line for line in job.stdout.splitlines() if line.startswith('{"')))
