"""MLflow's UI on the workspace's store."""

from __future__ import annotations

import contextlib
import os
import socket

import uvicorn
from mlflow.server import constants
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from xmr.core import workspace
from xmr.core.errors import UserError
from xmr.core.progress import print_status
from xmr.tracking.store import is_server, open_client

HOST = "127.0.0.1"  # the UI has no login


class SameOriginMiddleware:
    """MLflow trusts every port of localhost, so a page of any other local server could move an alias."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] != "lifespan":
            headers = Headers(scope=scope)
            own_origin = f"http://{headers.get('host')}"
            is_link = scope.get("method") == "GET" and headers.get("sec-fetch-dest") == "document"
            is_other_site = headers.get("sec-fetch-site") in ("same-site", "cross-site") and not is_link
            if is_other_site or headers.get("origin", own_origin) != own_origin:
                app = PlainTextResponse("Requests from other origins are forbidden.", 403)
        await app(scope, receive, send)


def serve_ui(port: int) -> None:
    """Serve until Ctrl-C."""
    if is_server():
        print_status("MLFLOW_TRACKING_URI names a server, which has the UI. Open that address in a browser.")
        return
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise UserError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Set --port."
        ) from error
    log_file = workspace.get_local_directory() / "ui.log"  # MLflow prints warnings and tracebacks
    log_file.parent.mkdir(parents=True, exist_ok=True)
    with listener, contextlib.suppress(KeyboardInterrupt):
        app = _create_app()
        print_status(f"The MLflow UI is at http://{HOST}:{port} (Ctrl-C stops it)")
        with log_file.open("w", buffering=1) as log, contextlib.redirect_stderr(log):
            uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none")).run([listener])


def _create_app() -> ASGIApp:
    with open_client():  # creates the store if it is new
        pass
    os.environ |= {
        constants.BACKEND_STORE_URI_ENV_VAR: workspace.get_tracking_uri(),
        constants.REGISTRY_STORE_URI_ENV_VAR: workspace.get_tracking_uri(),
        constants.ARTIFACT_ROOT_ENV_VAR: (workspace.get_home() / "artifacts").url,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # for features that xmr does not use
    }
    from mlflow.server.asgi import app

    return SameOriginMiddleware(app)
