"""Nothing here starts a container or contacts a host: each file meets its tool or schema."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from xmr.core import environment

ROOT = Path(__file__).parents[2]
CLUSTER = ROOT / "cluster"
SECRETS = ("S3_SECRET", "POSTGRES_PASSWORD", "RAY_AUTH_TOKEN", "XMR_API_KEY", "XMR_WRITE_KEY")
RAY_MANIFESTS = {"raycluster": None, "rayjob": "rayClusterSpec", "rayservice": "rayClusterConfig"}


def load_yaml(name):
    return yaml.safe_load((CLUSTER / name).read_text())


def find_program(name):
    found = shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)
    return found or pytest.skip(f"{name} is not on PATH")


def resolve_compose(directory, secrets):
    (directory / "secrets").write_text("".join(f"{name}=made-up\n" for name in secrets))
    files = ("-f", CLUSTER / "compose.yaml", "-f", CLUSTER / "compose.gpu.yaml")
    command = [
        find_program("docker-compose"),
        "--env-file",
        directory / "secrets",
        *files,
        "config",
        "--format=json",
    ]
    return subprocess.run(command, capture_output=True, text=True, env={"HOME": str(directory)})


def test_compose_is_valid_and_publishes_only_on_loopback(tmp_path):
    process = resolve_compose(tmp_path, SECRETS)
    assert process.returncode == 0, process.stderr
    services = json.loads(process.stdout)["services"]
    assert {port["host_ip"] for one in services.values() for port in one.get("ports", [])} == {"127.0.0.1"}
    assert services["worker"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


@pytest.mark.parametrize("missing", SECRETS)
def test_compose_has_no_default_for_a_secret(tmp_path, missing):
    process = resolve_compose(tmp_path, set(SECRETS) - {missing})
    assert process.returncode != 0 and missing in process.stderr


def test_no_file_holds_a_secret_or_opens_a_port_to_the_world():
    for file in [*CLUSTER.rglob("*.yaml"), CLUSTER / "Dockerfile"]:
        text = file.read_text()
        assert not re.search(r"0\.0\.0\.0/0|::/0|LoadBalancer|NodePort|hostPort|hostNetwork", text), file
        assert not re.search(r"://[^/\s]*:[^/\s]*@", text), file
        for value in re.findall(r"(?:PASSWORD|TOKEN|_KEY)(?:: |=)(\S+)", text):
            assert value.startswith("${"), file


def test_the_dockerfile_passes_its_linter():
    process = subprocess.run(
        [find_program("hadolint"), CLUSTER / "Dockerfile"], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout


def test_the_image_turns_off_reports_as_xmr_does():
    image = dict(
        re.findall(r'(\w+)="?([^\s"]*)', (CLUSTER / "Dockerfile").read_text().partition("\nENV ")[2])
    )
    settings = environment.RAY_SETTINGS | environment.MLFLOW_SETTINGS
    reports = {
        name: value for name, value in settings.items() if re.search("USAGE_STATS|TELEMETRY|CATALOG", name)
    }
    assert reports and reports.items() <= image.items()


def test_the_image_declares_its_users_home():
    """Ray's launcher mounts the token under the image's HOME, or under /root without one."""
    text = (CLUSTER / "Dockerfile").read_text()
    assert (
        re.search(r"useradd --create-home .* (\w+) ", text)[1] == re.search(r"ENV HOME=/home/(\w+)", text)[1]
    )


def test_the_image_gets_files_that_exist():
    lines = (CLUSTER / "Dockerfile.dockerignore").read_text().splitlines()
    assert [line for line in lines if line.startswith("!") and not (ROOT / line[1:]).exists()] == []


def test_the_aws_file_meets_rays_schema_and_keeps_to_a_private_network():
    from ray.autoscaler._private.util import fillout_defaults, validate_config

    config = fillout_defaults(load_yaml("aws.yaml"))
    validate_config(config)
    assert config["provider"]["use_internal_ips"] and config["auth_mode"] == "token"
    assert "--gpus all" in config["docker"]["worker_run_options"]
    assert not any("--gpus" in option for option in config["docker"]["run_options"])  # the head has none
    assert not config["setup_commands"] + config["head_setup_commands"]
    assert all(node["node_config"]["SecurityGroupIds"] for node in config["available_node_types"].values())


def test_the_aws_nodes_are_valid_requests_to_ec2():
    from botocore.session import Session
    from botocore.validate import validate_parameters

    shape = Session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for node in load_yaml("aws.yaml")["available_node_types"].values():
        request = node["node_config"] | {"MinCount": 1, "MaxCount": 1}
        assert request.pop("SubnetIds")  # Ray's own key
        validate_parameters(request, shape)


def validate_kubernetes(resource):
    import kubernetes_validate

    kubernetes_validate.validate(resource, kubernetes_validate.utils.latest_version(), strict=True)


def test_the_settings_are_a_valid_config_map():
    settings = load_yaml("kubernetes/settings.yaml")
    validate_kubernetes(settings)
    assert settings["data"]["XMR_HOME"].startswith("s3://")


@pytest.mark.parametrize(("name", "section"), RAY_MANIFESTS.items())
def test_ray_manifests_have_valid_pods_tokens_and_gpus(name, section):
    manifest = load_yaml(f"kubernetes/{name}.yaml")
    spec = manifest["spec"]
    cluster = spec[section] if section else spec
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        validate_kubernetes(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, **group["template"]}
        )
    version = re.search(r"RAY_VERSION=(\S+)", (CLUSTER / "Dockerfile").read_text())[1]
    assert cluster["rayVersion"].startswith(f"{version}.") and cluster["authOptions"] == {"mode": "token"}
    [worker] = cluster["workerGroupSpecs"][0]["template"]["spec"]["containers"]
    # KubeRay stores the token in a Secret with the cluster's name.
    assert {"secretRef": {"name": manifest["metadata"]["name"]}} not in worker["envFrom"]
    assert worker["resources"]["limits"]["nvidia.com/gpu"] == "1"


def test_the_service_names_a_real_application():
    from ray._common.utils import import_attr
    from ray.serve.schema import ServeDeploySchema

    from xmr.serving.sizing import ApplicationArguments

    config = yaml.safe_load(load_yaml("kubernetes/rayservice.yaml")["spec"]["serveConfigV2"])
    [application] = ServeDeploySchema.model_validate(config).applications
    assert callable(import_attr(application.import_path))
    arguments = ApplicationArguments(**application.args)
    [group] = load_yaml("kubernetes/rayservice.yaml")["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    replicas_per_pod = min(
        int(limits["cpu"]) // arguments.cpus, int(limits["nvidia.com/gpu"]) / arguments.gpus
    )
    assert arguments.max_replicas == replicas_per_pod * group["maxReplicas"]


def test_the_job_is_a_valid_command():
    from xmr.cli.app import xmr

    _, name, *arguments = load_yaml("kubernetes/rayjob.yaml")["spec"]["entrypoint"].split()
    assert xmr.get_command(None, name).make_context(name, arguments).params["workers"] == 2
