"""A catalogue with only texts, from its file to searches and judged queries, with real encoders."""

import itertools

import pytest

import xmr
from tests.commands import run_command
from xmr import tracking
from xmr.cli.evaluate import describe_evaluation
from xmr.cli.search import describe_response

TOOLS = ("claw hammer", "cordless drill", "garden hose", "step ladder", "paint brush", "light bulb")
BRANDS = ("Alder", "Birch", "Cedar", "Damson", "Elder")
PRODUCTS = list(enumerate(itertools.product(TOOLS, BRANDS)))

pytestmark = pytest.mark.usefixtures("skip_report")


@pytest.fixture(scope="module")
def queries(tmp_path_factory, ray_cluster):
    """Trains `tools`, and returns a queries file for it."""
    directory = tmp_path_factory.mktemp("tools")
    rows = [f'T-{n},{brand} {tool},{brand},"{n + 1},000.00"' for n, (tool, brand) in PRODUCTS]
    (directory / "tools.csv").write_text("\n".join(["sku,title,brand,price", *rows]))
    xmr.run_pipeline(directory / "tools.csv", encoders="light", metadata="all")
    rows = [f"{brand} {tool.split()[1]},T-{n},brand" for n, (tool, brand) in PRODUCTS]
    rows += [f"ladderr,T-{n},typo" for n, (tool, _) in PRODUCTS if tool == "step ladder"]
    (directory / "queries.csv").write_text("\n".join(["query,id,query_type", *rows, "wedding cake,,absent"]))
    return directory / "queries.csv"


def test_the_command_searches_with_every_field(queries):
    response = run_command(
        *("search", "tools/1", "--text", "something to water my plants", "--k", 2, "--explain"),
        *("--filter", '{"price": {"$gt": 12000}}', "--facet", "brand", "--group-by", "brand"),
        *("--negative-text", "Cedar", "--offset", 0, "--min-relevance", 0),
    )
    assert {result["text"] for result in response["results"]} == {"Damson garden hose", "Elder garden hose"}
    assert response["facets"]["brand"] == {"Cedar": 4, "Damson": 4, "Elder": 4, "Alder": 3, "Birch": 3}
    assert "brand: Cedar 4" in describe_response(response)
    assert "No item matches" in describe_response(run_command("search", "tools/1", "--text", "wedding cake"))


def test_evaluate_reports_each_query_type_beside_the_baselines(queries):
    result = run_command("evaluate", "tools/1", "--queries", queries)
    assert result["test"] is None  # there are no pairs to report mAP on
    by_type = result["queries"]["by_query_type"]
    assert (by_type["brand"]["recall@1"], by_type["brand"]["count"]) == (1, 30)
    assert (by_type["typo"]["ndcg@10"], by_type["typo"]["baselines"]["keyword"]["ndcg@10"]) == (1, 0)
    assert by_type["absent"]["has_match"] == {"answerable": None, "unanswerable": 0}
    assert "so small" in describe_evaluation(result)


def test_judged_queries_choose_the_champion(queries):
    result = xmr.train_model("tools", queries=queries)
    assert result["champion"]
    assert "on the judged queries" in result["verdict"]
    assert "train with --queries too" in xmr.train_model("tools")["verdict"]
    assert tracking.resolve_version("tools").version == result["version"]


def test_judged_queries_give_a_sweeps_scores(queries):
    result = xmr.tune_model("tools", name="tuned", trials=1, queries=queries)
    assert f"nDCG@10 {result['trials'][0]['score']:.3f}" in result["search_summary"][0]
    assert result["trials"][0]["score"] > 0.9
