"""Deploys the application on the current cluster, and reports Serve's status changes."""

from __future__ import annotations

import contextlib
import http.client
import logging
import os
import re
import time
from collections.abc import Iterator
from typing import Any

import ray
from ray import serve
from ray.serve.schema import ApplicationStatus, ApplicationStatusOverview, ProxyStatus

from xmr.core import environment
from xmr.core.errors import RunError, UserError
from xmr.core.progress import print_status
from xmr.serving.deployment import DEPLOYMENT_NAME, build_application

PROXY_TIMEOUT_SECONDS = 120


@contextlib.contextmanager
def deploy_application(
    name: str, arguments: dict[str, Any], host: str, port: int, settings: dict[str, str]
) -> Iterator[str]:
    """Yield the URL once it responds. `settings` are environment variables for Serve's processes."""
    logging.getLogger("ray.serve").disabled = not os.environ.get("XMR_DEBUG")
    if serve.status().applications:
        raise UserError("This cluster already serves an application. Stop it with `serve shutdown` first.")
    target = serve.RunTarget(build_application(arguments), name=name)
    serve.shutdown()  # an idle Serve instance would keep its own host and port
    try:
        serve.start(
            http_options={"host": host, "port": port},
            controller_options={"runtime_env": {"env_vars": settings}},
        )
        serve.run_many([target], wait_for_applications_running=False)
        _wait_until_running(name)
        yield _wait_for_proxy(host, port)
    finally:
        if not environment.uses_local_ray():  # a local cluster is killed, which is faster and cannot hang
            serve.shutdown()


def monitor_application(name: str) -> None:
    """Print status changes until interrupted. Serve itself replaces failed replicas."""
    last_status = ApplicationStatus.RUNNING
    while True:
        time.sleep(2)
        overview = _get_overview(name)
        if overview.status != last_status:
            last_status = overview.status
            print_status(f"The server is now {last_status.value.lower()}. {_extract_cause(overview)}".strip())


def _get_overview(name: str) -> ApplicationStatusOverview:
    overview = serve.status().applications.get(name)
    if overview is None:
        raise RunError(f"The application {name!r} was removed from the cluster.")
    return overview


def _extract_cause(overview: ApplicationStatusOverview) -> str:
    """Serve's status messages end in a traceback. Return the message of its last exception."""
    deployment = overview.deployments.get(DEPLOYMENT_NAME)
    message = (deployment and deployment.message) or overview.message
    return str(re.split(r"\n[\w.]+(?:Error|Exception|NotFound): ", message)[-1].strip())


def _wait_until_running(name: str) -> None:
    """Serve itself would wait indefinitely for resources that other jobs hold."""
    has_reported, minutes = False, environment.get_wait_minutes()
    deadline = time.monotonic() + 60 * minutes
    while (overview := _get_overview(name)).status != ApplicationStatus.RUNNING:
        if overview.status == ApplicationStatus.DEPLOY_FAILED:
            raise RunError(f"The server did not start: {_extract_cause(overview)}")
        cause = _extract_cause(overview)
        if "to be scheduled" in cause and time.monotonic() > deadline:
            raise RunError(
                f"The replicas were not scheduled within XMR_WAIT_MINUTES={minutes:g}. "
                "Stop other jobs, or add nodes."
            )
        if not has_reported and (has_reported := "have taken more than" in cause):
            print_status("Still waiting for the replicas to get their resources and load the model ...")
        time.sleep(0.2)


def _wait_for_proxy(host: str, port: int) -> str:
    """Return the server's URL once a proxy routes requests to the replicas."""
    is_local = environment.uses_local_ray()
    url_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    deadline = time.monotonic() + PROXY_TIMEOUT_SECONDS
    while not (_is_page_served(url_host, port) if is_local else _list_proxy_addresses()):
        if time.monotonic() > deadline:
            raise RunError(f"No proxy listens on {host} port {port} after {PROXY_TIMEOUT_SECONDS} seconds.")
        time.sleep(0.2)
    if not is_local and url_host != host:
        url_host = _list_proxy_addresses()[0]
    return f"http://[{url_host}]:{port}/" if ":" in url_host else f"http://{url_host}:{port}/"


def _is_page_served(host: str, port: int) -> bool:
    with (
        contextlib.suppress(OSError, http.client.HTTPException),
        contextlib.closing(http.client.HTTPConnection(host, port, timeout=10)) as connection,
    ):
        connection.request("GET", "/")
        return connection.getresponse().status == 200
    return False


def _list_proxy_addresses() -> list[str]:
    """The IP addresses of the nodes that have a healthy proxy, the head node's first."""
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    proxies = serve.status().proxies
    return [addresses[node_id] for node_id, status in proxies.items() if status == ProxyStatus.HEALTHY]
