import functools
import operator
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.search import shop
from tests.search.shop import list_ids, make_row, open_retriever
from xmr.core.errors import TooLarge, UserError
from xmr.search import filters

FIELDS = [
    {"price": n % 7, "sizes": ["S", "M", "L"][: n % 4], "labels": ["sale"] * (n % 2)}
    | ({"brand": shop.BRANDS[n % 4]} if n % 5 else {})
    for n in range(70)
]
RANGES = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def build_conditions(name, values):
    operands = {"$eq": values, "$ne": values, "$in": st.lists(values, max_size=3)}
    operands |= {"$nin": st.lists(values, max_size=3), "$exists": st.booleans()}
    operands |= dict.fromkeys(RANGES if name == "price" else (), values)
    return st.one_of(
        st.fixed_dictionaries({name: values}),
        *(st.fixed_dictionaries({name: st.fixed_dictionaries({k: v})}) for k, v in operands.items()),
    )


FILTERS = st.recursive(
    build_conditions("price", st.integers(-1, 7))
    | build_conditions("sizes", st.sampled_from(["S", "L", "XL"]))
    | build_conditions("brand", st.sampled_from(shop.BRANDS))
    | build_conditions("labels", st.just("sale")),
    lambda inner: st.dictionaries(
        st.sampled_from(["$and", "$or"]), st.lists(inner, min_size=1, max_size=3), min_size=1
    ),
    max_leaves=6,
)


def passes_filter(fields, conditions):
    """The obvious reference."""

    def passes(name, operand):
        if name in ("$and", "$or"):
            return (all if name == "$and" else any)(passes_filter(fields, each) for each in operand)
        [(symbol, bound)] = operand.items() if isinstance(operand, dict) else [("$eq", operand)]
        values = value if isinstance(value := fields.get(name, []), list) else [value]
        if symbol in RANGES:
            return any(RANGES[symbol](value, bound) for value in values)
        if symbol == "$exists":
            return bool(values) == bound
        found = any(value in (bound if isinstance(bound, list) else [bound]) for value in values)
        return found == (symbol in ("$eq", "$in"))

    return all(passes(name, operand) for name, operand in conditions.items())


@pytest.fixture(scope="module")
def retriever():
    return open_retriever([make_row(str(n), f"item style{n}", **each) for n, each in enumerate(FIELDS)])


@given(FILTERS, st.integers(1, 80))
def test_a_filter_returns_the_best_k_that_pass_and_counts_all_of_them(retriever, conditions, k):
    passing = [
        i for i in list_ids(retriever.search("item", k=70)) if passes_filter(FIELDS[int(i)], conditions)
    ]
    response = retriever.search("item", k=k, filter=conditions, facets=["sizes"])
    assert list_ids(response) == passing[:k]
    assert response["facets"]["sizes"] == Counter(size for i in passing for size in FIELDS[int(i)]["sizes"])


def select_values(values, condition):
    retriever = open_retriever([make_row(str(n), "item", value=value) for n, value in enumerate(values)])
    return [values[int(i)] for i in sorted(list_ids(retriever.search("item", filter={"value": condition})))]


@pytest.mark.parametrize(
    "values",
    [
        ["999.50", "1,200.00"],
        ["999,50", "1.200,00"],
        ["999,50", "1 200,00"],
        ["999,50 €", "1\u202f200,00\u00a0€"],
        ["$999", "$1200"],
        ["CHF 999.-", "CHF 1'200.-"],
        ["999.00 USD", "1200.00 USD"],
        ["9.99", "1,200"],  # the other value settles the convention
        ["9,99", "1.200"],
        ["1,200.00", "1.200,00", "$1200"],
        ["-$5", "N/A", 999, 1200],
    ],
)
def test_a_price_compares_as_a_number(values):
    expected = [value for value in values if "200" in str(value)]
    assert select_values(values, {"$gte": 1000}) == select_values(values, 1200) == expected


@pytest.mark.parametrize(
    "values",
    [
        ["2023-12-25", "2024-03-04"],
        ["12/25/2023", "3/4/2024"],
        ["25/12/2023", "4/3/2024"],
        ["1.2.2023", "4.3.2024"],
        ["25 Dec 2023", "March 4, 2024"],
        ["2023-12-25T10:00:00Z", "2024-03-04 01:00:00+01:00"],
    ],
)
def test_a_date_compares_as_a_date(values):
    assert select_values(values, {"$gt": "2024-01-01"}) == select_values(values, "2024-03-04") == values[1:]


@pytest.mark.parametrize(
    ("values", "condition", "cause"),
    [
        (["1,200", "999"], {"$gt": 5}, "ambiguous: '1,200'"),
        (["1,200", "9.99", "9,99"], {"$gt": 5}, "ambiguous: '1,200'"),
        (["3/4/2024", "5/6/2024"], {"$gt": "2024-01-01"}, "ambiguous: '3/4/2024'"),
        (["small", "large", "9"], {"$gt": 5}, "holds string values"),
        ([1, 2], {"$gt": "1,200"}, "not an unambiguous number"),
        ([1, 2], {"$gt": "large"}, "not an unambiguous number"),
        ([1, 2], {"$regex": "1"}, "not one of"),
        ([1, 2], {"$in": 1}, "take a list"),
        ([1, 2], None, "must be a string"),
    ],
)
def test_an_unclear_comparison_is_refused_with_its_cause(values, condition, cause):
    with pytest.raises(UserError, match=cause):
        select_values(values, condition)


def test_strings_match_as_text_in_any_case_and_flags_as_booleans():
    assert select_values(["007", "7"], "7") == ["7"]
    assert select_values(["Navy  Blue", "navy"], "navy blue") == ["Navy  Blue"]
    assert select_values(["TRUE", "no", True], True) == ["TRUE", True]


def test_an_unknown_field_suggests_the_nearest(retriever):
    for options in ({"filter": {"prise": 1}}, {"facets": ["prise"]}, {"group_by": "prise"}):
        with pytest.raises(UserError, match="Did you mean 'price'"):
            retriever.search("item", **options)


def nest_filter(depth):
    return functools.reduce(lambda inner, _: {"$and": [inner]}, range(depth), {"price": 1})


@pytest.mark.parametrize(
    ("create_filter", "limit"),
    [
        (nest_filter, filters.MAX_DEPTH),
        (lambda count: {"$or": [{"price": 1}] * count}, filters.MAX_CONDITIONS),
        (lambda count: {"price": {"$in": [1] * count}}, filters.MAX_VALUES),
    ],
)
def test_a_filter_past_a_limit_is_refused(retriever, create_filter, limit):
    assert len(retriever.search("item", filter=create_filter(limit))["results"]) == 10
    with pytest.raises(TooLarge):
        retriever.search("item", filter=create_filter(limit + 1))
