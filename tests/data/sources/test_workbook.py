import zipfile

import openpyxl
import pytest

from tests.data.sources.reading import read_source
from xmr.core.errors import TooLarge, UserError
from xmr.data.sources.catalogue.number_formats import format_number


@pytest.fixture
def sheet():
    sheet = openpyxl.Workbook().active
    for row in (["id", "text", "labels", "price"], [7, "x", "red", 3.5], [8, "y_x000D_\nz", "red", 4]):
        sheet.append(row)
    return sheet


@pytest.fixture
def read_sheet(sheet, tmp_path):
    def read(replacement=(b"", b""), **options):
        sheet.parent.save(tmp_path / "saved.xlsx")
        with (
            zipfile.ZipFile(tmp_path / "saved.xlsx") as saved,
            zipfile.ZipFile(tmp_path / "a.xlsx", "w") as copy,
        ):
            for name in saved.namelist():
                copy.writestr(name, saved.read(name).replace(*replacement))
        return read_source(tmp_path / "a.xlsx", **options)

    return read


@pytest.mark.parametrize(
    ("value", "code", "expected"),
    [
        (123456, "000", "123456"),
        (0, "000", "000"),
        (91, "0.000", "91.000"),
        (2.675, "0.00", "2.68"),
        (1.5, "0.0#", "1.5"),
        (7, '"AP-"0000', "AP-0007"),
        (7, r"\A\-00;[Red]0", "A-07"),
        (12045, "000-000", "012-045"),
        (5551234, "(###) ###-####", "() 555-1234"),
        (1234567, "#,##0", "1,234,567"),
        (0.2, "0%", None),
        (5, "General", None),
    ],
)
def test_number_formats(value, code, expected):
    assert format_number(value, code) == expected


def test_ids_are_as_displayed_and_prices_stay_numbers(sheet, read_sheet):
    sheet["A2"].number_format, sheet["A3"].number_format, sheet["D2"].number_format = '"AP-"00', "0.0", "0.00"
    sheet.row_dimensions[3].hidden = True
    result = read_sheet(metadata="price")
    assert [(item.id, item.texts, item.metadata) for item in result.items] == [
        ("AP-07", ["x"], {"price": 3.5}),
        ("8.0", ["y\nz"], {"price": 4}),
    ]
    assert "1 row is hidden" in result.notes


def test_a_formula_needs_a_saved_value_only_where_it_is_read(sheet, read_sheet):
    sheet["C3"] = "=C2"
    for placeholder in (b"<v />", b"<v>0</v>"):
        with pytest.raises(UserError, match=r"C3 holds a formula without a saved value.*save it"):
            read_sheet((b"<v />", placeholder))
    assert read_sheet((b"<v />", b"<v>5</v>")).items[1].labels == ["5"]
    assert len(read_sheet(labels="").items) == 2


def test_a_long_number_is_not_an_id(sheet, read_sheet):
    sheet["A2"] = 1234567890123456789
    with pytest.raises(UserError, match="rounded the ids"):
        read_sheet()


def test_a_distant_cell_is_refused_before_memory_is_allocated(sheet, read_sheet):
    sheet["XFD100000"] = "x"
    with pytest.raises(TooLarge, match="spans more than"):
        read_sheet()
