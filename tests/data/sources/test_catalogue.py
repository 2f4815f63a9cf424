import datetime
import json
import os
import unicodedata

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.sources.reading import format_csv, make_image, read_source, write_file
from xmr.core.errors import TooLarge, UserError
from xmr.core.storage import Location
from xmr.data.sources.catalogue.cells import parse_texts

HEADER = ["id", "image", "text", "labels", "split"]
ROWS = [
    ["007", "photos/a.png", 'A red, "round" café table', "red|table", "train"],
    ["008", "photos/b.png", "红色的椅子", "red|chair", "val"],
    ["010", "photos/é 图.png", "A chair; blue\nand tall", "chair", "test"],
]
CLEAN = [(key, image, [text], sorted(labels.split("|")), split) for key, image, text, labels, split in ROWS]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


@pytest.fixture
def shop(tmp_path):
    for seed, row in enumerate(ROWS):
        write_file(tmp_path / "shop" / row[1], make_image(seed))
    return tmp_path / "shop"


def read_fields(file, **options):
    reading = read_source(file, **options)
    assert reading.rejects == []
    directory = f"{str(file).rpartition('/')[0]}/"
    return [
        (i.id, i.image_uris[0].removeprefix(directory), i.texts, i.labels, i.split) for i in reading.items
    ]


def change_column(column, change):
    return [HEADER, *([*row[:column], change(row[column]), *row[column + 1 :]] for row in ROWS)]


def write_csv(shop, *rows, header=("image", "text", "labels")):
    return write_file(shop / "items.csv", format_csv([header, *rows]))


def write_workbook(file, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file


TABLE = [HEADER, *ROWS]
SAVED = {
    "plain": format_csv(TABLE),
    "semicolons": format_csv(TABLE, delimiter=";"),
    "tabs": format_csv(TABLE, delimiter="\t"),
    "byte-order mark": format_csv(TABLE).encode("utf-8-sig"),
    "excel unicode text": format_csv(TABLE, delimiter="\t").encode("utf-16"),
    "old mac line ends": format_csv(TABLE).replace("\r\n", "\r"),
    "separator line": "sep=;\n" + format_csv(TABLE, delimiter=";"),
    "title": format_csv([["Spring catalogue, with image and text"], [], *TABLE]),
    "empty rows": format_csv([HEADER, [], ROWS[0], [""] * 5, *ROWS[1:], ["  "]]),
    "joined files": format_csv([HEADER, ROWS[0], HEADER, *ROWS[1:]]),
    "header spelling": format_csv([["ID", " Image ", "TEXT", "Label", "Split "], *ROWS]),
    "header on two lines": format_csv([["Price\n(USD)", *HEADER], *(["1", *row] for row in ROWS)]),
    "reversed columns": format_csv([row[::-1] for row in TABLE]),
    "backslashes": format_csv(change_column(1, lambda path: ".\\" + path.replace("/", "\\"))),
    "drive letters": format_csv(
        change_column(1, lambda path: "C:\\Users\\ann\\shop\\" + path.replace("/", "\\"))
    ),
    "path case": format_csv(change_column(1, str.upper)),
    "decomposed accents": unicodedata.normalize("NFD", format_csv(TABLE)),
    "no-break spaces": format_csv(change_column(2, lambda text: text.replace(" ", "\xa0"))),
    "spaces in labels": format_csv(change_column(3, lambda labels: f" {labels.replace('|', ' | ')}|")),
    "python lists": format_csv(change_column(3, lambda labels: str(labels.split("|")))),
    "numpy lists": format_csv(change_column(3, lambda labels: str(labels.split("|")).replace(",", ""))),
    "split names": format_csv(change_column(4, {"train": "Training", "val": "dev.", "test": "TEST"}.get)),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_text_table_as_people_save_it_gives_the_clean_result(shop, form):
    assert read_fields(write_file(shop / "items.CSV", SAVED[form])) == CLEAN


def test_every_format_gives_the_same_items(shop):
    listed = [row | {"labels": row["labels"].split("|"), "text": [row["text"]]} for row in RECORDS]
    pq.write_table(pa.Table.from_pylist(listed), shop / "items.parquet")
    pq.write_to_dataset(pa.Table.from_pylist(RECORDS), shop / "parts.parquet")
    write_file(shop / "parts.parquet/_SUCCESS", "")
    files = [
        shop / "items.parquet",
        shop / "parts.parquet",
        write_file(shop / "items.jsonl", ",\n\n".join(map(json.dumps, listed))),
        write_file(shop / "items.json", json.dumps(RECORDS, indent=2)),
        write_workbook(
            shop / "items.xlsx", Notes=[["Read me"]], Data=[["Title"], [], *([None, *r] for r in TABLE)]
        ),
    ]
    assert [read_fields(file) for file in files] == [CLEAN] * len(files)


def test_a_catalogue_on_s3(shop, s3_home):
    write_file(shop / "items.csv", SAVED["path case"])
    write_workbook(shop / "items.xlsx", Data=TABLE)
    Location.of(shop).copy_to(Location.of(s3_home))
    assert read_fields(f"{s3_home}/items.csv") == read_fields(f"{s3_home}/items.xlsx") == CLEAN


def test_the_real_catalogues(data):
    table, lines = (
        read_source(data / "ucm/pairs.csv"),
        read_source(data / "ucm/pairs.jsonl", metadata_columns="scene"),
    )
    assert [table.get_column("split").count(split) for split in ("train", "val", "test")] == [1470, 210, 420]
    assert len({tuple(labels) for labels in table.get_column("labels")}) == 202
    for column in ("id", "image_keys", "labels", "split"):
        assert table.get_column(column) == lines.get_column(column)
    assert table.get_column("texts") == [texts[:1] for texts in lines.get_column("texts")]
    assert (len(lines.items[0].texts), lines.items[0].metadata) == (5, {"scene": "agricultural"})


def test_other_columns_are_named_and_only_chosen_ones_are_kept(shop):
    header = ["SKU", "Photo File", "Title", "Notes", "Type", "Colour", "Size, cm", "Cost"]
    file = write_csv(
        shop, ["1", "photos/a.png", "Table", "Oak", "other", "red|other", "80", "12"], header=header
    )
    (item,) = read_source(
        file,
        id_column="sku",
        image_column="photo_file",
        text_columns="title, notes",
        label_columns="type,colour",
        metadata_columns="Size, cm",
    ).items
    assert (item.id, item.texts, item.metadata) == ("1", ["Table", "Oak"], {"Size, cm": "80"})
    assert item.labels == ["colour:other", "colour:red", "type:other"]


def test_columns_of_yes_and_no_are_labels_themselves(shop):
    rows = [["photos/a.png", "x", "1", "No", "0"], ["photos/b.png", "y", "0", "YES", "2"]]
    file = write_csv(shop, *rows, header=["image", "text", "red", "round", "size"])
    assert read_source(file, label_columns="red,round,size").get_column("labels") == [
        ["red", "size:0"],
        ["round", "size:2"],
    ]
    assert read_source(file, label_columns="red").get_column("labels") == [["red"], []]


def test_a_merged_cell_counts_for_each_of_its_rows(shop):
    book = openpyxl.load_workbook(write_workbook(shop / "items.xlsx", Data=[row[:4] for row in TABLE]))
    book.active.merge_cells("D2:D3")
    book.save(shop / "items.xlsx")
    assert read_source(shop / "items.xlsx").get_column("labels") == [
        ["red", "table"],
        ["red", "table"],
        ["chair"],
    ]


def test_a_label_gets_its_most_frequent_spelling(shop):
    spellings = ["DINING  room", "Dining room", "Dining room|dining room"]
    file = write_csv(shop, *([row[1], "x", labels] for row, labels in zip(ROWS, spellings, strict=True)))
    assert read_source(file).get_column("labels") == [["Dining room"]] * 3


def test_commas_between_labels_are_asked_about(shop):
    file = write_csv(shop, ["photos/a.png", "x", "red, table"], ["photos/b.png", "y", "red"])
    with pytest.raises(UserError, match=r"Line 2 .* --label-separator ','"):
        read_source(file)
    assert read_source(file, label_separator=",").items[0].labels == ["red", "table"]
    assert read_source(file, label_separator="|").items[0].labels == ["red, table"]
    file = write_csv(shop, ["photos/a.png", "x", "Austin, Texas"], ["photos/b.png", "y", "Waco, Texas"])
    assert read_source(file).items[0].labels == ["Austin, Texas"]


def test_a_workbook_gives_what_its_cells_show(shop):
    rows = [[*HEADER[:4], "added"], [42, "photos/a.png", 1984, 7.0, datetime.date(2024, 2, 1)]]
    book = openpyxl.load_workbook(write_workbook(shop / "items.xlsx", Data=rows))
    book.active["A2"].number_format = "00000"
    book.save(shop / "items.xlsx")
    (item,) = read_source(shop / "items.xlsx", metadata_columns="added").items
    assert (item.id, item.texts, item.labels, item.metadata) == (
        "00042",
        ["1984"],
        ["7"],
        {"added": "2024-02-01"},
    )


def test_two_catalogue_sheets_need_a_choice(shop):
    file = write_workbook(shop / "items.xlsx", Old=TABLE[:2], New=TABLE)
    with pytest.raises(UserError, match=r"'Old', 'New'.*--sheet"):
        read_source(file)
    assert read_fields(file, sheet="new") == CLEAN


def test_a_legacy_encoding_is_named_and_never_guessed(shop):
    file = write_file(shop / "items.csv", format_csv(TABLE[:2]).encode("cp1252"))
    with pytest.raises(UserError, match=r"Line 2 .*--encoding cp1252"):
        read_source(file)
    assert read_fields(file, encoding="cp1252") == CLEAN[:1]


def test_quotes_in_an_unquoted_tsv_stay(shop):
    lines = ["image\ttext\tlabels", 'photos/a.png\t"Big box\tx', 'photos/b.png\tSize 12"\ty']
    assert read_source(write_file(shop / "items.tsv", "\n".join(lines))).get_column("texts") == [
        ['"Big box'],
        ['Size 12"'],
    ]


def test_images_inside_parquet(shop):
    table = {"image": [{"bytes": make_image(5), "path": "x.png"}, {"bytes": None, "path": "photos/a.png"}]}
    pq.write_table(pa.table(table | {"text": ["x", "y"], "label": [0, 1]}), shop / "items.parquet")
    reading = read_source(shop / "items.parquet")
    assert [Location(uri).read_bytes() for [uri] in reading.get_column("image_uris")] == [
        make_image(5),
        make_image(0),
    ]
    assert reading.get_column("labels") == [["0"], ["1"]]


def test_read_rows_one_image_become_one_item(shop):
    rows = [["photos/a.png", "x", "red"], ["photos/b.png", "y", ""], ["./photos/a.png", "z", "table"]]
    assert read_fields(write_csv(shop, *rows)) == [
        ("photos/a.png", "photos/a.png", ["x", "z"], ["red", "table"], ""),
        ("photos/b.png", "photos/b.png", ["y"], [], ""),
    ]


def test_one_image_in_two_given_splits_stays_in_both(shop):
    rows = [["photos/a.png", "x", "red", "train"], ["photos/a.png", "y", "red", "test"]]
    assert read_source(write_csv(shop, *rows, header=HEADER[1:])).get_column("split") == ["train", "test"]


def test_bad_rows_are_rejected_with_line_and_cause(shop):
    os.mkfifo(shop / "pipe.png")
    bad = {
        "1,photos/none.png,x,red,": "missing",
        "2,photos/a.png, ,red,": "text is empty",
        ",,x,red,": "names no image",
        "4,photos,x,red,": "not a file",
        "5,pipe.png,x,red,": "not a file",
        "6,ftp://shop/a.png,x,red,": "not from ftp://",
        "7,photos/a.png,x,#N/A,": "spreadsheet error",
        "8,photos/a.png,x,red,later": "split 'later'",
        "9,photos/a.png,a red, round table,red,train": "more cells than the header",
        "10,D:\\elsewhere\\a.png,x,red,": "--image-folder",
    }
    reading = read_source(write_file(shop / "items.csv", format_csv(TABLE) + "\n".join(bad)), max_rejects=1)
    assert len(reading.items) == 3
    assert list(reading.causes) == list(range(6, 16))  # the third row takes two lines
    assert all(cause in found for cause, found in zip(bad.values(), reading.causes.values(), strict=True))


def test_bad_json_lines_are_rejected(shop):
    lines = [json.dumps(RECORDS[0]), '{"id": ', "[" * 100_000, json.dumps(RECORDS[1] | {"text": {"en": "x"}})]
    assert list(read_source(write_file(shop / "items.jsonl", "\n".join(lines)), max_rejects=1).causes) == [
        2,
        3,
        4,
    ]


def test_a_wrong_directory_fails_before_the_end_of_the_file(shop):
    file = write_csv(shop, *([f"{number}.png", "x", "red"] for number in range(3000)))
    with pytest.raises(UserError, match=r"1,000 of 1,000 rows .* line 2 \(.*shop/0.png\): .* missing"):
        read_source(file)


def test_a_placeholder_image_does_not_gather_every_text(shop):
    reading = read_source(
        write_csv(shop, *(["photos/a.png", f"item {number}", "red"] for number in range(261)))
    )
    assert (len(reading.items[0].texts), len(reading.rejects)) == (256, 5)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "empty"),
        ("a.csv", "image,text,labels\n", "no rows"),
        (
            "a.csv",
            "Shop\naa;bb;labels\n",
            "no column 'image'.*'aa', 'bb', 'labels'.*--image COLUMN",
        ),
        ("a.csv", "image,text,Text,labels\n", "Two columns are named 'text'"),
        ("a.csv", 'image,text,labels\nphotos/a.png,"open,x\nphotos/b.png,y,z\n', "line 2 has a quote"),
        (
            "a.csv",
            format_csv([*TABLE[:2], ["007", *ROWS[1][1:]]]),
            "Lines 2 and 3 .* '007' and different images",
        ),
        ("a.csv", format_csv([*TABLE[:2], [*ROWS[0][:4], "test"]]), "Lines 2 and 3 .* different splits"),
        ("a.jsonl", "1", "no JSON objects"),
        ("a.json", "[{},", "not valid JSON"),
        ("a.parquet", "image,text,labels\n", "not a valid Parquet file"),
        ("a.xlsx", "image,text,labels\n", "not an xlsx workbook"),
        ("a.pdf", "", "not a source that xmr knows"),
    ],
)
def test_an_unusable_file_is_explained(shop, name, content, message):
    with pytest.raises(UserError, match=message):
        read_source(write_file(shop / name, content))


def test_a_directory_points_to_its_catalogue(shop):
    write_file(shop / "items.csv", SAVED["plain"])
    with pytest.raises(UserError, match=r"such as .*items\.csv"):
        read_source(shop)


def test_an_endless_line_is_refused(shop):
    with pytest.raises(TooLarge, match="Line 2"):
        read_source(write_file(shop / "items.csv", "image,text,labels\n" + "x" * 17_000_000))


@given(st.lists(st.text("ab '\",[]\\é|", min_size=1).map(str.strip).filter(bool), max_size=4))
def test_a_printed_list_reads_back(entries):
    assert parse_texts(repr(entries)) == parse_texts(json.dumps(entries)) == entries
