import os
import signal
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

from tests import servers
from xmr.core import environment

# Tests never touch the developer's own cluster, store or cloud account.
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "XMR_API_KEY", "XMR_WRITE_KEY", "AWS_PROFILE"):
    os.environ.pop(name, None)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 - or a busy machine starves Ray's workers
os.environ["PATH"] += os.pathsep + str(Path(__file__).parents[1] / ".tools" / "bin")
environment.configure()
# A background job ignores SIGINT, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("xmr", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("xmr")


@pytest.fixture(scope="session", autouse=True)
def session_home(tmp_path_factory):
    """The workspace of fixtures that outlive one test."""
    os.environ["XMR_HOME"] = str(tmp_path_factory.mktemp("home"))
    return Path(os.environ["XMR_HOME"])


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty workspace for one test."""
    monkeypatch.setenv("XMR_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def data():
    """The directory of real public data."""
    directory = os.environ.get("XMR_TEST_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("XMR_TEST_DATA does not name a directory of real test data")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def ray_cluster(session_home):
    """One local cluster for all tests, since starting one takes seconds."""
    from xmr.pipelines import runtime

    with runtime.connect_to_ray():
        yield


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The environment that reaches a real S3 server with the bucket `xmr`."""
    with servers.start_s3_server(tmp_path_factory.mktemp("s3")) as environment:
        yield environment


@pytest.fixture
def s3_home(s3, tmp_path, monkeypatch):
    """An empty workspace on S3, for this process and those it starts. The shared cluster lacks the keys."""
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    for name, value in (s3 | {"XMR_HOME": f"s3://{servers.BUCKET}/{uuid.uuid4().hex}"}).items():
        monkeypatch.setenv(name, value)
    return os.environ["XMR_HOME"]


@pytest.fixture
def skip_report(monkeypatch):
    """Makes each release in this process two seconds quicker."""
    monkeypatch.setattr("xmr.evaluation.report.page.render_report", lambda *arguments, **options: "")
    monkeypatch.setattr("xmr.pipelines.testing._evaluate_control", lambda *arguments: None)
