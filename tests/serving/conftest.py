import uuid

import pytest

from tests.search.models import register_model, write_shapes
from tests.serving.server import start_server
from xmr.data.item import Item
from xmr.data.sources.options import SourceOptions
from xmr.pipelines.prepare import prepare


@pytest.fixture(scope="package")
def shapes(tmp_path_factory):
    """A dataset of twelve drawings, through real encoders."""
    catalogue_path = write_shapes(tmp_path_factory.mktemp("shapes"))
    return prepare(str(catalogue_path), "shapes", SourceOptions(metadata_columns="price"), encoders="light")


@pytest.fixture
def model(shapes):
    """The name of a model that this test alone modifies."""
    return register_model(shapes, f"m{uuid.uuid4().hex[:8]}").name


@pytest.fixture
def writable_server(model):
    with start_server(model) as server:
        yield server


@pytest.fixture(scope="package")
def server(shapes):
    """For tests that modify nothing."""
    with start_server(register_model(shapes, "shapes").name) as server:
        yield server


@pytest.fixture(scope="package")
def shop_server(shapes):
    """The twelve drawings, and 48 items with a text and fields but no image. Tests do not modify it."""
    items = [
        Item(
            id=f"scarf-{index:02}",
            texts=[f"woollen scarf number {index}"],
            labels=["scarves"],
            metadata={
                "brand": ("Acme", "Birch", "Cobalt")[index % 3],
                "price": f"${100 * index:,}.00",
                "added": f"2024-02-{1 + index // 2:02} 12:00",
            },
        )
        for index in range(48)
    ]
    with start_server(register_model(shapes, "shop").name) as server:
        server.service.model.index.put(items)
        yield server
