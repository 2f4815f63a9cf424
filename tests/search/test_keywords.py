import bm25s
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.search import shop
from tests.search.shop import build_gallery, list_ids, make_row, open_retriever
from xmr.search.keywords import tokens
from xmr.search.keywords.spelling import correct_spelling
from xmr.search.signals.keywords import K1, B, KeywordScorer

WORDS = st.sampled_from(["oak", "elm", "fir", "yew", "ash", "box"])


def score_keywords(query, texts):
    gallery = build_gallery([make_row(f"#{number}#", text) for number, text in enumerate(texts)])
    scorer = KeywordScorer(query, gallery)
    return scorer.score_items(gallery.views[0].segment, np.arange(len(texts))), scorer


@given(st.lists(st.lists(WORDS, min_size=1, max_size=9), min_size=1, max_size=30), st.sets(WORDS, min_size=1))
def test_bm25_equals_that_of_bm25s(documents, query):
    reference = bm25s.BM25(k1=K1, b=B, method="lucene")
    reference.index(documents, show_progress=False)
    columns, scorer = score_keywords(" ".join(sorted(query)), [" ".join(words) for words in documents])
    expected = reference.get_scores(sorted(query))
    assert columns["bm25"] * sum(scorer.words.values()) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("18volt 18-Volt", ["18", "volt", "18", "volt"]),
        ("3/4in. x 1.5 m", ["3/4", "in", "x", "1.5", "m"]),
        ("1½ ¾", ["1", "1/2", "3/4"]),
        ("12,000 BTU", ["12000", "btu"]),
        ("Men\u2019s CAFÉ Straße", ["mens", "cafe", "strasse"]),
        ("\uff21\uff22\uff11", ["ab", "1"]),
    ],
)
def test_words_keep_digits_and_fractions(text, expected):
    assert tokens.split_words(text) == expected


@pytest.mark.parametrize(
    ("query", "matching", "other"),
    [
        ("running shoe", "shoes to run in", "shop"),
        ("tshirt", "T-Shirt", "skirt"),
        ("back pack", "backpack", "bag"),
        ("galv", "galvanized", "valve"),
        ("красные туфли", "красная туфля", "синяя куртка"),
        ("παπούτσια", "ΠΑΠΟΥΤΣΙ", "τσάντα"),
        ("الحذاء", "حذاء", "قميص"),
        ("जूते", "जूता", "कमीज़"),
        ("运动鞋", "男士运动鞋黑色", "女士手提包"),
        ("スニーカー", "白いスニーカーです", "赤い帽子"),
        ("운동화", "운동화를", "가방"),
        ("รองเท้า", "รองเท้าวิ่ง", "ผม"),
    ],
)
def test_every_word_matches_in_its_script(query, matching, other):
    assert score_keywords(query, [matching, other])[0]["all_words"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("query", "expected"),
    [("AB-120/X", "first"), ("ab120x", "first"), ("drill AB-120/Y", "second"), ("sku 77-a", "SKU_77A")],
)
def test_a_product_code_or_an_id_finds_exactly_its_item(query, expected):
    rows = [
        make_row("first", "cordless drill", mpn="AB-120/X"),
        make_row("second", "cordless drill AB120Y"),
        make_row("SKU_77A", "hammer"),
        make_row("decoy", "drill AB 120 X Y sku 77 a b"),
    ]
    assert list_ids(open_retriever([*shop.make_products(40), *rows]).search(query))[0] == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("blue wacth", "blue watch"),
        ("bakcpak", "bakcpak"),  # two edits in a short word
        ("refridgerater", "refrigerator"),
        ("watchcedar", "watch cedar"),
        ("match", "match"),  # a dictionary word
        ("Watches", "Watches"),  # an item has its stem
        ("watc4", "watc4"),
        ("wallat", "wallat"),  # its nearest word is a removed item's
    ],
)
def test_only_unknown_words_are_corrected(text, expected):
    texts = ("cedar watch", "blue backpack", "refrigerator", "wallet")
    gallery = build_gallery([make_row(text, text) for text in texts]).apply_changes(["wallet"])
    assert correct_spelling(text, gallery, "match".__eq__) == expected


def test_the_response_shows_a_correction():
    retriever = open_retriever(shop.make_products(40))
    response = retriever.search("jackte")
    assert (response["corrected_text"], response["results"][0]["labels"]) == ("jacket", ["jacket"])
    assert "corrected_text" not in retriever.search("jacket")
