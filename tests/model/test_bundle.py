import os

import pytest

from tests.samples import publish_arrays
from tests.search.models import fit_ridge_model
from xmr.core import checksums, workspace
from xmr.core.errors import NotFound, UserError
from xmr.core.storage import Location
from xmr.model.bundle import Bundle, write_bundle


@pytest.fixture
def dataset(home):
    return publish_arrays("toy")


def write_toy_bundle(dataset, key="a"):
    directory = workspace.get_bundle_directory("toy", key)
    return write_bundle(directory, fit_ridge_model(dataset), dataset.manifest.encoders, {"seed": 3}).directory


def test_a_bundle_needs_no_dataset_and_can_be_moved(dataset):
    directory, features = write_toy_bundle(dataset), dataset.read("test").image
    expected = fit_ridge_model(dataset).project(features, "image").spaces["item"]
    directory.copy_to(moved := workspace.get_home() / "elsewhere")
    directory.delete()
    dataset.directory.delete()
    bundle = Bundle.open(moved)
    assert bundle.manifest.info == {"seed": 3}
    assert bundle.model.project(features, "image").spaces["item"] == pytest.approx(expected, abs=1e-6)


def test_a_bundle_is_never_overwritten(dataset):
    write_toy_bundle(dataset)
    with pytest.raises(FileExistsError):
        write_toy_bundle(dataset)


def test_an_interrupted_bundle_does_not_open_and_can_be_written_again(dataset, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Location, "write_json", raise_disk_full)
        write_toy_bundle(dataset)
    with pytest.raises(NotFound, match="no complete model bundle"):
        Bundle.open(workspace.get_bundle_directory("toy", "a"))
    assert Bundle.open(write_toy_bundle(dataset)).model.label_names == dataset.manifest.label_names


@pytest.mark.parametrize("name", ["manifest.json", "model.json", "model.safetensors"])
def test_a_truncated_file_is_refused(dataset, name):
    directory = write_toy_bundle(dataset)
    os.truncate((directory / name).path, 100)
    with pytest.raises(UserError, match="is damaged"):
        Bundle.open(directory)


def test_a_changed_last_byte_is_refused_in_a_file_of_many_blocks(dataset, monkeypatch):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 1000)
    file = workspace.get_bundle_directory("toy", "a") / "encoder" / "weights"
    file.write_bytes(bytes(100_001))
    Bundle.open(directory := write_toy_bundle(dataset))
    file.write_bytes(bytes(100_000) + b"\1")
    with pytest.raises(UserError, match="encoder/weights does not match its checksum"):
        Bundle.open(directory)
