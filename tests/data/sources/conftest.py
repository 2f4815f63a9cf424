import pytest

from tests.data.sources.reading import format_csv, make_image, read_source, write_file


@pytest.fixture
def read_table(tmp_path):
    """Reads rows, the first of them the header, as a CSV file beside the images 0.png to 7.png."""
    for number in range(8):
        write_file(tmp_path / f"{number}.png", make_image(number))
    return lambda *rows, **options: read_source(
        write_file(tmp_path / "items.csv", format_csv(rows)), **options
    )
