"""Endpoints, regions and ambiguous responses, through a loopback proxy in front of the test store."""

import contextlib
import http.client
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.samples import make_synthetic_arrays, publish_arrays
from tests.search.models import open_unregistered_retriever
from xmr.core import workspace
from xmr.data.item import Item
from xmr.search.live_index import LiveIndex


class ProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def forward_request(self):
        server = self.server
        body = self.read_body()
        server.user_agents.add(self.headers.get("User-Agent", ""))
        if server.region and f"/{server.region}/s3/" not in self.headers.get("Authorization", ""):
            return self.send_status(301, {"x-amz-bucket-region": server.region})
        is_conditional = self.command == "PUT" and "If-None-Match" in self.headers
        fault = next((f for f in server.faults if is_conditional and f[0] in self.path), None)
        if fault:
            server.faults.remove(fault)
        if fault and fault[1] == 409:
            return self.send_status(409)
        with contextlib.closing(http.client.HTTPConnection(server.upstream)) as connection:
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            content = response.read()
        if fault:
            return self.send_status(fault[1])  # although the write was stored
        skipped = ("transfer-encoding", "date", "server")
        self.send_status(
            response.status, {k: v for k, v in response.getheaders() if k.lower() not in skipped}, content
        )

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body, size = b"", None
        while size != 0:
            size = int(line := self.rfile.readline(), 16)
            body += line + self.rfile.read(size + 2)
        return body

    def send_status(self, status, headers=(), content=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request


@pytest.fixture
def proxy(s3_home, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler) as server:
        server.upstream = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
        server.faults, server.region, server.user_agents = [], None, set()
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def open_toy_index():
    return open_unregistered_retriever(publish_arrays("toy", make_synthetic_arrays(12))).index


def make_item(item_id):
    return Item(id=item_id, image_features=[[1.0] * 24], text_features=[[1.0] * 16])


def test_all_clients_use_the_buckets_own_region(proxy):
    proxy.region = "eu-west-3"  # AWS_REGION is us-east-1
    index = open_toy_index()
    index.put([make_item("new")])
    assert len(index.gallery) == 13


def test_all_clients_get_the_endpoint_of_an_aws_profile(proxy, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(f"[profile store]\nendpoint_url = {proxy.url}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "store")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    # If the resolution were wrong, this proxy setting would still keep its request on loopback.
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    bucket = workspace.get_home().bucket
    assert (
        bucket.endpoint
        == bucket.lance_options["aws_endpoint"]
        == bucket.client.meta.endpoint_url
        == proxy.url
    )
    assert len(open_toy_index().gallery) == 12
    assert all(
        any(name in agent for agent in proxy.user_agents) for name in ("Boto3", "aws-sdk-cpp", "object_store")
    )


def test_a_write_applies_exactly_once_after_409_or_a_false_500(proxy):
    writer = open_toy_index()
    replica = LiveIndex.open(writer.version)
    for number, fault in enumerate(
        (path, status) for path in ("locks", "_versions") for status in (409, 500)
    ):
        proxy.faults.append(fault)
        assert writer.put([make_item(f"new{number}")]).added == 1
        proxy.faults.append(fault)
        assert writer.remove([str(number)]).removed == 1
        assert proxy.faults == []
        replica.refresh()
        assert f"new{number}" in replica.gallery and str(number) not in replica.gallery
    assert sum(map(len, writer.collection.read_snapshot().read_items())) == len(replica.gallery) == 12
