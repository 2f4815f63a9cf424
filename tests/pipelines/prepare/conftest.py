import pytest

from tests.data.sources.reading import format_csv, make_image, write_file
from tests.data.stub_encoders import STUB_ENCODERS, load_stub_encoder
from xmr.pipelines import prepare
from xmr.pipelines.prepare import worker
from xmr.pipelines.prepare.worker import BatchEncoder


class Shop:
    """A catalogue whose rows a test changes between runs."""

    def __init__(self, directory):
        self.directory, self.rows = directory, {}

    def add(self, *numbers):
        for number in numbers:
            write_file(self.directory / f"{number}.png", make_image(number))
            self.rows[number] = [f"{number}.png", f"thing {number % 5}", f"kind {number % 3}"]

    def save(self):
        rows = [["id", "image", "text", "labels"], *([key, *row] for key, row in self.rows.items())]
        return str(write_file(self.directory / "items.csv", format_csv(rows)))


@pytest.fixture
def shop(tmp_path, home):
    shop = Shop(tmp_path / "shop")
    shop.add(*range(12))
    return shop


@pytest.fixture
def encoded(monkeypatch):
    """Each text and image name that this process has encoded."""
    contents, encode = [], BatchEncoder.__call__

    def record(encoder, batch):
        contents.extend(content.rpartition("/")[2] for content in batch["content"].to_pylist())
        return encode(encoder, batch)

    monkeypatch.setattr(BatchEncoder, "__call__", record)
    return contents


@pytest.fixture
def stub_encoders(monkeypatch):
    """Replaces the models. The list collects each chosen preset."""
    presets = []
    monkeypatch.setattr(
        prepare, "choose_encoders", lambda preset, *_: presets.append(preset) or STUB_ENCODERS
    )
    monkeypatch.setattr(worker, "load_encoder", load_stub_encoder)
    monkeypatch.setattr(prepare, "diagnose_texts", lambda *_: [])
    return presets
