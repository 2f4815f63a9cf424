"""Nodes exchange everything through the workspace and the tracking store, so all must reach both."""

from __future__ import annotations

import uuid
from urllib.parse import urlsplit

import ray

from xmr.core import workspace
from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.pipelines.runtime.capacity import wait_for_capacity


def require_shared_storage() -> None:
    """Raise if the workspace or the tracking store is reachable from only one of several nodes."""
    home = workspace.get_home()
    is_store_local = urlsplit(workspace.get_tracking_uri()).hostname in (
        None,
        "localhost",
        "127.0.0.1",
        "::1",
    )
    if home.is_remote and not is_store_local:
        return
    wait_for_capacity(1)  # a head without CPUs needs a worker node to check against
    nodes = [node for node in ray.nodes() if node["Alive"]]
    if len({node["NodeManagerAddress"] for node in nodes}) == 1:
        return
    if not home.is_remote and not _is_visible_on_nodes(home, [node["NodeID"] for node in nodes]):
        raise UserError(
            f"The cluster has several nodes, and not all of them see {home}. "
            "Set XMR_HOME to an s3:// URI or to a directory that every node mounts."
        )
    if is_store_local:
        raise UserError(
            "The cluster has several nodes, but the MLflow store is on this one alone. "
            "Set MLFLOW_TRACKING_URI to a server that every node reaches."
        )


def _is_visible_on_nodes(home: Location, node_ids: list[str]) -> bool:
    marker = home / f".probe-{uuid.uuid4().hex}"
    marker.write_bytes(b"")
    try:
        task = ray.remote(Location.exists)
        probes = [task.options(num_cpus=0, label_selector={"ray.io/node-id": node}) for node in node_ids]
        return all(ray.get([probe.remote(marker) for probe in probes]))
    finally:
        marker.delete()
