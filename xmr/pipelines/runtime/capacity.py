"""The cluster's resources. Ray waits indefinitely for any that do not exist, so request them here first.

Ray does not publish whether a cluster autoscales, or up to what size. A pending placement group makes an
autoscaler add nodes, so xmr submits one and waits until a timeout.
"""

from __future__ import annotations

import time
from dataclasses import dataclass

import ray
from ray.util import placement_group, remove_placement_group

from xmr.core import environment
from xmr.core.errors import RunError, UserError
from xmr.core.progress import print_status
from xmr.pipelines.runtime.local_head import PRIVATE_CLUSTER_RESOURCE

TASKS_PER_GPU = 4
RELEASE_TIMEOUT_SECONDS = 3  # for Ray to free the resources of actors or groups that have just ended


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int


@dataclass(frozen=True)
class WorkerResources:
    """The resources of one worker, and how many such workers fit on the live nodes."""

    cpus: int
    gpus: float
    capacity: int

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def bundle(self) -> dict[str, float]:
        return _build_bundle(self.cpus, self.gpus)


def is_private_cluster() -> bool:
    """Whether xmr started this cluster itself. It then has one node and cannot grow."""
    return any(PRIVATE_CLUSTER_RESOURCE in node["Resources"] for node in ray.nodes())


def list_nodes() -> list[Node]:
    """The live nodes that can run work."""
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Node(int(r["CPU"]), int(r.get("GPU", 0))) for r in resources if r.get("CPU")]


def should_use_gpus() -> bool:
    """As `XMR_DEVICE` says, and by default whether a live node has a GPU."""
    device = environment.get_requested_device()
    return device == "cuda" if device else any(node.gpus for node in list_nodes())


def count_schedulable_workers(nodes: list[Node], cpus: int, gpus: float) -> int:
    """How many workers with `cpus` and `gpus` fit on `nodes`. A worker cannot span nodes."""
    return sum(min(node.cpus // cpus, int(node.gpus / gpus) if gpus else node.cpus) for node in nodes)


def get_worker_resources(workers: int, max_cpus: int = environment.MAX_TRAINING_THREADS) -> WorkerResources:
    """For one run: a whole GPU for each worker if there are GPUs, and an equal part of the free CPUs."""
    wait_for_capacity(workers, gpus=int(should_use_gpus()))
    gpus = int(should_use_gpus())  # the nodes that have just started may have GPUs
    wait_for_capacity(workers, gpus=gpus)
    nodes = list_nodes()
    # Ray publishes usage only as a total, so this lower bound assumes that each node bears all of it.
    used_cpus = round(sum(node.cpus for node in nodes) - ray.available_resources().get("CPU", 0))
    free_nodes = [Node(max(node.cpus - used_cpus, 0), node.gpus) for node in nodes]
    sizes = (c for c in range(max_cpus, 1, -1) if count_schedulable_workers(free_nodes, c, gpus) >= workers)
    cpus = next(sizes, 1)
    return WorkerResources(cpus, gpus, count_schedulable_workers(nodes, cpus, gpus))


def get_task_resources() -> WorkerResources:
    """For many small concurrent tasks: one CPU each, and a fraction of a GPU if there are GPUs."""
    gpus = get_worker_resources(1).gpus / TASKS_PER_GPU
    return WorkerResources(1, gpus, count_schedulable_workers(list_nodes(), 1, gpus))


def wait_for_capacity(count: int, cpus: int = 1, gpus: float = 0) -> None:
    """Return once the live nodes are large enough for `count` workers, even if other jobs are using them."""
    if (capacity := count_schedulable_workers(list_nodes(), cpus, gpus)) >= count:
        return
    if is_private_cluster():
        raise UserError(
            f"This machine has capacity for {capacity} of the {_describe_request(count, cpus, gpus)}. "
            "Request fewer, or set RAY_ADDRESS to a larger cluster."
        )
    wait_until_available(count, cpus, gpus, silent_seconds=0)
    deadline = time.monotonic() + RELEASE_TIMEOUT_SECONDS  # callers size their workers by the free CPUs
    while ray.available_resources().get("CPU", 0) < count * cpus and time.monotonic() < deadline:
        time.sleep(0.1)


def wait_until_available(
    count: int, cpus: int = 1, gpus: float = 0, silent_seconds: float = RELEASE_TIMEOUT_SECONDS
) -> None:
    """Return once `count` workers can be scheduled now. Raise `RunError` after `XMR_WAIT_MINUTES`."""
    minutes, request = environment.get_wait_minutes(), _describe_request(count, cpus, gpus)
    group = placement_group([_build_bundle(cpus, gpus)] * count)
    try:
        if silent_seconds and group.wait(silent_seconds):
            return
        print_status(f"Waiting up to {minutes:g} minutes for the cluster to provide {request}")
        deadline = time.monotonic() + 60 * minutes
        while not group.wait(1):  # one long wait would block Ctrl-C
            if time.monotonic() > deadline:
                capacity = count_schedulable_workers(list_nodes(), cpus, gpus)
                raise RunError(
                    f"The cluster did not provide {request} within XMR_WAIT_MINUTES={minutes:g}. "
                    f"Its live nodes have capacity for {capacity}. "
                    "Request fewer, stop other jobs, or raise the cluster's maximum size."
                )
    finally:
        remove_placement_group(group)


def _build_bundle(cpus: int, gpus: float) -> dict[str, float]:
    return {"CPU": cpus} | ({"GPU": gpus} if gpus else {})


def _describe_request(count: int, cpus: int, gpus: float) -> str:
    return f"{count} worker{'s' * (count > 1)} with num_cpus={cpus}" + f", num_gpus={gpus:g}" * bool(gpus)
