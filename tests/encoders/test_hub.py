"""Downloads, against a small hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from xmr.core.errors import RunError, UserError
from xmr.encoders.files import ModelFiles
from xmr.encoders.kinds import sentence_transformers

OLD, NEW = "a" * 40, "b" * 40
FILES = (
    "config.json",
    "model.safetensors",
    "pytorch_model.bin",
    "1_Pooling/config.json",
    "2_Dense/pytorch_model.bin",
)


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        path = self.path.partition("?")[0]
        commit = next((commit for commit in (OLD, NEW) if commit in path), self.server.main)
        body, status, headers = json.dumps({"commit": commit}).encode(), 200, {"X-Repo-Commit": commit}
        if "team/model" not in path:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif "/revision/absent" in path:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": len(body), "oid": commit} for name in FILES]
            body = json.dumps(listing).encode()
        elif "/api/" in path:
            listing = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": "team/model", "sha": commit, "siblings": listing}).encode()
        self.send_response(status)
        for name, value in (headers | {"ETag": hashlib.sha1(path.encode()).hexdigest()}).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.main, server.requests = OLD, 0
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_the_recorded_revision_is_used_after_the_model_is_updated(hub, tmp_path, monkeypatch):
    spec = ModelFiles.find("team/model").create_spec("transformers", 1)
    hub.main = NEW
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "another machine"))
    assert ModelFiles.find("team/model").revision == NEW
    assert ModelFiles.from_spec(spec).read_config("config.json") == {"commit": OLD}
    assert ModelFiles.find(f"team/model@{OLD}").create_spec("transformers", 1) == spec


def test_a_cached_model_needs_no_request_and_pickled_weights_are_skipped(hub):
    files, requests = ModelFiles.find("team/model"), hub.requests
    assert (
        ModelFiles.find("team/model") == files == ModelFiles.from_spec(files.create_spec("transformers", 1))
    )
    assert hub.requests == requests
    assert sorted(file.name for file in files.path.iterdir()) == [
        "1_Pooling",
        "config.json",
        "model.safetensors",
    ]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("team/other", "no encoder 'team/other'"),
        ("two words", "no encoder"),
        ("team/model@absent", "no revision"),
    ],
)
def test_a_wrong_name_is_the_users_error(hub, name, cause):
    with pytest.raises(UserError, match=cause):
        ModelFiles.find(name)


def stop_hub(hub):
    hub.shutdown()
    hub.server_close()


def test_an_unreachable_hub_is_named(hub):
    stop_hub(hub)
    with pytest.raises(RunError, match="cannot be reached"):
        ModelFiles.find("team/model")


def download_like_auto_model():
    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download("team/model", name)


def test_a_partial_snapshot_is_completed(hub):
    download_like_auto_model()
    assert ModelFiles.find("team/model").read_config("1_Pooling/config.json") == {"commit": OLD}


def test_a_partial_snapshot_is_refused_offline(hub):
    download_like_auto_model()
    stop_hub(hub)
    with pytest.raises(RunError, match="not completely cached"):
        ModelFiles.find("team/model")


def test_a_deleted_file_is_downloaded_again(hub):
    file = ModelFiles.find("team/model").path / "1_Pooling/config.json"
    file.unlink()
    ModelFiles.find("team/model")
    assert file.exists()


def test_a_snapshot_of_version_0_1_0_works_offline(hub):
    patterns = ["*.json", "*.txt", "*.model", "model*.safetensors"]
    directory = huggingface_hub.snapshot_download("team/model", allow_patterns=patterns)
    stop_hub(hub)
    files = ModelFiles.find("team/model")
    assert str(files.path) == directory
    shutil.rmtree(files.path.parents[1] / "trees")  # as in a copy of the snapshot alone
    assert ModelFiles.from_spec(files.create_spec("transformers", 1)) == files


def test_the_weights_of_sentence_transformers_modules_are_downloaded(hub):
    ModelFiles.find("team/model")
    directory = ModelFiles.find("team/model", sentence_transformers.LAYOUT).path
    assert (directory / "2_Dense/pytorch_model.bin").exists() and not (
        directory / "pytorch_model.bin"
    ).exists()


@pytest.mark.parametrize(
    "error", [OverflowError("timeout is too large"), RuntimeError("CAS"), KeyError("sha")]
)
def test_any_download_failure_becomes_a_message(hub, monkeypatch, error):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub.get_session(), "send", raise_error)
    with pytest.raises(RunError, match=f"team/model could not be downloaded: {type(error).__name__}"):
        ModelFiles.find("team/model")
