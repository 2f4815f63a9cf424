"""The Ray cluster: connecting to it, requesting its resources, and checking what its nodes share."""

from xmr.pipelines.runtime.capacity import (
    Node,
    WorkerResources,
    count_schedulable_workers,
    get_task_resources,
    get_worker_resources,
    is_private_cluster,
    list_nodes,
    should_use_gpus,
    wait_for_capacity,
    wait_until_available,
)
from xmr.pipelines.runtime.connection import connect_to_ray, preserve_signal_handlers
from xmr.pipelines.runtime.sharing import require_shared_storage

__all__ = [
    "Node",
    "WorkerResources",
    "connect_to_ray",
    "count_schedulable_workers",
    "get_task_resources",
    "get_worker_resources",
    "is_private_cluster",
    "list_nodes",
    "preserve_signal_handlers",
    "require_shared_storage",
    "should_use_gpus",
    "wait_for_capacity",
    "wait_until_available",
]
