"""Downloads, from a server on loopback."""

import contextlib
import http.server
import socket
import threading
import time
from pathlib import Path

import pytest

from tests.data.sources.reading import make_image
from xmr.data.feature_cache import compute_content_key
from xmr.data.sources import http_client
from xmr.data.sources.downloads import retain_downloads

IMAGE = make_image(1)


class ScriptedHandler(http.server.BaseHTTPRequestHandler):
    """`server.responses[path]` lists (status, headers, body), or functions. The last repeats."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.requests.append((self.path, self.headers, time.monotonic()))
        responses = self.server.responses.get(self.path, [(404, {}, b"")])
        response = responses.pop(0) if len(responses) > 1 else responses[0]
        status, headers, body = response() if callable(response) else response
        with contextlib.suppress(OSError):
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(home, monkeypatch):
    monkeypatch.setattr(http_client, "BACKOFF_SECONDS", 0)
    monkeypatch.setattr(http_client.urllib.request, "getproxies", dict)
    monkeypatch.setattr(http.server.ThreadingHTTPServer, "request_queue_size", 64)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.requests, server.responses = [], {"/image": [(200, {}, IMAGE)]}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def download(server, read_table):
    """The first row is a local file, so that any download may fail."""

    def read(*paths):
        rows = [[n, path if "://" in path else server.url + path, "x"] for n, path in enumerate(paths)]
        result = read_table(["id", "image", "text"], ["local", "0.png", "x"], *rows, max_rejects=1)
        contents = [Path(item.image_uris[0]).read_bytes() for item in result.items[1:]]
        return contents, list(result.causes.values())

    return read


def test_a_stored_image_is_revalidated_replaced_repaired_and_erased(server, download, home):
    new_image = make_image(2)
    server.responses["/a"] = [
        (200, {"etag": '"1"'}, IMAGE),
        (304, {}, b""),
        (200, {"ETag": '"2"'}, new_image),
    ]
    assert [download("/a")[0] for _ in range(3)] == [[IMAGE], [IMAGE], [new_image]]
    (home / "downloads/images" / compute_content_key(new_image)).write_bytes(b"damaged")
    assert download("/a")[0] == [new_image]
    assert [headers["If-None-Match"] for _, headers, _ in server.requests] == [None, '"1"', '"1"', None]
    assert retain_downloads([compute_content_key(new_image)]) == 1
    assert [file.read_bytes() for file in home.glob("downloads/images/*")] == [new_image]


def test_temporary_failures_are_retried_after_the_stated_delay(server, download):
    truncated = (200, {"Content-Length": len(IMAGE) + 1, "Connection": "close"}, IMAGE)
    server.responses["/a"] = [(429, {"Retry-After": 1}, b""), (503, {}, b""), truncated, (200, {}, IMAGE)]
    assert download("/a") == ([IMAGE], [])
    assert (len(server.requests), server.requests[1][2] - server.requests[0][2] >= 1) == (4, True)


def test_each_failure_is_a_reject_with_its_cause(server, download, monkeypatch):
    monkeypatch.setattr(http_client, "MAX_DOWNLOAD_BYTES", 1 << 20)
    large = b"x" * (2 << 20)
    responses = {
        "/missing": ((404, {}, b""), "HTTP 404"),
        "/down": ((500, {}, b""), "HTTP 500"),
        "/later": ((429, {"Retry-After": 3600}, b""), "HTTP 429"),
        "/large": ((200, {}, large), "larger than 1 MiB"),
        "/stream": ((200, {"Content-Length": None, "Connection": "close"}, large), "larger than 1 MiB"),
        "/loop": ((302, {"Location": "/loop"}, b""), "redirects more than"),
        "/file": ((302, {"Location": "file:///image.png"}, b""), "not an http(s)"),
    }
    server.responses |= {path: [response] for path, (response, _) in responses.items()}
    contents, causes = download(*responses, "/image")
    assert contents == [IMAGE]
    assert all(part in cause for (_, part), cause in zip(responses.values(), causes, strict=True))
    paths = [path for path, _, _ in server.requests]
    assert [paths.count(path) for path in ("/missing", "/down", "/later")] == [1, http_client.MAX_ATTEMPTS, 1]


def test_a_silent_server_times_out_and_a_closed_port_is_named(download, monkeypatch):
    monkeypatch.setattr(http_client, "READ_TIMEOUT_SECONDS", 0.02)
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        _, causes = download(*(f"http://127.0.0.1:{s.getsockname()[1]}/a" for s in (silent, closed)))
    assert ("timed out" in causes[0], "no connection" in causes[1]) == (True, True)


def test_downloads_are_concurrent_up_to_the_limit_for_a_host(server, download, monkeypatch):
    monkeypatch.setattr(http_client, "MAX_CONNECTIONS_PER_HOST", 3)
    barrier, active, counts = threading.Barrier(3, timeout=30), [], []

    def respond():
        active.append(None)
        counts.append(len(active))
        barrier.wait()
        active.pop()
        return 200, {}, IMAGE

    server.responses = {f"/{number}": [respond] for number in range(12)}
    assert download(*server.responses) == ([IMAGE] * 12, [])
    assert max(counts) == 3


def test_a_public_host_may_redirect_only_to_public_hosts(server, download, monkeypatch):
    """The resolver and the classifier are mocks: every connection goes to this test's server."""
    addresses = {"127.0.0.1": ["127.0.0.1"], "cdn.test": ["127.0.0.1"], "localhost": ["127.0.0.1", "private"]}
    monkeypatch.setattr(http_client, "resolve_host", addresses.get)
    for path, host in (("/private", "localhost"), ("/public", "cdn.test")):
        server.responses[path] = [(301, {"Location": f"http://{host}:{server.server_port}/image"}, b"")]
    assert download("/private") == ([IMAGE], [])  # from one private host to another
    monkeypatch.setattr(http_client, "is_public_address", lambda address: address != "private")
    server.requests.clear()
    assert download("/private", "/public") == (
        [IMAGE],
        ["A public host redirects to localhost, which is not a public host."],
    )
    hosts = [headers["Host"] for path, headers, _ in server.requests if path == "/image"]
    assert hosts == [f"cdn.test:{server.server_port}"]


def test_address_classes():
    private = (
        "127.0.0.1",
        "10.1.2.3",
        "169.254.0.1",
        "100.64.0.1",
        "0.0.0.0",
        "::1",
        "fd00::1",
        "::ffff:10.0.0.1",
    )
    assert not any(map(http_client.is_public_address, private))
    assert http_client.is_public_address("1.2.3.4")


def test_an_unreachable_host_is_not_asked_for_every_image(download, monkeypatch):
    attempts = []

    def refuse_connection(*_):
        attempts.append(None)
        raise ConnectionRefusedError

    monkeypatch.setattr(http_client.HttpClient, "_request", refuse_connection)
    assert len(download(*(f"/{number}" for number in range(500)))[1]) == 500
    assert len(attempts) < 500
