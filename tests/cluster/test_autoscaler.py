"""Ray's real autoscaler, which starts with no workers and adds up to two. `make test-nodes` runs this."""

import json
import re
import subprocess

import pytest
import yaml

from tests import servers
from tests.commands import XMR
from tests.samples import publish_arrays
from xmr.encoders.model_cache import get_cache_directory

pytestmark = pytest.mark.nodes

HEAD_ID = "f" * 51 + "0" * 5  # the provider's fixed id
COMMAND_KEYS = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
AUTOSCALER_CONFIG = {
    "cluster_name": "test",
    "max_workers": 2,
    "idle_timeout_minutes": 30,
    "upscaling_speed": 1.0,
    "provider": {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "head_node_id": HEAD_ID,
        **dict.fromkeys(
            ("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple"),
            True,
        ),
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "cpu": {
            "resources": {"CPU": 1, "object_store_memory": 200_000_000},
            "node_config": {},
            "max_workers": 2,
        },
    },
    **{key: [] for key in ("cluster_synced_files", "rsync_exclude", "rsync_filter")},
    "file_mounts_sync_continuously": False,
    **{key: {} for key in ("auth", "docker", "file_mounts")},
    **{f"{key}_commands": [] for key in COMMAND_KEYS},
}


@pytest.fixture
def run_on_cluster(namespaces, home, tmp_path):
    """Runs `xmr` on a new cluster that has no workers."""
    (config_file := tmp_path / "autoscaler.yaml").write_text(yaml.safe_dump(AUTOSCALER_CONFIG))
    settings = {
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
        "HF_HUB_OFFLINE": "1",
        "XMR_CACHE": str(get_cache_directory().parent),  # the cluster has another HOME
    }
    options = (f"--autoscaling-config={config_file}", "--include-dashboard=false")
    # The provider assumes the default port.
    with servers.start_ray_head(tmp_path, settings, cpus=0, options=options, port=6379) as cluster:

        def run_command(*arguments, **variables):
            command = [*XMR, *map(str, arguments), "--json"]
            return subprocess.run(
                command, env=cluster | variables, capture_output=True, text=True, timeout=600
            )

        yield run_command


def parse_result(process):
    assert process.returncode == 0, process.stderr
    assert re.search(r"Waiting up to 15 minutes for the cluster to provide \d worker", process.stderr)
    return json.loads(process.stdout)


def test_train_waits_for_its_workers_and_an_impossible_request_times_out(run_on_cluster):
    publish_arrays("shop")
    process = run_on_cluster("train", "shop", "--workers", 3, XMR_WAIT_MINUTES="0.05")
    assert (process.returncode, "Traceback" in process.stderr) == (1, False)
    assert "3 workers with num_cpus=1 within XMR_WAIT_MINUTES=0.05" in process.stderr
    result = parse_result(run_on_cluster("train", "shop", "--workers", 2, "--set", "epochs=5"))
    assert result["test"]["default"]["map"] > 1.5 * result["chance"]


def test_a_sweep_grows_the_cluster(run_on_cluster):
    publish_arrays("shop")
    result = parse_result(run_on_cluster("tune", "shop", "--trials", 3, "--set", "epochs=10"))
    assert (result["trials_at_once"], len(result["trials"])) == (2, 3)
    assert "failed" not in {trial["status"] for trial in result["trials"]}


def test_prepare_waits_for_a_worker(run_on_cluster, data):
    catalogue = data / "ucm" / "small.csv"
    assert (
        parse_result(run_on_cluster("prepare", catalogue, "--name", "ucm", "--encoders", "light"))["items"]
        == 210
    )
