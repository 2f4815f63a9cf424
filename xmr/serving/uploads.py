"""Buffers request bodies within a memory budget, so that slow senders cannot block other requests."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from xmr.core.errors import RunError, TooLarge

MAX_BODY_BYTES = 32 << 20
MAX_BUFFERED_BYTES = 256 << 20  # of all the bodies on one replica
MAX_INCOMPLETE_UPLOADS = 256
BODY_TIMEOUT_SECONDS = 60
OVERLOADED_MESSAGE = "The server is overloaded. Try again shortly."


def check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise TooLarge(f"The request body is too large: the limit is {MAX_BODY_BYTES >> 20} MiB.")


@dataclass(eq=False)
class Upload:
    timeout: asyncio.Timeout
    byte_count: int = 0


class UploadBuffer:
    """At a limit it evicts the oldest incomplete upload, so a stalled upload never displaces a new one."""

    def __init__(self) -> None:
        self._incomplete: dict[Upload, None] = {}  # an ordered set, oldest first
        self._buffered_bytes = 0

    @contextlib.asynccontextmanager
    async def buffer_body(self, receive: Receive) -> AsyncIterator[bytes]:
        """Yield the whole body, which counts against `MAX_BUFFERED_BYTES` until the block exits."""
        upload = Upload(asyncio.timeout(BODY_TIMEOUT_SECONDS))
        try:
            yield await self._receive_body(upload, receive)
        finally:
            self._release(upload)

    async def _receive_body(self, upload: Upload, receive: Receive) -> bytes:
        body = bytearray()
        try:
            async with upload.timeout:
                self._incomplete[upload] = None
                if len(self._incomplete) > MAX_INCOMPLETE_UPLOADS:
                    self._evict(next(iter(self._incomplete)))
                while True:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ClientDisconnect
                    self._reserve(upload, len(chunk := message.get("body", b"")))
                    body += chunk
                    if not message.get("more_body"):
                        return bytes(body)
        except TimeoutError:
            detail = f"The body did not arrive within {BODY_TIMEOUT_SECONDS} seconds, or sooner under load."
            raise HTTPException(408, detail, {"Connection": "close"}) from None
        finally:
            self._incomplete.pop(upload, None)

    def _reserve(self, upload: Upload, byte_count: int) -> None:
        check_body_size(upload.byte_count + byte_count)
        upload.byte_count += byte_count
        self._buffered_bytes += byte_count
        while self._buffered_bytes > MAX_BUFFERED_BYTES:
            oldest = next((other for other in self._incomplete if other.byte_count), upload)
            if oldest is upload:
                raise RunError(OVERLOADED_MESSAGE)
            self._evict(oldest)

    def _evict(self, upload: Upload) -> None:
        del self._incomplete[upload]
        self._release(upload)
        if not upload.timeout.expired():
            upload.timeout.reschedule(0)

    def _release(self, upload: Upload) -> None:
        self._buffered_bytes -= upload.byte_count
        upload.byte_count = 0
