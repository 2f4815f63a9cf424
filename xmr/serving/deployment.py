"""The search service as a Ray Serve application."""

from __future__ import annotations

import os
import time
from typing import Any

import ray
from ray import serve
from ray.serve.config import DeploymentActorConfig
from threadpoolctl import threadpool_limits

from xmr.core import environment
from xmr.pipelines import runtime
from xmr.serving.access import ApiKeys
from xmr.serving.sizing import (
    DEFAULT_GPU_FRACTION,
    ApplicationArguments,
    build_scaling_options,
    choose_cpu_count,
)

DEPLOYMENT_NAME = "Search"
METRICS_INTERVAL_SECONDS = 5.0
# Above the service's own limits on requests and uploads together, so that those respond first, in JSON.
MAX_RAY_REQUESTS = 1024


@ray.remote(num_cpus=0)
class MetricsAggregator:
    """Holds each live replica's latest snapshot of its metrics."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[float, Any]] = {}  # (expiry, snapshot) by replica id

    def exchange_snapshots(self, replica_id: str, snapshot: Any) -> dict[str, Any]:
        now = time.monotonic()
        self._entries[replica_id] = now + 3 * METRICS_INTERVAL_SECONDS, snapshot
        self._entries = {key: entry for key, entry in self._entries.items() if entry[0] > now}
        return {key: entry[1] for key, entry in self._entries.items()}


def _is_first_replica() -> bool:
    """Serve gives rank 0 to exactly one replica, and reassigns it when that replica stops."""
    return bool(serve.get_replica_context().rank.rank == 0)


@serve.deployment(
    name=DEPLOYMENT_NAME,
    max_ongoing_requests=MAX_RAY_REQUESTS,
    max_queued_requests=MAX_RAY_REQUESTS,
    health_check_period_s=5,
    health_check_timeout_s=90,
    graceful_shutdown_wait_loop_s=0.2,
    max_constructor_retry_count=3,
    logging_config={"enable_access_log": False},
    deployment_actors=[DeploymentActorConfig(name="metrics", actor_class=MetricsAggregator)],
)
@serve.ingress()
class SearchReplica:
    def __init__(self, reference: str, keys: ApiKeys) -> None:
        # Imported here, so that Serve's controller and the driver need not load the model's libraries.
        from xmr.serving.live_model import LiveModel
        from xmr.serving.metrics import ReplicaMetrics
        from xmr.serving.service import SearchService

        self._replica_id = serve.get_replica_context().replica_tag
        thread_count = max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))
        model, metrics = LiveModel(reference, thread_count), ReplicaMetrics(self._exchange_snapshots)
        self._service = SearchService(model, keys, metrics, self._replica_id)
        threadpool_limits(1, "blas")  # its idle threads would spin on cores that the encoders need
        model.start_polling(should_compact=_is_first_replica)
        model.run_periodically("publish metrics", metrics.publish_snapshot, METRICS_INTERVAL_SECONDS)

    def __serve_build_asgi_app__(self) -> Any:
        from xmr.serving.api import create_app

        return create_app(self._service)

    async def check_health(self) -> None:
        await self._service.check_health()

    def _exchange_snapshots(self, snapshot: Any) -> dict[str, Any]:
        try:
            result = serve.get_deployment_actor("metrics").exchange_snapshots.remote(
                self._replica_id, snapshot
            )
            return dict(ray.get(result, timeout=METRICS_INTERVAL_SECONDS))
        except (ValueError, ray.exceptions.RayError):  # Serve is restarting the aggregator
            return {self._replica_id: snapshot}


def build_application(config: dict[str, Any]) -> serve.Application:
    """Build the application from the fields of `Arguments`, once the cluster can run it."""
    arguments = ApplicationArguments(**config)
    replica_count = arguments.replicas or 1
    # On a cluster without workers, only the nodes that start for this request show their CPUs and GPUs.
    runtime.wait_for_capacity(replica_count, arguments.cpus or 1, _choose_gpu_fraction(arguments))
    runtime.require_shared_storage()
    nodes, gpus = runtime.list_nodes(), _choose_gpu_fraction(arguments)
    cpus = arguments.cpus or choose_cpu_count(nodes, replica_count, gpus)
    runtime.wait_for_capacity(replica_count, cpus, gpus)
    capacity = runtime.count_schedulable_workers(nodes, cpus, gpus) if runtime.is_private_cluster() else None
    # Set when a replica's process starts: changing os.environ later races with Ray's threads.
    variables = {name: os.environ.get(name, value) for name, value in environment.SETTINGS.items()}
    deployment = SearchReplica.options(  # type: ignore[attr-defined]
        ray_actor_options={"num_cpus": cpus, "num_gpus": gpus, "runtime_env": {"env_vars": variables}},
        **build_scaling_options(arguments, capacity),
    )
    return deployment.bind(arguments.model, ApiKeys.from_environment())


def _choose_gpu_fraction(arguments: ApplicationArguments) -> float:
    if arguments.gpus is not None:
        return arguments.gpus
    return DEFAULT_GPU_FRACTION if runtime.should_use_gpus() else 0


application = build_application  # the `import_path` of Serve configs
