"""Runs batches through a Ray Data actor pool."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import time
import uuid
import warnings
from collections.abc import Callable, Generator, Iterator

import pyarrow as pa
import ray
import ray.data
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError

from xmr.core import workspace
from xmr.core.errors import RunError, UserError
from xmr.core.storage import S3_SCHEME, Location
from xmr.data.sources.files import read_ahead
from xmr.pipelines import runtime
from xmr.pipelines.prepare.worker import WORKERS_PER_NODE, BatchEncoder, EncodingConfig, WorkerDied

CALLS_PER_GPU_ACTOR = 3  # so that decoding one batch overlaps inference on another
RELEASE_TIMEOUT_SECONDS = 3  # for the actors of an earlier pool to end


@contextlib.contextmanager
def open_actor_pool() -> Iterator[Callable[[EncodingConfig, list[pa.Table]], Iterator[pa.Table]]]:
    with runtime.connect_to_ray(), contextlib.ExitStack() as stack:
        runtime.require_shared_storage()
        _silence_logs(ray.data.DataContext.get_current())

        def run_batches(config: EncodingConfig, batches: list[pa.Table]) -> Iterator[pa.Table]:
            if not runtime.is_private_cluster():
                staging = workspace.get_home() / "cache/staging" / uuid.uuid4().hex
                stack.callback(staging.delete)
                batches = [_stage_images(batch, staging) for batch in batches]
            return stack.enter_context(contextlib.closing(_iter_results(config, batches)))

        yield run_batches


def _iter_results(config: EncodingConfig, batches: list[pa.Table]) -> Generator[pa.Table]:
    try:
        yield from _map_batches(config, batches).iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        )
        return
    except (RayActorError, OutOfMemoryError) as error:
        failure: BaseException = WorkerDied(str(error).strip().splitlines()[0])
    except RayTaskError as error:
        if not isinstance(failure := error.cause, UserError | RunError | OSError):
            raise
    # Actors keep their CPUs until the last reference goes, and Ray's traceback held some.
    gc.collect()
    raise failure


def _map_batches(config: EncodingConfig, batches: list[pa.Table]) -> ray.data.Dataset:
    resources = _choose_actor_resources()
    size = min(resources.capacity, len(batches))
    max_size = size if runtime.is_private_cluster() else len(batches)  # another cluster may autoscale
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`ray_remote_args`")  # max_restarts has no named parameter yet
        return ray.data.from_blocks(batches).map_batches(
            BatchEncoder,
            fn_constructor_args=(config, resources.device, max(resources.cpus, 1)),
            batch_format="pyarrow",
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(
                min_size=1,
                initial_size=size,
                max_size=max_size,
                max_concurrent_calls_per_actor=CALLS_PER_GPU_ACTOR if resources.gpus else 1,
                enable_true_multi_threading=True,
            ),
            num_cpus=resources.cpus,
            num_gpus=resources.gpus,
            max_restarts=0,  # by default Ray tries for ever, which hangs on a batch that crashes its worker
        )


def _choose_actor_resources() -> runtime.WorkerResources:
    """Ray would wait for ever for what others hold, such as a running service."""
    resources = runtime.get_task_resources()
    if _is_exhausted("CPU", 1):
        return runtime.WorkerResources(cpus=0, gpus=0, capacity=1)
    if resources.gpus and _is_exhausted("GPU", 1):
        return runtime.WorkerResources(cpus=1, gpus=0, capacity=WORKERS_PER_NODE)
    if resources.gpus:  # a GPU encoder starts its own decoder processes
        return runtime.WorkerResources(1, 1, runtime.count_schedulable_workers(runtime.list_nodes(), 1, 1))
    threads = -(-min(node.cpus for node in runtime.list_nodes()) // WORKERS_PER_NODE)
    if 0 < ray.available_resources().get("CPU", 0) < threads * len(ray.nodes()):
        threads = 1  # perhaps no one node has that many free
    return runtime.WorkerResources(threads, 0, max(1, resources.capacity // threads))


def _is_exhausted(resource: str, amount: float) -> bool:
    deadline = time.monotonic() + RELEASE_TIMEOUT_SECONDS
    while ray.available_resources().get(resource, 0) < amount <= ray.cluster_resources().get(resource, 0):
        if time.monotonic() > deadline:
            return True
        time.sleep(0.1)
    return False


def _stage_images(batch: pa.Table, directory: Location) -> pa.Table:
    """Other nodes may not see this one's disk, so its images travel through the workspace."""
    shared = (S3_SCHEME, f"{workspace.get_home()}/")

    def stage_row(row: dict[str, str]) -> str:
        if row["role"] != "image" or row["content"].startswith(shared):
            return row["content"]
        with contextlib.suppress(FileNotFoundError):  # the row is rejected for having no vector
            Location(row["content"]).copy_to(directory / row["key"])
        return (directory / row["key"]).uri

    contents = list(read_ahead(stage_row, batch.to_pylist()))
    return batch.drop_columns("content").append_column("content", [contents])


def _silence_logs(context: ray.data.DataContext) -> None:
    context.raise_original_map_exception = True
    if not os.environ.get("XMR_DEBUG"):
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
