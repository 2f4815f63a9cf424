"""The connection to Ray: a private local cluster, or the one that `RAY_ADDRESS` names."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import urlsplit

import ray
from ray.exceptions import AuthenticationError

from xmr.core import environment, workspace
from xmr.core.errors import UserError
from xmr.core.progress import print_status
from xmr.pipelines.runtime.local_head import start_local_head

# No credentials: a job's environment is visible to every user of the cluster.
FORWARDED_VARIABLES = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "MLFLOW_TRACKING_URI",
    "XMR_CACHE",
    "XMR_DEVICE",
    "XMR_ENCODER_PRECISION",
    "XMR_WAIT_MINUTES",
)
CONNECT_TIMEOUT_SECONDS = 10


@contextlib.contextmanager
def connect_to_ray(node_settings: Mapping[str, str] | None = None) -> Iterator[None]:
    """Be connected to Ray inside the block. Blocks nest, and the outermost one disconnects.

    `node_settings` are default environment variables for the processes of a private cluster.
    """
    if ray.is_initialized():
        yield
        return
    with contextlib.ExitStack() as stack:
        if environment.uses_local_ray():
            address = stack.enter_context(start_local_head(node_settings or {}))
            stack.callback(ray.shutdown)
            _initialize_ray(address, {"HOME": str(Path.home())})
        else:
            stack.callback(ray.shutdown)
            _join_cluster(os.environ["RAY_ADDRESS"])
        yield


@contextlib.contextmanager
def preserve_signal_handlers() -> Iterator[None]:
    """Restore the handlers afterwards: Ray's for SIGTERM prints a stack trace, and Train's keeps SIGINT."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, handler)


def build_job_environment() -> dict[str, str]:
    """The variables that this process passes to its workers on a shared cluster."""
    variables = {name: os.environ.get(name, value) for name, value in environment.SETTINGS.items()}
    variables["XMR_HOME"] = workspace.get_home().uri
    for name in filter(os.environ.__contains__, FORWARDED_VARIABLES):
        value = os.environ[name]
        if "://" in value and ("@" in value or "?" in value):  # user:password@host, or ?password=
            print_status(
                f"{name} may hold a password, so it is not sent to the cluster. Set it on each node."
            )
        else:
            variables[name] = value
    job_config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    submitted = job_config.get("runtime_env", {}).get("env_vars", {})  # Ray rejects a name that is set twice
    return {name: value for name, value in variables.items() if name not in submitted}


def _join_cluster(address: str) -> None:
    if "://" in address:
        raise UserError(
            f"RAY_ADDRESS must be the head's HOST:6379, not a {address.partition(':')[0]}:// address. "
            "From outside the cluster, use `ray job submit --address http://HOST:8265 -- xmr ...`."
        )
    no_cluster = (
        f"No Ray cluster answers at RAY_ADDRESS={address}. Start it, or unset RAY_ADDRESS to run locally."
    )
    if address != "auto" and not _accepts_connections(address):
        raise UserError(no_cluster)
    try:
        _initialize_ray(address, build_job_environment())
    except (AuthenticationError, ConnectionError) as error:
        if address == "auto" and isinstance(error, ConnectionError):
            raise UserError(no_cluster) from error
        raise UserError(
            f"RAY_ADDRESS={address} rejected the connection. Set RAY_AUTH_TOKEN or ~/.ray/auth_token to "
            "the cluster's token, and check that the port is the head's (6379 by default)."
        ) from error
    except RuntimeError as error:
        if "Version mismatch" not in str(error):
            raise
        raise UserError(f"{' '.join(str(error).split())}. Use the cluster's versions.") from error


def _accepts_connections(address: str) -> bool:
    """Ray raises the same error for a closed port as for a wrong token, and only after many retries."""
    try:
        parts = urlsplit(f"//{address}")
        socket.create_connection((parts.hostname, parts.port or 0), CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError):
        return False
    return True


def _initialize_ray(address: str, worker_variables: dict[str, str]) -> None:
    with preserve_signal_handlers():
        ray.init(
            address,
            runtime_env={"env_vars": worker_variables},
            logging_level=logging.ERROR,
            log_to_driver=bool(os.environ.get("XMR_DEBUG")),
        )
