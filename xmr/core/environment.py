"""Environment variables: xmr's own, and defaults that libraries read on import. A user's value wins."""

from __future__ import annotations

import os

from xmr.core.errors import UserError

DEFAULT_WAIT_MINUTES = 15
MAX_TRAINING_THREADS = 8  # more do not speed up networks as small as the towers

MLFLOW_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",  # the defaults wait four minutes for a server that is down
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}

RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # `ray start` sends one report even when disabled
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # each check costs the workers time; the last ends the run
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a node that is taken away counts as any other lost node
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # or Ctrl-C would look like the end of the sweep
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "RAY_AIR_NEW_OUTPUT": "0",  # the new one prints even when told not to
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}

COMPUTE_SETTINGS = {
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for PyTorch: page faults took a sixth of a large step
    # NumPy's idle threads spin for 2 ** this many cycles. By default they stall PyTorch's and FAISS's.
    "OPENBLAS_THREAD_TIMEOUT": "16",
}

SETTINGS = MLFLOW_SETTINGS | RAY_SETTINGS | COMPUTE_SETTINGS

# Only for a single-node cluster that xmr starts itself.
LOCAL_RAY_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on loopback, on Linux too
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo" if os.uname().sysname == "Linux" else "lo0",
    # Workers started in advance lack the job's environment, so they would never be used.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


def uses_local_ray() -> bool:
    return os.environ.get("RAY_ADDRESS", "local") in ("", "local")


def get_requested_device() -> str | None:
    """`XMR_DEVICE`: "cpu", "cuda", or None to use GPUs wherever there are any."""
    if (device := os.environ.get("XMR_DEVICE") or None) not in (None, "cpu", "cuda"):
        raise UserError(f"XMR_DEVICE={device} is invalid. Set it to cpu or cuda, or unset it.")
    return device


def get_wait_minutes() -> float:
    """`XMR_WAIT_MINUTES`: the timeout of a request for a cluster's resources."""
    value = os.environ.get("XMR_WAIT_MINUTES") or DEFAULT_WAIT_MINUTES
    try:
        return float(value)
    except ValueError:
        raise UserError(f"XMR_WAIT_MINUTES={value} is not a number.") from None


def set_defaults(settings: dict[str, str]) -> None:
    for name, value in settings.items():
        os.environ.setdefault(name, value)


def configure() -> None:
    """Call before importing Ray or MLflow: by default both contact outside addresses."""
    set_defaults(SETTINGS | (LOCAL_RAY_SETTINGS if uses_local_ray() else {}))
