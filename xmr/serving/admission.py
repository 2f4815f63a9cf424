"""Admission control before routing: authorization, the body's size and the number of concurrent requests."""

from __future__ import annotations

import re
import time
from urllib.parse import quote, unquote

from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from xmr.core.errors import RunError
from xmr.serving.access import ApiKeys
from xmr.serving.errors import build_error_response
from xmr.serving.metrics import ReplicaMetrics
from xmr.serving.uploads import OVERLOADED_MESSAGE, UploadBuffer, check_body_size

MAX_CONCURRENT_REQUESTS = 256  # running or queued on one replica, with a complete body

_PUBLIC_PATH = re.compile(r"/(|health|docs|docs/files/[\w.-]+|openapi\.json|page/[\w.-]+)")
_THUMBNAIL_PATH = re.compile(r"/items/(.+)/image")


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp, keys: ApiKeys, metrics: ReplicaMetrics) -> None:
        self._app = app
        self._keys = keys
        self._metrics = metrics
        self._uploads = UploadBuffer()
        self._request_count = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start_time, status = time.perf_counter(), 0

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._admit_request(scope, receive, send_and_record_status)
        except ClientDisconnect:
            return
        except Exception as error:
            if status:
                raise
            await build_error_response(error)(scope, receive, send_and_record_status)
        route = getattr(scope.get("route"), "path_format", "other")
        self._metrics.record_request(route, status, time.perf_counter() - start_time)

    async def _admit_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = _normalize_route_path(scope)
        if scope["method"] in ("GET", "HEAD") and _PUBLIC_PATH.fullmatch(path):
            return await self._app(scope, receive, send)
        request = HTTPConnection(scope)
        self._authorize(request, path)
        check_body_size(int(request.headers.get("content-length", 0)))
        async with self._uploads.buffer_body(receive) as body:
            if self._request_count >= MAX_CONCURRENT_REQUESTS and path != "/metrics":
                raise RunError(OVERLOADED_MESSAGE)
            messages: list[Message] = [{"type": "http.request", "body": body}]

            async def replay_body() -> Message:
                return messages.pop() if messages else await receive()

            self._request_count += 1
            try:
                await self._app(scope, replay_body, send)
            finally:
                self._request_count -= 1

    def _authorize(self, request: HTTPConnection, path: str) -> None:
        if request.scope["method"] in ("PUT", "DELETE"):
            self._keys.authorize_write(request)
        elif match := _THUMBNAIL_PATH.fullmatch(path):
            self._keys.authorize_thumbnail(request, unquote(match[1]))
        else:
            self._keys.authorize_read(request)


def _normalize_route_path(scope: Scope) -> str:
    """Keep an item id percent-encoded, so that the router does not split it at a slash."""
    root_path = scope.get("root_path", "")
    if scope["path"].startswith(f"{root_path}/items/") and b"/items/" in scope["raw_path"]:
        encoded_id = quote(scope["raw_path"].partition(b"/items/")[2], safe="%/")
        scope["path"] = f"{root_path}/items/{encoded_id}"
    return str(scope["path"].removeprefix(root_path))
