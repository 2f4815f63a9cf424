"""Which column gets which role."""

import pytest

from tests.data.sources.reading import make_image, read_source, write_file
from xmr.core.errors import UserError


def test_usual_names_need_no_options_and_other_columns_are_stored_only_on_request(read_table):
    header = [
        "Description",
        "SKU",
        "Cost",
        "Product Name",
        "image_link",
        "Image 2",
        "Category",
        "Supplier name",
    ]
    row = ["Solid oak", "A-1", "12", "Table", "0.png", "1.png", "Tables", "Acme"]
    result = read_table(["Title", "Spring range"], header, row)
    [item] = result.items
    assert (item.id, item.texts, item.labels, item.metadata) == (
        "A-1",
        ["Table", "Solid oak"],
        ["Tables"],
        {},
    )
    assert result.source.report.columns["image"] == ["image_link", "Image 2"]
    assert (len(item.image_keys), "Cost, Supplier name" in result.notes) == (2, True)
    assert read_table(header, row, metadata="all").items[0].metadata == {
        "Cost": "12",
        "Supplier name": "Acme",
    }


def test_the_documented_names_exclude_the_usual_ones(read_table):
    [item] = read_table(["image", "text", "description", "labels", "category"], ["0.png", *"abcd"]).items
    assert (item.texts, item.labels) == (["a"], ["c"])


def test_an_image_column_is_found_by_its_cells(read_table):
    assert read_table(["Datei", "title"], ["0.png", "x"]).source.report.columns["image"] == ["Datei"]
    assert read_table(["name", "title"], ["0.png", "x"]).items[0].texts == ["x"]


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        (["photo", "image_url", "title"], ["0.png", "1.png", "x"], "'photo' and 'image_url'.*--image"),
        (["front", "back", "title"], ["0.png", "1.png", "x"], "'front' and 'back'.*--image"),
        (["sku", "product_id", "title"], ["1", "2", "x"], "'sku' and 'product_id'.*--id"),
        (["image", "Remarks"], ["0.png", "a round oak table"], "--text 'Remarks'"),
        ([f"c{n}" for n in range(30)], ["x"] * 30, "no column 'image' or 'text'.*'c0'.*'c29'"),
        (["id", "image", "text"], ["2,00417E+12", "0.png", "x"], "spreadsheet rounded the ids.*as text"),
    ],
)
def test_an_open_choice_is_asked_about(read_table, header, row, message):
    with pytest.raises(UserError, match=message):
        read_table(header, row)


def test_an_empty_option_leaves_a_role_out(read_table):
    [item] = read_table(["image", "text", "labels"], ["0.png", "x", "y"], text="", labels=[]).items
    assert (item.texts, item.labels, len(item.image_keys)) == ([], [], 1)


def test_a_single_column_is_not_split_at_commas(tmp_path):
    assert read_source(write_file(tmp_path / "a.csv", "text\nred, round\n")).items[0].texts == ["red, round"]


def test_ids_name_the_files_of_the_image_directory(read_table, tmp_path):
    write_file(tmp_path / "photos/A1.JPG", make_image(1))
    write_file(tmp_path / "photos/a2.jpg", make_image(2))
    write_file(tmp_path / "photos/a2.png", make_image(3))
    for options in ({}, {"image": "id"}):
        rows = [["id", "text"], ["a1", "x"], ["a2", "y"]]
        result = read_table(*rows, image_folder=tmp_path / "photos", max_rejects=1, **options)
        assert result.get_column("image_uris") == [[str(tmp_path / "photos/A1.JPG")]]
        assert "a2.jpg, a2.png" in result.causes[3]


def test_a_directory_of_class_directories(tmp_path):
    paths = ["train/cats/kittens/0.png", "train/dogs/1.PNG", "Validation/dogs/2.png", "train/.cache/3.png"]
    for number, path in enumerate(paths):
        write_file(tmp_path / path, make_image(number))
    write_file(tmp_path / "train/dogs/1.txt", "a dog\n")
    write_file(tmp_path / "LICENSE", "")
    result = read_source(tmp_path)
    assert [(item.id, item.split, item.labels, item.texts) for item in result.items] == [
        (paths[2], "val", ["dogs"], []),
        (paths[0], "train", ["cats", "cats > kittens"], []),
        (paths[1], "train", ["dogs"], ["a dog"]),
    ]
    assert result.notes.startswith("1 file was skipped")
