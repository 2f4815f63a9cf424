"""The application's arguments, and the replica count and resources that follow from them."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from xmr.pipelines.runtime import Node, count_schedulable_workers

MAX_DEFAULT_CPUS = 4  # per replica; beyond that, more replicas give more throughput than more threads
DEFAULT_GPU_FRACTION = 0.5


class ApplicationArguments(BaseModel):
    """The `args` of a Serve config."""

    model_config = ConfigDict(extra="forbid")

    model: str
    replicas: PositiveInt | None = None  # a fixed count; by default it follows the load
    max_replicas: PositiveInt = 16
    cpus: PositiveInt | None = None  # per replica; by default as many as fit on the live nodes
    gpus: float | None = Field(
        default=None, ge=0, le=1
    )  # per replica; by default a fraction if there are any


def choose_cpu_count(nodes: list[Node], replica_count: int, gpus: float) -> int:
    """The most CPUs with which `replica_count` replicas fit on `nodes`, or 1, which fits any future node."""
    sizes = range(MAX_DEFAULT_CPUS, 1, -1)
    return next((cpus for cpus in sizes if count_schedulable_workers(nodes, cpus, gpus) >= replica_count), 1)


def build_scaling_options(arguments: ApplicationArguments, capacity: int | None) -> dict[str, Any]:
    """`capacity` is None for a cluster that may grow: pending replicas make its autoscaler add nodes."""
    if arguments.replicas:
        return {"num_replicas": arguments.replicas}
    return {
        "autoscaling_config": {
            "min_replicas": 1,
            "max_replicas": min(arguments.max_replicas, capacity or arguments.max_replicas),
            "target_ongoing_requests": 16,
            "upscale_delay_s": 5,
            "downscale_delay_s": 300,
        }
    }
