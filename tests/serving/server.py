"""The real application on a real port, without Ray."""

import base64
import contextlib
import functools
import socket
import threading
from dataclasses import dataclass
from unittest import mock

import httpx2
import uvicorn

from tests.search.models import draw_shape
from tests.servers import wait_until
from xmr.encoders.registry import load_encoder
from xmr.search import encoding
from xmr.serving import live_model
from xmr.serving.access import ApiKeys
from xmr.serving.api import create_app
from xmr.serving.metrics import ReplicaMetrics
from xmr.serving.service import SearchService

_encoder_cache = {}


def _load_cached_encoder(spec, modality, threads):
    key = spec.model_dump_json(), modality
    if key not in _encoder_cache:
        _encoder_cache[key] = load_encoder(spec, modality, threads=1)
    return _encoder_cache[key]


@dataclass
class RunningServer:
    url: str
    service: SearchService
    http: httpx2.Client

    def search(self, **query):
        response = self.http.post("/search", json=query)
        assert response.status_code == 200, response.text
        return response.json()

    def search_ids(self, **query):
        return [result["id"] for result in self.search(**query)["results"]]

    def get_info(self):
        return self.http.get("/info").json()


@contextlib.contextmanager
def start_server(reference, keys=None, should_compact=lambda: False):
    with (
        mock.patch.object(encoding, "load_encoder", _load_cached_encoder),
        mock.patch.object(live_model, "REGISTRY_POLL_SECONDS", 0.3),
        socket.create_server(("127.0.0.1", 0), backlog=1024) as listener,
    ):
        service = SearchService(live_model.LiveModel(reference, 2), keys or ApiKeys(), ReplicaMetrics())
        service.model.start_polling(should_compact)
        runner = uvicorn.Server(uvicorn.Config(create_app(service), log_level="warning"))
        thread = threading.Thread(target=runner.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            wait_until(lambda: runner.started)
            with httpx2.Client(base_url=url, timeout=60, trust_env=False) as http:
                yield RunningServer(url, service, http)
        finally:
            service.model.stop_polling()
            runner.should_exit = True
            thread.join()


@functools.cache
def encode_drawing(colour, shape="square"):
    return base64.b64encode(draw_shape(colour, shape)).decode()


def get_error_message(response, expected_status):
    assert response.status_code == expected_status, response.text
    return response.json()["error"]["message"]


@contextlib.contextmanager
def open_stalled_uploads(port, count, sent_bytes=1):
    """Yield `count` sockets that have each sent `sent_bytes` of a longer body."""
    head = f"POST /search HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {sent_bytes + 1}\r\n\r\n".encode()
    with contextlib.ExitStack() as stack:
        sockets = []
        for _ in range(count):
            sockets.append(stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=30)))
            sockets[-1].sendall(head + b" " * sent_bytes)
        yield sockets
