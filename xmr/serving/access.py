"""Authorization: API keys, and the same-origin rules that protect a server without a key."""

from __future__ import annotations

import functools
import hashlib
import hmac
import ipaddress
import os
from dataclasses import dataclass
from urllib.parse import urlsplit

import psutil
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from xmr.core.errors import UserError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def _hash_key(key: bytes) -> bytes:
    return hashlib.sha256(key.strip()).digest()


@dataclass(frozen=True)
class ApiKeys:
    """Holds only digests, since a deployment's arguments are visible to every user of the cluster."""

    read_digest: bytes | None = None
    write_digest: bytes | None = None

    @classmethod
    def from_environment(cls) -> ApiKeys:
        keys = (os.fsencode(os.environ.get(name, "")).strip() for name in ("XMR_API_KEY", "XMR_WRITE_KEY"))
        return cls(*(_hash_key(key) if key else None for key in keys))

    def check_bind_host(self, host: str) -> None:
        if not self.read_digest and not is_loopback(host):
            raise UserError(
                f"Listening on {host} would expose the collection to the network. "
                "Set XMR_API_KEY, or listen on 127.0.0.1."
            )

    def authorize_read(self, request: HTTPConnection) -> None:
        if not self.read_digest:
            _require_local_same_origin(request)
        elif not _has_bearer_key(request, self.read_digest, self.write_digest):
            raise HTTPException(401, "Send the server's XMR_API_KEY as `Authorization: Bearer KEY`.")

    def authorize_write(self, request: HTTPConnection) -> None:
        if not self.read_digest and not self.write_digest:
            _require_local_same_origin(request)
        elif not self.write_digest:
            raise HTTPException(401, "This server is read-only: it has XMR_API_KEY but no XMR_WRITE_KEY.")
        elif not _has_bearer_key(request, self.write_digest):
            raise HTTPException(401, "Send the server's XMR_WRITE_KEY as `Authorization: Bearer KEY`.")

    def sign_item_id(self, item_id: str) -> str:
        """The signature authorizes that item's thumbnail only. An <img> element cannot send a key."""
        return hmac.digest(self.read_digest or b"", item_id.encode(), "sha256")[:16].hex()

    def authorize_thumbnail(self, request: HTTPConnection, item_id: str) -> None:
        signature = request.query_params.get("signature", "").encode()
        if not self.read_digest or not hmac.compare_digest(signature, self.sign_item_id(item_id).encode()):
            self.authorize_read(request)


def _has_bearer_key(request: HTTPConnection, *expected_digests: bytes | None) -> bool:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    digest = _hash_key(key.encode("latin-1"))
    return scheme.lower() == "bearer" and any(
        hmac.compare_digest(digest, expected) for expected in expected_digests if expected
    )


@functools.lru_cache(maxsize=16)
def _is_loopback_host_header(host_header: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False


@functools.lru_cache(maxsize=16)
def _is_loopback_socket(host: str, port: int) -> bool:
    """Whether a connection to this local address can only have come from this machine.

    A Serve config sets the bind address, and Serve has no public API that returns it. Behind HAProxy, remote
    clients also arrive over loopback, but then this process listens on Serve's bind address itself.
    """
    bind_hosts = [
        connection.laddr.ip
        for connection in psutil.Process().net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port
    ]
    return all(map(is_loopback, [host, *bind_hosts]))


def _require_local_same_origin(request: HTTPConnection) -> None:
    """Any web page can make a browser call a local server, also through DNS rebinding."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    if not _is_loopback_socket(*request.scope["server"]):
        raise HTTPException(403, "Without XMR_API_KEY, the server must listen on 127.0.0.1.")
    if not _is_loopback_host_header(host):
        raise HTTPException(403, "Without XMR_API_KEY, the Host header must be localhost or 127.0.0.1.")
    # An <img> or <script> request has no Origin. "same-site" includes the other ports of localhost.
    is_cross_origin = request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none")
    if is_cross_origin or (origin is not None and origin.partition("://")[2] != host):
        raise HTTPException(403, "Without XMR_API_KEY, the server refuses cross-origin requests.")
