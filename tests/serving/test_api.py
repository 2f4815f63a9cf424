import base64
import io
import json

import numpy as np
import openai
import pytest
from click.testing import CliRunner
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import xmr
from tests.search.models import draw_shape
from tests.serving.server import encode_drawing, get_error_message
from xmr.cli.app import xmr as command_line


def test_a_text_finds_its_image_and_then_items_that_share_a_label(server):
    response = server.http.post("/search", json={"text": "a red circle", "k": 6, "target": "image"}).json()
    first, *rest = response["results"]
    assert (response["model"], response["version"]) == ("shapes", 1)
    assert first | {"score": 0, "relevance": 0} == {
        "relevance": 0,
        "id": "shapes/red circle",
        "score": 0,
        "text": "a red circle",
        "labels": ["circle", "red"],
        "image_url": "/items/shapes%2Fred%20circle/image",
        "metadata": {"price": "2"},
    }
    assert all({"red", "circle"} & set(result["labels"]) for result in rest)
    assert {each["label"] for each in response["query_labels"][:2]} == {"red", "circle"}
    thumbnail = Image.open(io.BytesIO(server.http.get(first["image_url"]).content))
    assert thumbnail.getpixel((48, 48)) == pytest.approx((255, 0, 0), abs=8)


def test_every_way_to_send_an_image_gives_the_same_distinct_items(server):
    expected = server.search_ids(image=encode_drawing("blue"), k=12)
    assert (expected[0], len(set(expected))) == ("shapes/blue square", 12)
    assert server.search_ids(image=f"data:image/png;base64,{encode_drawing('blue')}", k=12) == expected
    assert server.search_ids(image=base64.encodebytes(draw_shape("blue")).decode(), k=12) == expected
    upload = server.http.post("/search", files={"image": draw_shape("blue")}, data={"k": 12})
    assert [result["id"] for result in upload.json()["results"]] == expected


def test_the_text_shown_is_the_one_that_matched(server):
    query = {"text": "the square is painted green", "target": "text", "focus": 1, "k": 1}
    assert server.http.post("/search", json=query).json()["results"][0]["text"] == query["text"]


def test_a_text_with_an_image_scores_the_mean_of_both(server):
    def get_scores(**query):
        response = server.http.post("/search", json=query | {"target": "image", "focus": 0, "k": 12}).json()
        return {result["id"]: result["score"] for result in response["results"]}

    text, image = get_scores(text="a red circle"), get_scores(image=encode_drawing("blue"))
    expected = {id_: (text[id_] + image[id_]) / 2 for id_ in text}
    assert get_scores(text="a red circle", image=encode_drawing("blue")) == pytest.approx(expected, abs=1e-4)


def test_python_the_command_line_and_http_agree(server, tmp_path):
    (file := tmp_path / "query.png").write_bytes(draw_shape("orange", "triangle"))
    retriever = xmr.load("shapes")

    def run_search_command(*options):
        result = CliRunner().invoke(
            command_line, ["search", "shapes", "--json", *options], catch_exceptions=False
        )
        return json.loads(result.stdout)

    expected = retriever.search("something green", k=2, focus=0.2, labels=["circle"])
    assert (
        run_search_command("--text", "something green", "--k", "2", "--focus", "0.2", "--label", "circle")
        == expected
    )
    assert server.http.get("/search?text=something+green&k=2&focus=0.2&labels=circle").json() == expected
    expected = server.http.post("/search", files={"image": file.read_bytes()}).json()
    assert run_search_command("--image", str(file)) == expected
    assert retriever.search(image=Image.open(file)) == expected


def test_the_openai_client_gets_vectors_whose_products_are_the_scores(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        texts = ["a red circle", *(f"a blue square {n}" for n in range(40))]
        packed = client.embeddings.create(model="shapes", input=texts, extra_body={"space": "item"})
        plain = client.embeddings.create(model="shapes", input=texts[0], encoding_format="float")
        image = client.embeddings.create(
            model="shapes",
            input=[encode_drawing("red", "circle")],
            extra_body={"modality": "image", "space": "item"},
        )
        with pytest.raises(openai.UnprocessableEntityError, match="Invalid input"):
            client.embeddings.create(model="shapes", input=[[1, 2, 3]])
    retriever = server.service.model.retriever
    assert [each.index for each in packed.data] == list(range(41))
    assert [each.embedding for each in packed.data] == pytest.approx(
        retriever.embed_texts(texts, "item"), abs=1e-5
    )
    assert plain.data[0].embedding == pytest.approx(retriever.embed_texts(texts[:1])[0], abs=1e-5)
    best = retriever.search(texts[0], target="image", focus=1)["results"][0]["score"]
    assert np.dot(packed.data[0].embedding, image.data[0].embedding) == pytest.approx(best, abs=1e-3)


@pytest.mark.parametrize(
    ("path", "body", "status", "expected_message"),
    [
        ("/search", b"{", 422, "Invalid JSON"),
        ("/search", b"[" * 100_000, 422, "Invalid JSON"),
        ("/search", b'{"text": "\\ud800"}', 422, "Invalid JSON"),
        ("/search", {}, 400, "Search by a text"),
        ("/search", {"query": "red"}, 422, "Invalid query"),
        ("/search", {"text": "x" * 20_001}, 422, "at most 20000 characters"),
        ("/search", {"text": "red", "k": 1001}, 422, "Invalid k"),
        ("/search", {"text": "red", "labels": ["purple"]}, 400, "No item has the label 'purple'"),
        ("/search", {"id": "nobody"}, 404, "no item 'nobody'"),
        ("/search", {"image": "http://127.0.0.1/red.png"}, 400, "fetches no URL"),
        ("/search", {"image": "/tmp/red.png"}, 400, "opens no path"),
        ("/search", {"image": "bm90IGFuIGltYWdl"}, 400, "not an image"),
        ("/v1/embeddings", {"input": ["x"] * 257}, 422, "at most 256"),
        ("/v1/embeddings", {"input": ""}, 422, "Invalid input"),
        ("/v1/embeddings", {"input": "x", "dimensions": 3}, 400, "have 8 dimensions"),
        ("/nowhere", {}, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_returns_its_error_as_json(server, path, body, status, expected_message):
    content = body if isinstance(body, bytes) else json.dumps(body)
    assert expected_message in get_error_message(server.http.post(path, content=content), status)


def test_odd_images_behave_as_queries(server, data):
    for file in sorted((data / "odd_images").iterdir()):
        if file.name.startswith(("bad", "valid")):
            response = server.http.post("/search", files={"image": file.read_bytes()})
            assert response.status_code in ((400, 413) if file.name.startswith("bad") else (200,)), file.name


def test_an_item_can_be_added_replaced_and_removed(writable_server):
    http, path = writable_server.http, "/items/new%2F%C3%A9%2550%2Fimage"
    body = {"image": encode_drawing("purple"), "text": "a purple square", "metadata": {"stock": [1, None]}}
    assert http.put(path, json=body).json() == {"id": "new/é%50/image", "items": 13}
    item = http.get(path).json()
    assert (item["texts"], item["labels"], item["metadata"]) == (
        ["a purple square"],
        [],
        {"stock": [1, None]},
    )
    assert (
        writable_server.search_ids(image=encode_drawing("purple"), target="image", focus=1)[0]
        == "new/é%50/image"
    )
    first = http.get(item["image_url"])
    cached = {"If-None-Match": first.headers["etag"]}
    assert http.get(item["image_url"], headers=cached).status_code == 304

    form = {"text": ["black", "a dark disc"], "labels": ["dark"], "metadata": '{"stock": 0}'}
    assert http.put(path, files={"image": draw_shape("black", "circle")}, data=form).json()["items"] == 13
    assert writable_server.search_ids(text="anything", labels=["dark"]) == ["new/é%50/image"]
    assert http.get(item["image_url"], headers=cached).content not in (b"", first.content)

    assert http.delete(path).json()["items"] == 12
    assert {
        http.get(path).status_code,
        http.delete(path).status_code,
        http.get(item["image_url"]).status_code,
    } == {404}
    assert "needs an image, a text or features" in get_error_message(http.put(path, json={}), 400)


def test_an_item_may_have_several_images_no_image_or_no_text(writable_server):
    http = writable_server.http
    assert http.put(
        "/items/json", json={"image": [encode_drawing("purple"), encode_drawing("black")]}
    ).is_success
    uploads = [("image", draw_shape(colour, "circle")) for colour in ("yellow", "brown")]
    assert http.put("/items/form", files=uploads).is_success
    assert http.put("/items/text", json={"text": "a woollen scarf"}).json()["items"] == 15
    assert writable_server.search_ids(image=encode_drawing("black"), target="image", focus=1)[0] == "json"
    assert (
        writable_server.search_ids(image=encode_drawing("brown", "circle"), target="image", focus=1)[0]
        == "form"
    )
    assert http.get("/items/form").json()["text"] is None
    first = writable_server.search(text="woollen scarf")["results"][0]
    assert (first["id"], first["image_url"]) == ("text", None)
    assert "has no image" in get_error_message(http.get("/items/text/image"), 404)
    assert "one image, not 2" in get_error_message(http.post("/search", files=uploads), 400)

    for body, expected_status, expected_message in (
        ({"image": ["AAAA"] * 257}, 422, "at most 256"),
        ({"text": "x" * 100_001}, 422, "at most 100000 characters"),
        ({"text": "x", "metadata": {"x": "x" * 70_000}}, 422, "the limit is 65,536"),
        ({"image": [encode_drawing("red"), "AAAA"]}, 400, "not an image"),
    ):
        assert expected_message in get_error_message(http.put("/items/bad", json=body), expected_status)
    assert writable_server.get_info()["items"] == 15


def test_json_a_form_and_a_query_string_take_the_same_search_fields(shop_server):
    query = {
        "text": "wollen scarf",
        "negative_text": "number 40",
        "filter": {"price": {"$gte": 1000}, "brand": {"$in": ["Acme", "Birch"]}},
        "facets": ["brand", "labels"],
        "offset": 1,
        "group_by": "brand",
        "min_relevance": 0,
        "explain": True,
    }
    response = shop_server.search(**query)
    assert response == shop_server.service.model.retriever.search(**query)
    assert response["facets"] == {"brand": {"Birch": 13, "Acme": 12}, "labels": {"scarves": 25}}
    assert (response["corrected_text"], len(response["results"])) == ("woollen scarf", 1)
    assert sum(response["results"][0]["explanation"].values()) == pytest.approx(
        response["results"][0]["score"], abs=1e-3
    )
    fields = query | {"filter": json.dumps(query["filter"])}
    assert shop_server.http.get("/search", params=fields).json() == response
    form = [(name, (None, str(value))) for name, values in fields.items() for value in np.ravel(values)]
    assert shop_server.http.post("/search", files=form).json() == response
    sample = shop_server.http.get(
        "/sample", params={"filter": fields["filter"], "facets": "brand", "k": 99}
    ).json()
    assert (len(sample["results"]), sample["facets"]) == (25, {"brand": response["facets"]["brand"]})
    assert shop_server.get_info()["fields"]["brand"] == {"type": "string", "value_count": 3}


@pytest.mark.parametrize(
    ("parameters", "expected_message"),
    [("filter=brand", "must be JSON"), ("filter={}&filter={}", "given 2 times"), ("facets=size", "size")],
)
def test_a_bad_query_string_returns_400(server, parameters, expected_message):
    assert expected_message in get_error_message(server.http.get(f"/search?text=red&{parameters}"), 400)


def test_the_image_route_reads_no_file_that_an_id_names(server, tmp_path):
    (file := tmp_path / "private.png").write_bytes(draw_shape("red"))
    for id_ in (str(file), "../manifest.json"):
        assert "There is no item" in get_error_message(
            server.http.get(f"/items/{id_.replace('/', '%2F')}/image"), 404
        )


def test_metrics_count_requests_by_route(writable_server):
    writable_server.search_ids(text="red")
    writable_server.http.get("/items/nobody")
    families = text_string_to_metric_families(writable_server.http.get("/metrics").text)
    values = {
        (sample.name, sample.labels.get("route"), sample.labels.get("status")): sample.value
        for family in families
        for sample in family.samples
    }
    assert values["xmr_requests_total", "/search", "200"] == 1
    assert values["xmr_requests_total", "/items/{id}", "404"] == 1
    assert values["xmr_items", None, None] == 12
