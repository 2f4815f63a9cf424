"""`xmr serve`: start the server, and stop all of its processes at Ctrl-C."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import sys
import tempfile
from collections.abc import Iterator

from xmr.core import environment
from xmr.core.errors import UserError
from xmr.core.progress import print_status
from xmr.serving.access import ApiKeys
from xmr.serving.reaper import reap_descendants

_HAPROXY_PORTS = ("HAPROXY_METRICS_PORT", "HAPROXY_STATS_PORT", "FALLBACK_PROXY_HTTP_PORT")
_HAPROXY_FILES = ("CONFIG_FILE_LOC", "SOCKET_PATH", "SERVER_STATE_FILE", "EXPORTER_SOCKET_PATH", "LOG_TARGET")


def check_address(host: str, port: int) -> None:
    """Raise UserError if the server could not listen there. Cheap, so commands call it before training."""
    ApiKeys.from_environment().check_bind_host(host)
    if not environment.uses_local_ray():  # the cluster's nodes listen, not this machine
        return
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(
                f"Port {port} is in use. Stop the process that listens on it, or choose another --port."
            ) from error
        raise UserError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Check --host and --port."
        ) from error


def serve(model: str, host: str = "127.0.0.1", port: int = 8000, replicas: int | None = None) -> None:
    """Serve the model reference `model`, and block until interrupted."""
    check_address(host, port)
    from xmr import tracking
    from xmr.model.bundle import Bundle

    version = tracking.resolve_version(model)
    Bundle.open(version.bundle)
    print_status(f"Starting the server for {version} ...")
    with contextlib.suppress(KeyboardInterrupt), _create_serve_settings() as settings, reap_descendants():
        from xmr.pipelines import runtime
        from xmr.serving.supervision import deploy_application, monitor_application

        arguments = {"model": model, "replicas": replicas}
        with (
            runtime.connect_to_ray(),
            deploy_application(version.name, arguments, host, port, settings) as url,
        ):
            print_status(f"Serving {model} at {url} (Ctrl-C stops it)")
            monitor_application(version.name)
    print_status("Stopped.")


@contextlib.contextmanager
def _create_serve_settings() -> Iterator[dict[str, str]]:
    """Yield environment variables for Serve's controller, which its proxies and replicas inherit.

    HAProxy mode has ten times the default's throughput. It gets private ports and paths.
    """
    with tempfile.TemporaryDirectory(prefix="xmr", dir="/tmp") as directory:
        options = {
            "LOG_TO_STDERR": "0",
            # On a loaded machine, the default timeouts kill a proxy that is only slow.
            "PROXY_READY_CHECK_TIMEOUT_S": "60",
            "PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
        }
        if sys.platform == "linux" and environment.uses_local_ray():
            options |= {
                "THROUGHPUT_OPTIMIZED": "1",
                "ENABLE_HA_PROXY": "1",
                "HAPROXY_NBTHREAD": "1",
                "HAPROXY_METRICS_ENABLED": "0",
                "HAPROXY_SERVER_STATE_BASE": directory,
                "HAPROXY_TIMEOUT_CLIENT_S": "90",  # by default a silent connection keeps its slot for an hour
                "DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "2",
                **dict(zip(_HAPROXY_PORTS, map(str, find_free_ports(len(_HAPROXY_PORTS))), strict=True)),
                **{f"HAPROXY_{name}": f"{directory}/{index}" for index, name in enumerate(_HAPROXY_FILES)},
            }
        defaults = {f"RAY_SERVE_{name}": value for name, value in options.items()}
        yield {name: os.environ.get(name, value) for name, value in defaults.items()}


def find_free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]
