import asyncio
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.search.models import draw_shape
from tests.servers import wait_until
from tests.serving.server import encode_drawing, get_error_message, open_stalled_uploads
from xmr.encoders import images
from xmr.serving import admission, service, uploads
from xmr.serving.batching import DynamicBatcher


def test_waiting_inputs_share_a_batch_and_a_bad_one_fails_alone():
    sizes, started, release = [], threading.Event(), threading.Event()

    def compute_reciprocals(numbers):
        started.set()
        release.wait()
        return [1 / number for number in numbers]

    async def submit_all():
        batcher = DynamicBatcher(sizes.append)
        futures = [batcher.submit(compute_reciprocals, 1)]
        started.wait()
        futures += [batcher.submit(compute_reciprocals, number) for number in (2, 0, 4)]
        batcher.submit(compute_reciprocals, 8).cancel()
        release.set()
        return await asyncio.gather(*futures, return_exceptions=True)

    one, half, error, quarter = asyncio.run(submit_all())
    assert (one, half, type(error), quarter) == (1, 0.5, ZeroDivisionError, 0.25)
    assert sizes == [1, 3]


def test_a_full_queue_returns_503_and_then_recovers(writable_server, monkeypatch):
    retriever, release = writable_server.service.model.retriever, threading.Event()
    search_batch = retriever.search_batch
    monkeypatch.setattr(retriever, "search_batch", lambda batch: release.wait() and search_batch(batch))
    monkeypatch.setattr(admission, "MAX_CONCURRENT_REQUESTS", 3)
    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(writable_server.http.get, "/search?text=red") for _ in range(8)]
        try:
            wait_until(lambda: sum(call.done() for call in calls) == 5, 20)
        finally:
            release.set()
    refused = [call.result() for call in calls if call.result().status_code != 200]
    assert [(r.headers["retry-after"], "overloaded" in get_error_message(r, 503)) for r in refused] == [
        ("1", True)
    ] * 5
    assert writable_server.search_ids(text="red")


@pytest.mark.parametrize("has_content_length", [True, False])
def test_a_body_past_the_limit_is_refused_whether_or_not_it_states_its_size(
    server, monkeypatch, has_content_length
):
    monkeypatch.setattr(uploads, "MAX_BODY_BYTES", 1 << 20)
    chunks = [b" " * 4096] * 300
    content = b"".join(chunks) if has_content_length else iter(chunks)
    assert "limit is 1 MiB" in get_error_message(server.http.post("/search", content=content), 413)


def test_health_fails_while_search_does(writable_server, monkeypatch):
    monkeypatch.setattr(service, "HEALTH_CACHE_SECONDS", 0)
    assert writable_server.http.get("/health").status_code == 200
    with monkeypatch.context() as patch:
        patch.setattr(writable_server.service.model.retriever.encoders, "encode", lambda *_: 1 / 0)
        assert "search failed" in get_error_message(writable_server.http.get("/health"), 503)
        assert "ZeroDivisionError" in get_error_message(writable_server.http.get("/search?text=red"), 500)
    assert writable_server.http.get("/health").status_code == 200


def test_stalled_uploads_do_not_block_searches_and_the_oldest_is_evicted(server):
    with open_stalled_uploads(server.http.base_url.port, uploads.MAX_INCOMPLETE_UPLOADS + 20) as sockets:
        assert sockets[0].recv(12) == b"HTTP/1.1 408"
        assert server.search_ids(text="red")
        assert server.http.get("/search?text=red").status_code == 200
        sockets[-1].sendall(b" ")
        assert sockets[-1].recv(12) == b"HTTP/1.1 422"  # its complete body is not JSON


def test_stalled_uploads_cannot_exhaust_the_memory_budget(server, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_BUFFERED_BYTES", 4000)
    with open_stalled_uploads(server.http.base_url.port, 4, sent_bytes=1000) as sockets:
        assert server.http.get("/info").status_code == 200
        assert server.search_ids(text="red")
        assert sockets[0].recv(12) == b"HTTP/1.1 408"
    assert "overloaded" in get_error_message(server.http.post("/search", content=b" " * 4001), 503)
    assert server.search_ids(text="red " * 900)  # every reservation was released


def test_a_stalled_upload_times_out(server, monkeypatch):
    monkeypatch.setattr(uploads, "BODY_TIMEOUT_SECONDS", 0.05)
    with open_stalled_uploads(server.http.base_url.port, 1) as (connection,):
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_one_pixel_wide_png_gets_413_while_another_image_is_being_decoded(server, monkeypatch):
    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 120_000_000, 8, 6, 0, 0, 0)
    # Only the header states the size, so decoding it would give 400 for truncated data.
    strip = draw_shape("red")[:12] + header + struct.pack(">I", zlib.crc32(header)) + draw_shape("red")[33:]
    decode, started, release = images.decode, threading.Event(), threading.Event()

    def decode_after_release(content):
        if content == draw_shape("blue"):
            started.set()
            release.wait()
        return decode(content)

    monkeypatch.setattr(images, "decode", decode_after_release)
    with ThreadPoolExecutor(1) as pool:
        blocked_search = pool.submit(server.search_ids, image=encode_drawing("blue"))
        try:
            assert started.wait(60)
            assert "too large" in get_error_message(server.http.post("/search", files={"image": strip}), 413)
            assert server.search_ids(image=encode_drawing("red"))[0] == "shapes/red square"
        finally:
            release.set()
    assert blocked_search.result()[0] == "shapes/blue square"
