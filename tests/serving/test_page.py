import base64
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.search.models import MARKUP, draw_shape
from tests.serving.server import encode_drawing, start_server
from xmr.serving.access import ApiKeys

OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
DISPATCH_FILE_EVENT = """([type, content]) => {
  const files = new DataTransfer();
  files.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt(0))], "query.png"));
  dispatchEvent(type === "drop" ? new DragEvent(type, { dataTransfer: files })
                                : new ClipboardEvent(type, { clipboardData: files }));
}"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if (executable := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=OFFLINE_FLAGS)


@pytest.fixture
def page(browser):
    """Fails the test if a script raises, or if anything is loaded from another host."""
    page, errors = browser.new_page(), []
    page.on("pageerror", errors.append)
    page.on("request", lambda request: "//127.0.0.1:" in request.url or errors.append(request.url))
    yield page
    page.close()
    assert errors == []


def get_search_box(page):
    return page.get_by_role("searchbox", name="Search")


def submit_search(page, text):
    get_search_box(page).fill(text)
    get_search_box(page).press("Enter")


def expect_first_id(page, expected_id):
    expect(page.locator("[aria-busy=false] .card").first).to_have_attribute("data-id", expected_id)


def expect_card_count(page, expected_count):
    expect(page.locator("[aria-busy=false] .card")).to_have_count(expected_count)


def list_card_ids(page):
    return page.locator(".card").evaluate_all("cards => cards.map((card) => card.dataset.id)")


def test_a_search_is_typed_filtered_explained_and_shared(page, server):
    pending_routes = []
    page.route("**/sample?*", lambda route: pending_routes.append(route))
    page.goto(server.url)
    expect(page.get_by_role("progressbar")).to_be_visible()
    expect(page.get_by_role("status")).to_have_text("Searching…")
    page.unroute("**/sample?*")

    submit_search(page, "a green triangle")
    expect_first_id(page, "shapes/green triangle")
    expect(page.get_by_role("progressbar")).to_be_hidden()
    expect(page.locator(".card img").first).to_have_js_property("naturalWidth", 96)
    expected = server.search(text="a green triangle", explain=True)["results"][0]
    expect(page.locator(".relevance").first).to_have_text(f"{expected['relevance']:.0%}")
    expect(page.get_by_text("Nothing matches.")).to_be_hidden()

    details = page.get_by_role("dialog")
    for close in (page.get_by_label("Close").click, page.go_back, lambda: page.keyboard.press("Escape")):
        page.locator(".open").first.click()
        expect(details.locator("#explanation dt")).to_have_count(len(expected["explanation"]))
        close()
        expect(details).to_be_hidden()
        page.wait_for_function("() => !history.state.detailsId")
        expect(page.locator(".open").first).to_be_focused()

    page.locator("#predicted").get_by_role("button", name="green").press("Enter")
    expect_card_count(page, 3)
    page.get_by_role("slider").press("End")
    page.wait_for_url("**focus=1*")
    page.reload()
    expect(get_search_box(page)).to_have_value("a green triangle")
    expect(page.get_by_role("slider")).to_have_value("1")
    expect_card_count(page, 3)

    page.get_by_label("Filter by label").fill("red")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Clear the filters").click()
    expect_card_count(page, 12)
    page.get_by_label("Filter by label").fill("tria")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Use “triangle”").click()
    expect_card_count(page, 4)
    expect_first_id(page, "shapes/green triangle")
    page.get_by_role("button", name="More like this: a blue triangle").press("Enter")
    expect(page.locator("#example-name")).to_have_text("Like a blue triangle")
    expect_first_id(page, server.search_ids(id="shapes/blue triangle", labels=["triangle"], focus=1)[0])


def test_history_has_one_entry_per_search_and_restores_a_query_image(page, server):
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(server.url)
    expect_card_count(page, 12)
    initial_length = page.evaluate("history.length")
    # Two searches: one typed in two steps, and one typed after deleting the first.
    for text in ("red", "red circle", "red c", "", "green", "green square"):
        get_search_box(page).fill(text)
        expect(page).to_have_title(f"{text} · xmr" if text else "xmr search")
    for _ in range(2):
        get_search_box(page).press("Enter")
    assert page.evaluate("history.length") == initial_length + 2
    page.go_back()
    expect_first_id(page, "shapes/red circle")

    get_search_box(page).fill("circle")
    page.locator("#file").set_input_files(
        {"name": "a.png", "mimeType": "image/png", "buffer": draw_shape("blue")}
    )
    expect(get_search_box(page)).to_have_value("circle")
    expect(page.locator("#example")).to_be_visible()
    expect_card_count(page, 12)
    assert list_card_ids(page) == server.search_ids(text="circle", image=encode_drawing("blue"), k=12)

    get_search_box(page).fill("")
    for event_type, colour in (("drop", "green"), ("paste", "orange")):
        page.evaluate(DISPATCH_FILE_EVENT, [event_type, encode_drawing(colour)])
        expect_first_id(page, f"shapes/{colour} square")
    page.go_back()
    expect_first_id(page, "shapes/green square")
    assert page.evaluate("document.documentElement.scrollWidth") == 340

    page.evaluate(DISPATCH_FILE_EVENT, ["drop", base64.b64encode(b"just words").decode()])
    expect(page.get_by_role("alert")).to_contain_text("not an image")
    page.route("**/search", lambda route: route.abort())
    page.evaluate(DISPATCH_FILE_EVENT, ["drop", encode_drawing("red")])
    expect(page.get_by_role("alert")).to_contain_text("The server cannot answer")


def test_paging_keeps_the_results_the_scroll_position_and_the_focus(page, shop_server):
    page.goto(f"{shop_server.url}/?text=scarf")
    expect_card_count(page, 24)
    show_more = page.get_by_role("button", name="Show more")
    page.route("**/search", lambda route: route.abort())
    show_more.click()
    expect(page.get_by_role("alert")).to_contain_text("More results could not be loaded")
    expect_card_count(page, 24)
    page.unroute("**/search")

    show_more.press("Enter")
    expect(page.locator(".open").nth(24)).to_be_focused()
    expected_ids = shop_server.search_ids(text="scarf", k=48)
    assert list_card_ids(page) == expected_ids

    label = page.locator(".card").nth(40).get_by_role("button", name="scarves")
    label.scroll_into_view_if_needed()
    expected_scroll = page.evaluate("scrollY")
    assert expected_scroll > 300
    label.click()
    expect(page.locator(".open").first).to_be_focused()
    expect(page.locator(".open").first).to_be_in_viewport()
    for restore in (page.go_back, page.reload):
        restore()
        expect_card_count(page, 48)
        assert (list_card_ids(page), page.evaluate("scrollY")) == (expected_ids, expected_scroll)
    show_more.click()
    expect_card_count(page, 60)
    expect(show_more).to_be_hidden()


def test_facets_ranges_grouping_and_negative_text_change_the_search(page, shop_server):
    page.goto(f"{shop_server.url}/?text=wollen+scarf")
    expect(page.get_by_role("status")).to_contain_text("for “woollen scarf”")
    expect(page.locator(".card").first).to_contain_text("brand: ")
    page.get_by_label("One result per").select_option("brand")
    expect_card_count(page, len(shop_server.search_ids(text="woollen scarf", group_by="brand", k=24)))
    page.get_by_label("One result per").select_option("")

    page.get_by_role("group", name="brand").get_by_role("button", name="Birch 16").click()
    expect_card_count(page, 16)
    page.get_by_label("price from").fill("1000")
    page.keyboard.press("Enter")
    expect_card_count(page, 13)
    page.get_by_label("added to").fill("2024-02-07")
    expect_card_count(page, 2)
    assert sorted(list_card_ids(page)) == ["scarf-10", "scarf-13"]

    first_id, second_id = list_card_ids(page)
    page.locator(".open").first.click()
    page.get_by_role("button", name="Not like this").click()
    expect(page.get_by_role("searchbox", name="Not like this")).to_have_value(
        f"woollen scarf number {first_id[-2:]}"
    )
    expect_first_id(page, second_id)

    page.get_by_label("Active filters").get_by_role("button", name="brand: Birch").click()
    expect_card_count(page, 4)
    # The test model's threshold is not calibrated, so the response is overridden.
    response = shop_server.search(text="washing machine") | {"has_match": False}
    page.route("**/search", lambda route: route.fulfill(json=response))
    submit_search(page, "washing machine")
    expect(page.get_by_text("Nothing matches.")).to_be_visible()


def test_a_key_unlocks_the_page_item_text_is_escaped_and_changes_appear(page, model, monkeypatch):
    monkeypatch.setenv("XMR_API_KEY", "ключ")
    monkeypatch.setenv("XMR_WRITE_KEY", "writer")
    write_header = {"Authorization": "Bearer writer"}
    with start_server(model, ApiKeys.from_environment()) as server:
        for item_id, value in (("%3Cb%3E", MARKUP), ("other", "other")):
            item = {
                "image": encode_drawing("purple"),
                "text": value,
                "labels": [value],
                "metadata": {MARKUP: value},
            }
            assert server.http.put(f"/items/{item_id}", json=item, headers=write_header).status_code == 200
        page.clock.install()
        page.goto(f"{server.url}/?id=%3Cb%3E&target=text&focus=1")
        page.get_by_label("API key").fill("“wrong”")
        page.keyboard.press("Enter")
        expect(page.get_by_text("That key was not accepted.")).to_be_visible()
        page.get_by_label("API key").fill("ключ")
        page.keyboard.press("Enter")
        expect_first_id(page, "<b>")
        expect(page.locator(".card img").first).to_have_js_property("naturalWidth", 96)
        page.locator(".open").first.click()
        expect(page.locator("#item-fields dd")).to_have_text(["<b>", MARKUP, MARKUP, MARKUP])
        assert page.locator("b, img[src=x]").count() == 0
        page.keyboard.press("Escape")

        expect(page.locator("#label-names option")).to_have_count(9)
        assert server.http.delete("/items/other", headers=write_header).status_code == 200
        page.get_by_role("button", name="Details: other").click()
        expect(page.get_by_role("alert")).to_contain_text("That item was deleted.")
        expect_card_count(page, 14)
        page.clock.fast_forward(5000)
        expect(page.locator("#about")).to_contain_text("13 items")
        expect(page.locator("#label-names option")).to_have_count(8)


def test_the_api_docs_load_nothing_from_another_host(page, server):
    page.goto(f"{server.url}/docs")
    expect(page.get_by_text("/v1/embeddings").first).to_be_visible()
