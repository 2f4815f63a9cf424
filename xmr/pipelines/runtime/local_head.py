"""A private single-node Ray cluster, owned by a child process.

The head needs another `HOME` than the caller's. A child process can have its own environment, whereas
changing `os.environ` here would race with `getenv` in Ray's threads and crash the process.
"""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import ray

from xmr.core.errors import RunError

PRIVATE_CLUSTER_RESOURCE = "xmr_private_cluster"
ADDRESS_PREFIX = "address="


@contextlib.contextmanager
def start_local_head(node_settings: Mapping[str, str]) -> Iterator[str]:
    """Yield the cluster's address. The cluster ends with the block, or with this process if it is killed."""
    if not os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
        # Set once, before Ray has threads, and kept: Ray caches the first token that it reads.
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    # Socket paths under this directory have a length limit, so its path must be short.
    with tempfile.TemporaryDirectory(prefix="xmr", dir="/tmp", ignore_cleanup_errors=True) as directory:
        # Ray's head queries cloud metadata addresses unless this file is in its HOME.
        Path(directory, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {"RAY_TMPDIR": directory, **node_settings, **os.environ}
        variables |= {"HOME": directory, "PYTHONUSERBASE": site.getuserbase()}
        log_file = Path(directory, "head.log")
        with (
            log_file.open("wb") as log,
            subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import run_head; run_head()"],
                env=variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,  # Ctrl-C goes to the caller, which then cleans up in order
            ) as head,
        ):
            assert head.stdin and head.stdout
            try:
                line = next((line for line in head.stdout if line.startswith(ADDRESS_PREFIX)), None)
                if line is None:
                    raise RunError(f"Ray did not start: {log_file.read_text().strip()[-500:]}")
                yield line.strip().removeprefix(ADDRESS_PREFIX)
            finally:
                head.stdin.close()
                head.wait()


def run_head() -> None:
    """The child process: run the cluster until standard input closes."""
    ray.init(
        address="local",
        resources={PRIVATE_CLUSTER_RESOURCE: 1},
        include_dashboard=False,
        logging_level=logging.ERROR,
        log_to_driver=False,
    )
    try:
        print(ADDRESS_PREFIX + ray.get_runtime_context().gcs_address, flush=True)
        sys.stdin.read()
    finally:
        ray.shutdown()
