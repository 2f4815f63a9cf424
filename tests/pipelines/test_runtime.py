import os
import subprocess
import sys

import pytest
import ray
from ray._private.utils import check_version_info

from tests.servers import find_free_ports
from xmr.core.errors import UserError
from xmr.pipelines import runtime
from xmr.pipelines.runtime import connection

TWO_CLUSTERS = """
import os, sys, traceback
import ray
from xmr.pipelines import runtime

def report_write(event, arguments):
    if event in ("os.putenv", "os.unsetenv"):
        files = [frame.filename for frame in traceback.extract_stack()]
        if not any(file.startswith(ray.__path__[0]) for file in files):
            print(arguments[0].decode())

sys.addaudithook(report_write)
for number in "12":
    with runtime.connect_to_ray({"NODE_SETTING": number}):
        print(*ray.get(ray.remote(lambda: [os.environ["NODE_SETTING"], os.environ["HOME"]]).remote()))
"""


def test_consecutive_clusters_change_the_environment_only_before_ray_starts():
    """A write to the environment races with `getenv` in Ray's threads."""
    variables = {name: value for name, value in os.environ.items() if name != "RAY_AUTH_TOKEN"}
    process = subprocess.run(
        [sys.executable, "-c", TWO_CLUSTERS], env=variables, capture_output=True, text=True, timeout=300
    )
    home = os.environ["HOME"]
    assert process.stdout.splitlines() == ["RAY_AUTH_TOKEN", f"1 {home}", f"2 {home}"], process.stderr


@pytest.mark.parametrize(
    "uri",
    [
        "https://me:secret@mlflow.test",
        "postgresql://me:a/secret@db.test/x",
        "mysql://db.test?password=secret",
    ],
)
def test_a_password_is_not_sent_to_the_cluster(monkeypatch, capsys, uri):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://store.test:8333")
    variables, message = connection.build_job_environment(), capsys.readouterr().err
    assert variables["AWS_ENDPOINT_URL"] == "http://store.test:8333"
    assert "secret" not in str(variables) + message and "MLFLOW_TRACKING_URI" in message


def test_another_python_or_ray_version_is_explained(monkeypatch):
    def check_versions(*arguments, **options):
        check_version_info({"ray_version": ray.__version__, "python_version": "3.9.0"}, "127.0.0.1:6379")

    monkeypatch.setattr(ray, "init", check_versions)
    with pytest.raises(UserError, match=r"Python: 3\.9\.0.*Use the cluster's versions"):
        connection._join_cluster("auto")


def test_a_private_cluster_rejects_too_many_workers_at_once(ray_cluster):
    with pytest.raises(UserError, match="9999 workers with num_cpus=1"):
        runtime.get_worker_resources(9999)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("http://127.0.0.1:{port}", "ray job submit"),
        ("ray://127.0.0.1:{port}", "HOST:6379"),
        ("127.0.0.1:{port}", "No Ray cluster answers"),
        ("127.0.0.1:port", "No Ray cluster answers"),
    ],
)
def test_a_bad_address_is_explained(address, message):
    with pytest.raises(UserError, match=message):
        connection._join_cluster(address.format(port=find_free_ports(1)[0]))
