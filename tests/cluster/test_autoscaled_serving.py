"""`xmr serve` on Ray's real autoscaler, which starts with no workers. `make test-nodes` runs this."""

import copy
import json
import signal
import subprocess
import sys

import pytest
import yaml

from tests import servers
from tests.cluster.test_autoscaler import AUTOSCALER_CONFIG, HEAD_ID
from tests.commands import XMR
from tests.samples import publish_arrays
from tests.search.models import register_model
from tests.serving.server import open_stalled_uploads
from tests.serving.test_ray_serve import run_server
from xmr.serving.launch import find_free_ports

pytestmark = pytest.mark.nodes

START_IDLE_SERVE = "import ray.serve, sys; ray.serve.start(http_options={'port': int(sys.argv[1])})"
PRINT_FREE_RESOURCES = "import json, ray; ray.init(); print(json.dumps(ray.available_resources()))"


@pytest.fixture
def cluster(namespaces, home, tmp_path):
    """The environment of a cluster that adds up to two nodes, each with one CPU and one logical GPU."""
    config = copy.deepcopy(AUTOSCALER_CONFIG)
    config["available_node_types"]["cpu"]["resources"]["GPU"] = 1
    (config_file := tmp_path / "autoscaler.yaml").write_text(yaml.safe_dump(config))
    settings = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    settings |= dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), HEAD_ID)
    options = (f"--autoscaling-config={config_file}", "--include-dashboard=false")
    # The provider assumes the default port.
    with servers.start_ray_head(tmp_path, settings, cpus=0, options=options, port=6379) as variables:
        yield variables


def test_serve_waits_for_a_worker_reserves_gpus_and_grows_the_cluster(cluster, tmp_path):
    def run_python(*arguments):
        return subprocess.check_output([sys.executable, "-c", *map(str, arguments)], env=cluster, timeout=120)

    register_model(publish_arrays("shop"), "shop")
    (idle_port, port), log = find_free_ports(2), tmp_path / "serve.log"
    run_python(START_IDLE_SERVE, idle_port)
    with run_server([*XMR, "serve", "shop", "--port", port], port, log, env=cluster) as (process, http):
        servers.wait_until(lambda: f"at http://127.0.0.1:{port}/" in log.read_text(), 60)

        def has_two_replicas():
            return http.get("/metrics").text.count("\nxmr_items{") == 2

        with open_stalled_uploads(port, 30):  # ongoing requests that cost no CPU time
            servers.wait_until(has_two_replicas, 180)
        assert json.loads(run_python(PRINT_FREE_RESOURCES).splitlines()[-1])["GPU"] == 1
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 0

    command = [*XMR, "serve", "shop", "--replicas", "3"]
    variables = cluster | {"XMR_WAIT_MINUTES": "0.05"}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "3 workers with num_cpus=1, num_gpus=0.5 within XMR_WAIT_MINUTES=0.05" in result.stderr
    assert "Waiting up to 0.05 minutes" in result.stderr
