"""Searches of whole items."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.search import shop
from tests.search.shop import list_ids, make_row, open_retriever
from xmr.core.errors import UserError
from xmr.search import ranking
from xmr.search.segment import Segment

PRODUCTS = shop.make_products()


@pytest.fixture(scope="module")
def retriever():
    return open_retriever(PRODUCTS)


def describe_results(response):
    return {(shop.COLOURS[r["metadata"]["shade"]], *r["labels"]) for r in response["results"]}


def test_a_query_matches_an_items_words_and_image_together(retriever):
    for item_id in ("p0", "p1", "p2", "p3"):
        item = retriever.get_item(item_id)
        colour, brand = shop.COLOURS[item["metadata"]["shade"]], item["metadata"]["brand"]
        response = retriever.search(f"{brand} {colour} {item['labels'][0]}", k=1)
        assert describe_results(response) == {(colour, *item["labels"])}
        assert response["results"][0]["metadata"]["brand"] == brand
    assert describe_results(retriever.search("crimson rucksack", k=3)) == {("red", "backpack")}


def test_an_image_query_matches_items_that_have_only_a_text():
    rows = [*PRODUCTS, make_row("unpictured", "purple umbrella")]
    response = open_retriever(rows).search(features=shop.encode_text("purple umbrella"), modality="image")
    assert (list_ids(response)[0], response["results"][0]["image_url"]) == ("unpictured", None)


def test_an_item_scores_as_its_best_image_and_is_listed_once():
    rows = [*PRODUCTS, make_row("two views", shows=["plain box", "purple umbrella"])]
    ids = list_ids(open_retriever(rows).search("purple umbrella", k=1000))
    assert (ids[0], len(ids), len(set(ids))) == ("two views", len(rows), len(rows))


def test_a_modality_that_an_item_lacks_never_returns_it():
    retriever = open_retriever([make_row("words", "red shirt"), make_row("photo", shows=["red shirt"])])
    assert list_ids(retriever.search("red shirt", target="image")) == ["photo"]
    assert list_ids(retriever.search("red shirt", target="text")) == ["words"]
    with pytest.raises(UserError, match="has no image"):
        retriever.search(id="words", modality="image")


@settings(max_examples=10)
@given(st.integers(0, 2**16))
def test_results_do_not_depend_on_the_history_of_writes(seed):
    rng = np.random.default_rng(seed)
    replacements = shop.make_products(80, seed=1)
    expected = {row["id"]: row for row in PRODUCTS[:40]}
    gallery = shop.build_gallery(list(expected.values()))
    for _ in range(4):
        removed = [f"p{number}" for number in rng.choice(80, 6)]
        added = [replacements[number] for number in rng.choice(80, rng.integers(1, 40), replace=False)]
        gallery = gallery.apply_changes(removed, Segment.build(shop.MODEL, shop.build_table(added)))
        expected = {i: row for i, row in expected.items() if i not in removed} | {r["id"]: r for r in added}
    options = {"k": 100, "facets": ["brand", "labels"], "filter": {"price": {"$gt": 5}}}
    written, fresh = (
        open_retriever(each).search("birch blue jackt", **options)
        for each in (gallery, list(expected.values()))
    )
    scores, expected_scores = ({r["id"]: r["score"] for r in each["results"]} for each in (written, fresh))
    assert scores == pytest.approx(expected_scores, abs=1e-3)
    assert written["facets"] == fresh["facets"]


@pytest.mark.parametrize("options", [{}, {"group_by": "price"}, {"target": "image"}])
def test_pages_neither_repeat_nor_skip_an_item_across_tiers(retriever, monkeypatch, options):
    expected = list_ids(retriever.search("green wallet", k=1000, **options))
    monkeypatch.setattr(ranking, "TIER_SIZES", (10, 30))
    pages = [retriever.search("green wallet", k=7, offset=start, **options) for start in range(0, 250, 7)]
    assert [item_id for page in pages for item_id in list_ids(page)] == expected


def test_ids_break_ties():
    retriever = open_retriever([make_row(item_id, "red shirt") for item_id in "cabed"])
    assert [list_ids(retriever.search("shirt", k=1, offset=n))[0] for n in range(5)] == list("abcde")


def test_grouping_keeps_the_best_item_of_each_value(retriever):
    best = {}
    for result in retriever.search("sandals", k=1000)["results"]:
        best.setdefault(result["metadata"]["brand"], result["id"])
    assert list_ids(retriever.search("sandals", group_by="brand")) == list(best.values())


def test_a_negative_text_moves_its_matches_down(retriever):
    def count_red(**options):
        results = retriever.search("shirt", k=25, **options)["results"]
        assert all(result["labels"] == ["shirt"] for result in results)
        return sum(result["metadata"]["shade"] == shop.COLOURS.index("red") for result in results)

    assert count_red() > count_red(negative_text="red") == 0


@pytest.mark.parametrize("options", [{}, {"negative_text": "black"}, {"target": "text"}])
def test_the_explanation_adds_up_to_the_score(retriever, options):
    for result in retriever.search("alder watch", explain=True, **options)["results"]:
        assert sum(result["explanation"].values()) == pytest.approx(result["score"], abs=1e-4)
    assert set(retriever.search("watch", explain=True)["results"][0]["explanation"]) == {
        "image",
        "text",
        "keywords",
    }


def test_min_relevance_cuts_the_list_and_its_facets(retriever):
    everything = retriever.search("jacket", k=1000)["results"]
    relevances = [result["relevance"] for result in everything]
    assert relevances == sorted(relevances, reverse=True)
    response = retriever.search("jacket", k=1000, min_relevance=0.5, facets="labels")
    assert response["results"] == [result for result in everything if result["relevance"] >= 0.5]
    assert response["facets"] == {"labels": {"jacket": sum(r["labels"] == ["jacket"] for r in PRODUCTS)}}


def test_an_empty_selection_has_no_match(retriever):
    emptied = open_retriever(retriever.gallery.apply_changes([row["id"] for row in PRODUCTS]))
    for response in (emptied.search("shirt"), retriever.search("shirt", filter={"price": {"$lt": 0}})):
        assert (response["results"], response["has_match"]) == ([], False)


@pytest.mark.parametrize("text", ["?!", "the", "\x00", "'; DROP TABLE items", "\ud7ff" * 50, "a " * 9000])
def test_any_text_gives_finite_scores(retriever, text):
    results = retriever.search(text)["results"]
    assert len(results) == 10
    assert np.isfinite([(result["score"], result["relevance"]) for result in results]).all()
