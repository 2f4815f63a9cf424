import socket

import pytest
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from tests.serving.server import encode_drawing, get_error_message, start_server
from xmr.core.errors import UserError
from xmr.serving.access import ApiKeys
from xmr.serving.launch import check_address

ITEM_PATH = "/items/shapes%2Fred%20circle"
NEW_ITEM = {"image": encode_drawing("purple"), "text": "a purple square"}
DATA_ROUTES = ("/search?text=red", "/sample", "/info", "/metrics", ITEM_PATH, f"{ITEM_PATH}/image")


def make_auth_header(key):
    return {"Authorization": f"Bearer {key}"}


def test_keys_guard_data_and_writes_but_not_the_page(model, monkeypatch):
    monkeypatch.setenv("XMR_API_KEY", "reader\n")  # as a secret made with `echo` has it
    monkeypatch.setenv("XMR_WRITE_KEY", "writer")
    with start_server(model, ApiKeys.from_environment()) as server:
        http = server.http
        for path in DATA_ROUTES:
            statuses = [
                http.get(path, headers=h).status_code
                for h in ({}, make_auth_header("x"), make_auth_header("reader"))
            ]
            assert statuses == [401, 401, 200], path
        assert "XMR_API_KEY" in get_error_message(http.post("/v1/embeddings", json={"input": "red"}), 401)
        for path in ("/", "/page/search.js", "/health", "/docs", "/openapi.json"):
            assert http.get(path).status_code == 200

        assert "XMR_WRITE_KEY" in get_error_message(
            http.put("/items/new", json=NEW_ITEM, headers=make_auth_header("reader")), 401
        )
        assert http.delete(ITEM_PATH, headers=make_auth_header("reader")).status_code == 401
        assert http.put("/items/new", json=NEW_ITEM, headers=make_auth_header("writer")).json()["items"] == 13

        proxied_headers = make_auth_header("reader") | {"Host": "search.example"}
        signed_url = http.get(ITEM_PATH, headers=proxied_headers).json()["image_url"]
        assert http.get(signed_url).headers["content-type"] == "image/jpeg"
        assert http.get(signed_url.replace("red", "blue")).status_code == 401
        assert http.get(signed_url.replace("/image", "")).status_code == 401


def test_a_read_key_alone_makes_the_server_read_only(model, monkeypatch):
    monkeypatch.setenv("XMR_API_KEY", "reader")
    with start_server(model, ApiKeys.from_environment()) as server:
        assert "read-only" in get_error_message(
            server.http.delete(ITEM_PATH, headers=make_auth_header("reader")), 401
        )


def test_a_keyless_server_refuses_cross_origin_reads_and_writes(writable_server):
    http = writable_server.http
    rebound = {"Host": "other.example:8000", "Origin": "http://other.example:8000"}
    embedded = [{"Sec-Fetch-Site": site} for site in ("cross-site", "same-site")]  # as <img> sends: no Origin
    for headers in (
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        rebound,
        {"Host": "["},
        *embedded,
    ):
        assert http.put("/items/new", json=NEW_ITEM, headers=headers).status_code == 403
        assert http.delete(ITEM_PATH, headers=headers).status_code == 403
        assert {http.get(path, headers=headers).status_code for path in DATA_ROUTES} == {403}
    for site in ("same-origin", "none"):
        assert http.get("/info", headers={"Sec-Fetch-Site": site}).json()["items"] == 12
    assert http.delete(ITEM_PATH, headers={"Origin": writable_server.url}).status_code == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1"])
def test_listening_beyond_loopback_needs_a_key(host, monkeypatch):
    with pytest.raises(UserError, match="Set XMR_API_KEY"):
        check_address(host, 8000)
    monkeypatch.setenv("XMR_API_KEY", "reader")
    ApiKeys.from_environment().check_bind_host(host)


def test_a_keyless_server_refuses_requests_if_serve_listens_on_all_interfaces():
    def make_request(local_host, port):
        return HTTPConnection(
            {"type": "http", "server": (local_host, port), "headers": [(b"host", b"localhost")]}
        )

    with socket.create_server(("0.0.0.0", 0)) as public, socket.create_server(("127.0.0.1", 0)) as private:
        public_port, private_port = public.getsockname()[1], private.getsockname()[1]
        ApiKeys().authorize_read(make_request("127.0.0.1", private_port))
        # Through HAProxy to this process's own socket, and through Serve's Python proxy.
        for request in (make_request("127.0.0.1", public_port), make_request("192.0.2.1", 1)):
            with pytest.raises(HTTPException, match="must listen on"):
                ApiKeys().authorize_read(request)
