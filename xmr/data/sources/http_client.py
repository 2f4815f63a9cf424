"""HTTP GET with timeouts, retries, a size limit, a limit for each host, and safe redirects."""

from __future__ import annotations

import ipaddress
import socket
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import urllib3
from urllib3.exceptions import HTTPError, InvalidHeader, LocationValueError, SSLError
from urllib3.util import Retry, Url, parse_url

from xmr.core.errors import TooLarge, UserError

CONNECT_TIMEOUT_SECONDS = 10.0
READ_TIMEOUT_SECONDS = 30.0
TOTAL_TIMEOUT_SECONDS = 120.0  # of one response's body
MAX_ATTEMPTS = 4
BACKOFF_SECONDS = 0.5  # doubles with each attempt
MAX_RETRY_AFTER_SECONDS = 60
MAX_REDIRECTS = 5
MAX_CONNECTIONS_PER_HOST = 8
MAX_CONSECUTIVE_FAILURES = 16  # downloads without any response, after which a host counts as down for the run
MAX_DOWNLOAD_BYTES = 64 << 20
RETRIED_STATUSES = {408, 425, 429, 500, 502, 503, 504}
HEADERS = {"User-Agent": "xmr", "Accept": "image/*,*/*;q=0.5"}


class HttpResponse(NamedTuple):
    status: int
    headers: Mapping[str, str]
    content: bytes | None  # None unless the status is 200


@dataclass
class _HostState:
    connections: threading.Semaphore = field(
        default_factory=lambda: threading.Semaphore(MAX_CONNECTIONS_PER_HOST)
    )
    paused_until: float = 0.0  # Retry-After holds for every request to the host
    failure_count: int = 0
    last_failure: str = ""


def resolve_host(host: str) -> list[str]:
    """Its IP addresses; none if it does not resolve."""
    try:
        return [
            str(entry[4][0]) for entry in socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
        ]
    except (OSError, UnicodeError):
        return []


def is_public_address(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    parsed = getattr(parsed, "ipv4_mapped", None) or parsed
    return parsed.is_global and not parsed.is_multicast


class HttpClient:
    """Thread-safe."""

    def __init__(self) -> None:
        self._direct = urllib3.PoolManager(32, maxsize=MAX_CONNECTIONS_PER_HOST)
        self._proxies = urllib.request.getproxies()
        self._proxy_managers: dict[str, urllib3.ProxyManager] = {}
        self._hosts: dict[str, _HostState] = {}
        self._closed = threading.Event()

    def close(self) -> None:
        """Also ends the waits between retries."""
        self._closed.set()
        for manager in (self._direct, *self._proxy_managers.values()):
            manager.clear()

    def fetch(self, address: str, conditions: Mapping[str, str]) -> HttpResponse:
        """A 200, or a 304 to `conditions`. Anything else raises `UserError` with the cause."""
        url, pinned_ip, has_left_private_network = _parse_address(address), None, False
        for _ in range(MAX_REDIRECTS + 1):
            response = self._request_with_retries(url, pinned_ip, conditions)
            if response.status == 200 or (response.status == 304 and conditions):
                return response
            if response.status not in (301, 302, 303, 307, 308) or "Location" not in response.headers:
                raise UserError(f"The image's server answered HTTP {response.status}.")
            source_ips = resolve_host(url.host or "")
            has_left_private_network |= not source_ips or any(map(is_public_address, source_ips))
            url = _parse_address(response.headers["Location"], base=url.url)
            if has_left_private_network:
                target_ips = resolve_host(url.host or "")
                if not target_ips or not all(map(is_public_address, target_ips)):
                    raise UserError(f"A public host redirects to {url.host}, which is not a public host.")
                # A second lookup could answer with a private address.
                pinned_ip = min(target_ips, key=lambda ip: ":" in ip)
        raise UserError(f"The image's address redirects more than {MAX_REDIRECTS} times.")

    def _request_with_retries(
        self, url: Url, pinned_ip: str | None, conditions: Mapping[str, str]
    ) -> HttpResponse:
        host = self._hosts.setdefault(url.netloc or "", _HostState())
        for attempt in range(MAX_ATTEMPTS):
            is_last_attempt = attempt == MAX_ATTEMPTS - 1
            if attempt:
                self._closed.wait(BACKOFF_SECONDS * 2 ** (attempt - 1))
            with host.connections:
                while (pause := host.paused_until - time.monotonic()) > 0 and not self._closed.wait(pause):
                    pass
                if host.failure_count >= MAX_CONSECUTIVE_FAILURES or self._closed.is_set():
                    cause = host.last_failure
                    break
                try:
                    response = self._request(url, pinned_ip, conditions)
                except (HTTPError, OSError) as error:
                    host.failure_count += is_last_attempt
                    host.last_failure = cause = _describe_error(error)
                    continue
                host.failure_count = 0
                delay = _parse_retry_after(response)
                if (
                    response.status not in RETRIED_STATUSES
                    or is_last_attempt
                    or delay > MAX_RETRY_AFTER_SECONDS
                ):
                    return response
                host.paused_until = max(host.paused_until, time.monotonic() + delay)
        raise UserError(f"The image cannot be downloaded: {cause}.")

    def _request(self, url: Url, pinned_ip: str | None, conditions: Mapping[str, str]) -> HttpResponse:
        headers = {**HEADERS, **conditions, "Host": url.netloc or ""}
        if url.auth:
            headers |= urllib3.make_headers(basic_auth=urllib.parse.unquote(url.auth))
        timeout = urllib3.Timeout(connect=CONNECT_TIMEOUT_SECONDS, read=READ_TIMEOUT_SECONDS)
        sender: urllib3.PoolManager | urllib3.HTTPConnectionPool
        if proxy := self._get_proxy(url):
            sender, target = proxy, url._replace(auth=None, fragment=None).url
        else:
            tls = {"server_hostname": url.host} if pinned_ip and url.scheme == "https" else None
            sender = self._direct.connection_from_host(pinned_ip or url.host, url.port, url.scheme, tls)
            target = url.request_uri
        response = sender.urlopen(
            "GET",
            target,
            headers=headers,
            timeout=timeout,
            retries=False,
            redirect=False,
            preload_content=False,
        )
        try:
            # A 304 has no body, so reading it keeps the connection for the next request.
            content = _read_body(response) if response.status in (200, 304) else None
            return HttpResponse(
                response.status, response.headers, content if response.status == 200 else None
            )
        finally:
            response.close()
            response.release_conn()

    def _get_proxy(self, url: Url) -> urllib3.ProxyManager | None:
        address, host = self._proxies.get(url.scheme or ""), url.host or ""
        if not address or host in ("localhost", "127.0.0.1", "[::1]") or urllib.request.proxy_bypass(host):
            return None
        if address not in self._proxy_managers:
            headers = urllib3.make_headers(proxy_basic_auth=parse_url(address).auth)
            self._proxy_managers[address] = urllib3.ProxyManager(
                address, proxy_headers=headers, maxsize=MAX_CONNECTIONS_PER_HOST
            )
        return self._proxy_managers[address]


def _parse_address(address: str, base: str = "") -> Url:
    try:
        url = parse_url(urllib.parse.urljoin(base, address))
    except (LocationValueError, ValueError) as error:
        raise UserError("The image's web address is invalid.") from error
    if url.scheme not in ("http", "https") or not url.host:
        raise UserError("The image's address, or a redirect from it, is not an http(s):// address.")
    return url


def _read_body(response: urllib3.BaseHTTPResponse) -> bytes:
    deadline, content = time.monotonic() + TOTAL_TIMEOUT_SECONDS, bytearray()
    while max(len(content), response.length_remaining or 0) <= MAX_DOWNLOAD_BYTES:
        if not (block := response.read1(1 << 18, decode_content=True)):
            return bytes(content)
        if time.monotonic() > deadline:
            raise UserError(f"The image's download took more than {TOTAL_TIMEOUT_SECONDS:g} seconds.")
        content += block
    raise TooLarge(f"The image's download is larger than {MAX_DOWNLOAD_BYTES >> 20} MiB.")


def _parse_retry_after(response: HttpResponse) -> float:
    try:
        return Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    except InvalidHeader:
        return 0


def _describe_error(error: Exception) -> str:
    """Without the address, so that equal causes are counted together."""
    if isinstance(error, urllib3.exceptions.NewConnectionError):  # a subclass of the timeout below
        return f"no connection to the server ({error.__cause__ or 'unreachable'})"
    if isinstance(error, urllib3.exceptions.TimeoutError | TimeoutError):
        return "the request timed out"
    return f"TLS failed ({error})" if isinstance(error, SSLError) else "the connection was interrupted"
