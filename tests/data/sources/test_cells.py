"""What cells and rows mean."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.sources.reading import make_image, read_source, write_file
from xmr.core.errors import UserError
from xmr.data.item import MAX_METADATA_BYTES
from xmr.data.sources.catalogue.html_text import strip_html
from xmr.data.sources.catalogue.paths import parse_image_cell


@pytest.fixture
def read_labels(read_table):
    def read(cells, name="labels", **options):
        rows = [[f"{number}.png", "x", cell] for number, cell in enumerate(cells)]
        return read_table(["image", "text", name], *rows, labels=name, **options).get_column("labels")

    return read


def get_file_names(item):
    return [Path(uri).name for uri in item.image_uris]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("<P>Oak <b>ta</b>ble</P><ul><li>Round<li>Brown</ul>", "Oak table Round Brown"),
        ("<style>p{a:b}</style><script>f()</script>One<br/>two<!-- note -->", "One two"),
        ("<table><tr><th>Size</th><td>40&nbsp;cm</td></tr></table>", "Size 40 cm"),
        ("&lt;p&gt;Pine &amp;amp; birch&lt;/p&gt;", "Pine & birch"),
        ("Salt &amp; pepper, 3&#8243;", "Salt & pepper, 3\u2033"),
        ("a < b & c > d, size <S>, R&D&copy, <a few>", "a < b & c > d, size <S>, R&D&copy, <a few>"),
    ],
)
def test_html_gives_its_visible_text(cell, expected):
    assert strip_html(cell) == expected


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("a.jpg, b.PNG|c d.jpg;e.jpg\nf.heic", ["a.jpg", "b.PNG", "c d.jpg", "e.jpg", "f.heic"]),
        ("red, blue.jpg", ["red, blue.jpg"]),
        ("a.jpg.bak/b.jpg", ["a.jpg.bak/b.jpg"]),
        (
            "http://h/a.png,w_9/a?c=0,1,http://h/b http://h/c,",
            ["http://h/a.png,w_9/a?c=0,1", "http://h/b", "http://h/c"],
        ),
        ("['a.jpg', 'b.jpg']", ["a.jpg", "b.jpg"]),
        ([{"src": "a.jpg"}, {"bytes": b"x"}], ["a.jpg", b"x"]),
    ],
)
def test_a_cell_may_name_several_images(cell, expected):
    assert parse_image_cell(cell) == expected


@pytest.mark.parametrize(
    "cells", [("Y", "n"), ("x", ""), ("✔️", "-"), ("✓", "x"), ("1.0", "-1"), ("WAHR", "FALSCH"), ("t", "N/A")]
)
def test_a_yes_no_column_is_one_label(read_labels, cells):
    assert read_labels(cells, "oak") == [["oak"], []]


def test_rows_without_an_item_do_not_decide_what_a_column_is(read_table):
    rows = [
        ["1", "0.png", "x", "1"],
        ["2", "1.png", "y", "0"],
        ["3", "lost.png", "z", "?"],
        ["Total", "", "", "7"],
    ]
    result = read_table(["id", "image", "text", "oak"], *rows, labels="oak", max_rejects=1)
    assert result.get_column("labels") == [["oak"], []]


def test_label_cells(read_labels):
    assert read_labels(["0", "1", "-1"]) == [["0"], ["1"], []]
    assert read_labels(["3.0", "", "null"]) == [["3"], [], []]
    assert read_labels(["A>B > C|>5 m", "a -> b"]) == [[">5 m", "A", "A > B", "A > B > C"], ["a -> b"]]
    annotations = [
        '{"choices": ["a", "b"]}',
        '[{"x": 1, "rectanglelabels": ["b"]}]',
        '[{"taxonomy": [["c", "d"]]}]',
    ]
    assert read_labels(annotations) == [["a", "b"], ["b"], ["c", "c > d"]]


@pytest.mark.parametrize("mark", " /\n")
def test_another_separator_is_asked_about(read_labels, mark):
    cells = [f"sand{mark}water", "sand", "water", f"boats{mark}water", f"sand{mark}grass"]
    with pytest.raises(UserError, match=r"Line 2 .*--label-separator"):
        read_labels(cells)
    assert read_labels(cells, label_separator=mark)[0] == ["sand", "water"]
    assert read_labels([f"car{mark}park", f"golf{mark}course", "field"])[0] == [
        f"car{mark}park".replace("\n", " ")
    ]


def test_class_numbers_take_the_names_in_the_schema(tmp_path):
    classes = {"_type": "ClassLabel", "names": ["cat", "dog"]}
    features = {"label": classes, "tags": {"_type": "List", "feature": classes}}
    columns = {"text": ["x", "y"], "label": [1, -1], "tags": [[0, 1], []]}
    table = pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, tmp_path / "a.parquet")
    assert read_source(tmp_path / "a.parquet").get_column("labels") == [["dog"], []]
    assert read_source(tmp_path / "a.parquet", labels="tags").get_column("labels") == [["cat", "dog"], []]


def test_words_for_no_value_are_empty_cells(read_table):
    rows = [["0.png", "None left", "NaN"], ["1.png", "null", "red"], ["2.png", "<p>&nbsp;</p>", "red"]]
    result = read_table(["image", "text", "labels"], *rows, max_rejects=1)
    assert [(item.texts, item.labels) for item in result.items] == [(["None left"], [])]
    assert result.causes == {3: "The text is empty.", 4: "The text is empty."}
    assert "2 cells were read as empty" in result.notes


def test_float_ids_are_whole_numbers_unless_others_have_fractions(read_table):
    assert read_table(["id", "text"], ["10.0", "x"], ["11.0", "y"]).get_column("id") == ["10", "11"]
    assert read_table(["id", "text"], ["1.0", "x"], ["1.1", "y"]).get_column("id") == ["1.0", "1.1"]


def test_derived_ids_reveal_no_path_and_survive_a_copy(read_table, tmp_path):
    result = read_table(["image", "text"], [tmp_path / "0.png", "x"], [tmp_path / "1.png", "y"])
    copy = shutil.copy(tmp_path / "items.csv", write_file(tmp_path / "elsewhere/items.csv", ""))
    assert result.get_column("id") == read_source(copy).get_column("id")
    assert all(item.id.isalnum() and not item.has_own_id for item in result.items)


@pytest.mark.parametrize("has_images", [True, False])
def test_totals_and_units_rows_are_no_items(read_table, has_images):
    rows = [
        ["id", "text", "price", "image"],
        ["(code)", "free text", "EUR", ""],
        ["1", "Oak table", "3", "0.png"],
        ["2", "Total Gym mat", "4", ""],
        ["", "Total (2 items)", "7", ""],
        ["Grand total:", "2", "7", ""],
        ["Exported on Monday", "", "", ""],
    ]
    result = read_table(*(row[: 3 + has_images] for row in rows), max_rejects=1)
    assert (result.get_column("id"), list(result.causes)) == (["1", "2"], [2, 5, 6, 7])


def test_a_shifted_row_is_rejected_although_its_last_cell_is_empty(tmp_path):
    lines = ["text,labels,notes", "a,red,", "b, with a comma,red,", "c,red,"]
    assert list(read_source(write_file(tmp_path / "a.csv", "\n".join(lines)), max_rejects=1).causes) == [3]
    trailing = [lines[0], "a,red,,", "c,red,,"]
    assert read_source(write_file(tmp_path / "a.csv", "\n".join(trailing))).rejects == []


def test_metadata_has_the_limit_of_http(read_table):
    rows = [["a", "x" * (MAX_METADATA_BYTES - 20)], ["b", "x" * MAX_METADATA_BYTES]]
    result = read_table(["text", "notes"], *rows, metadata="notes", max_rejects=1)
    assert (len(result.items), "the limit is 65,536" in result.causes[3]) == (1, True)


def test_a_shopify_export(read_table):
    result = read_table(
        [
            "Handle",
            "Title",
            "Body (HTML)",
            "Product Category",
            "Tags",
            "Image Src",
            "Variant Image",
            "Status",
        ],
        ["tea", "Tea", "<p>Green</p>", "Food, Beverages > Tea", "hot, new", "", "", "active"],
        ["tea", "", "", "", "", "0.png", "1.png", ""],
        ["tea", "", "", "", "", "", "", ""],
        ["card", "Gift card", "", "Gifts", "", "", "", "draft"],
    )
    tea, card = result.items
    assert (tea.id, tea.texts, get_file_names(tea)) == ("tea", ["Tea", "Green"], ["0.png", "1.png"])
    assert tea.labels == ["Food, Beverages", "Food, Beverages > Tea"]
    assert (card.image_keys, result.rejects, "1 product is unpublished" in result.notes) == ([], [], True)


def test_a_woocommerce_export(read_table):
    result = read_table(
        ["ID", "Type", "SKU", "Name", "Description", "Categories", "Images", "Parent"],
        ["3", "variation", "", "Mug - red", "", "", "2.png", "MUG"],
        ["1", "variable", "mug", "Mug", r"Big.\nC:\\new", r"Home > Cups\, mugs, Sale", "0.png, 1.png", ""],
        ["4", "variation", "", "Mug - blue", "", "", "3.png", "id:1"],
        ["5", "variation", "", "Hat - blue", "", "", "4.png", "hat"],
    )
    [mug] = result.items
    assert (mug.id, mug.texts) == ("1", ["Mug", "Big.\nC:\\new"])
    assert get_file_names(mug) == ["0.png", "1.png", "2.png", "3.png"]
    assert mug.labels == ["Home", "Home > Cups, mugs", "Sale"]
    assert "parent 'hat'" in result.causes[5]


def test_label_studio_paths(read_table, tmp_path):
    write_file(tmp_path / "cats/a b.png", make_image(20))
    paths = ["/data/upload/3/0a1b2c3d-0.png", "/data/local-files/?d=photos/cats/a%20b.png"]
    result = read_table(["image", "text"], *([path, "x"] for path in paths))
    assert list(map(get_file_names, result.items)) == [["0.png"], ["a b.png"]]


def test_json_documents(tmp_path):
    write_file(tmp_path / "0.png", make_image(0))
    coco = {
        "images": [{"id": 7, "file_name": "0.png"}],
        "categories": [{"id": 0, "name": "cat"}],
        "annotations": [{"image_id": 7, "category_id": 0}, {"image_id": 7, "caption": "x"}],
    }
    wrapped = {"count": 1, "products": [{"title": "x", "images": [{"src": "0.png"}], "category": "cat"}]}
    for text in (json.dumps(coco, indent=1), json.dumps(coco), json.dumps(wrapped, indent=1)):
        [item] = read_source(write_file(tmp_path / "a.json", text)).items
        assert (item.id, item.texts, item.labels) == ("0.png", ["x"], ["cat"])
