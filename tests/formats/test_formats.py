"""What any release stored opens in this one, whole and with the same rankings."""

import json
import shutil
from pathlib import Path

import pytest

from tests.formats.make import open_retriever
from xmr.core import workspace
from xmr.core.errors import UserError
from xmr.data.dataset import Dataset
from xmr.model import pair_metrics
from xmr.pipelines.provenance import Provenance
from xmr.training.result import TrainingResult


@pytest.fixture(params=range(1, workspace.FORMAT_VERSION + 1))
def expected(request, home):
    shutil.copytree(Path(__file__).parent / str(request.param), home)
    return json.loads((home / "expected.json").read_text())


def test_the_same_items_are_served_in_the_same_order(expected):
    retriever = open_retriever()
    assert len(retriever.gallery) == 24 + 6 - 1
    assert retriever.get_thumbnail("large-red-triangle").startswith(b"\xff\xd8")
    for query, response in expected["searches"]:
        results = retriever.search(**{"target": "image"} | query)["results"]  # the default in 0.1.0
        for result, stored in zip(results, response["results"], strict=True):
            assert result["score"] == pytest.approx(stored["score"], abs=1e-3)
            assert all(result[key] == stored[key] for key in ("id", "text", "labels", "metadata"))


def test_the_dataset_gives_the_same_metrics(expected):
    bundle = open_retriever().index.bundle
    dataset = Dataset.open("shapes")
    assert Provenance.of(bundle).open_dataset() == dataset
    assert TrainingResult.load(bundle.directory).history
    for ranking, metrics in pair_metrics.evaluate_rankings(bundle.model, dataset.read("test")).items():
        assert metrics == pytest.approx(expected["test"][ranking])


def test_a_newer_format_is_refused(expected, home):
    for manifest in home.rglob("manifest.json"):
        manifest.write_text(json.dumps({"format_version": workspace.FORMAT_VERSION + 1}))
    for open_stored in (open_retriever, lambda: Dataset.open("shapes")):
        with pytest.raises(UserError, match="Upgrade xmr"):
            open_stored()
