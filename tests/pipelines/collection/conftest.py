import shutil
import types

import pytest

from tests.data import stub_encoders
from tests.data.stub_encoders import STUB_ENCODERS, compute_vector, load_stub_encoder
from tests.pipelines.collection.catalogue import Catalogue
from xmr import tracking
from xmr.core import workspace
from xmr.encoders import registry
from xmr.pipelines import prepare


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """Creating MLflow's tables takes seconds, so each test copies this file."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XMR_HOME", str(directory := tmp_path_factory.mktemp("mlflow")))
        tracking.list_versions()
    return directory / "mlflow.db"


@pytest.fixture
def encoded_inputs(monkeypatch):
    """Replaces the encoders with stubs. The list collects what they encode."""
    inputs = []

    def record_input(content, model="text"):
        inputs.append(content)
        return compute_vector(content, model)

    def load_encoder(spec, modality, _compute):
        return load_stub_encoder(spec, modality)

    monkeypatch.setattr(stub_encoders, "compute_vector", record_input)
    for kinds in registry.KINDS.values():
        monkeypatch.setitem(kinds, "stub", types.SimpleNamespace(load_encoder=load_encoder))
    monkeypatch.setattr(prepare, "choose_encoders", lambda *_: STUB_ENCODERS)
    monkeypatch.setattr(prepare, "diagnose_texts", lambda *_: [])
    return inputs


@pytest.fixture
def catalogue(request, tmp_path, empty_database, encoded_inputs):
    """Twelve rows in an empty workspace. An indirect parameter may name the fixture `s3_home`."""
    request.getfixturevalue(getattr(request, "param", "home"))
    workspace.get_local_directory().mkdir(parents=True)
    shutil.copy(empty_database, workspace.get_local_directory())
    catalogue = Catalogue(tmp_path / "catalogue")
    catalogue.add_rows(*range(12))
    return catalogue
