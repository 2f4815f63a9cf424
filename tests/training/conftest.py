import pytest

from tests.samples import publish_arrays


@pytest.fixture
def dataset(home):
    return publish_arrays("sample")
