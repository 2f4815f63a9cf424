import math

import pytest

from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data.sources.judged_queries import read_judged_queries


def read_gains(tmp_path, content, name="queries.csv", encoding="utf-8"):
    (tmp_path / name).write_text(content, encoding)
    return {query.text: query.gains for query in read_judged_queries(Location.of(tmp_path / name))}


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("query,id,relevance\nred  hat,007,1.5\nred hat,8,0\nred hat,007,1\nsofa,,\n", {}),
        ("Query;ID;Relevance\r\nred hat;007;1,5\r\nsofa;8;0\r\n", {"encoding": "utf-8-sig"}),
        (
            '{"query": "red hat", "id": "007", "relevance": 1.5}\n{"query": "sofa", "id": null}\n',
            {"name": "queries.jsonl"},
        ),
    ],
)
def test_every_form_gives_the_same_gains(tmp_path, content, options):
    assert read_gains(tmp_path, content, **options) == {"red hat": {"007": 1.5}, "sofa": {}}


def test_clicks_add_up_and_count_by_their_logarithm(tmp_path):
    gains = read_gains(tmp_path, 'query,id,clicks\nhat,a,1\nhat,a,2\nhat,b,"1,023"\n')
    assert gains == {"hat": {"a": math.log2(4), "b": math.log2(1024)}}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("search,sku\nhat,a\n", "needs the columns `id`.*'search'"),
        ("query,id,relevance\nhat,a,good\n", "Line 2 .*'good' is not a number"),
        ("query,id,relevance\nhat,a,-1\n", "at least 0"),
        ("query,id\nhat,a\n,b\n", "Line 3 .*needs a `query`"),
        ("query,id,clicks\nhat,a,3\nTotal,,3\n", "Line 3 .*no `id`"),
        ("query,id\nhat,\n", "No query"),
        ("query_image,id\nmissing.jpg,a\n", "missing.jpg"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, content, cause):
    with pytest.raises(UserError, match=cause):
        read_gains(tmp_path, content)
