"""MIRFlickr-25K (Huiskes and Lew 2008): the images with a label and one of the 1,386 common tags."""

from __future__ import annotations

from collections.abc import Iterator

from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data.sources import files
from xmr.data.sources.record import PAPER_TEST_ITEMS, Source, SourceRow

COMMON_TAGS = "doc/common_tags.txt"


def open_source(directory: Location) -> Source | None:
    images = next(
        (
            candidate
            for candidate in (directory / "mirflickr", directory)
            if (candidate / COMMON_TAGS).exists()
        ),
        None,
    )
    if images is None:
        return None
    common = {line.split()[0] for line in files.read_names(images / COMMON_TAGS)}
    classes = {file.name.removesuffix(".txt"): file for file in _find_annotations(images)}
    labels: dict[int, list[str]] = {}
    for name, file in classes.items():
        for number in files.read_names(file):
            if not number.isdecimal():
                raise UserError(f"{file} must list image numbers, but it has {number[:40]!r}.")
            labels.setdefault(int(number), []).append(name)

    def read_row(number: int) -> SourceRow | None:
        result = SourceRow(number, f"im{number}", [images / f"im{number}.jpg"], labels=labels[number])
        try:
            tags = files.read_names(images / f"meta/tags/tags{number}.txt")
        except UserError as error:
            result.problem = str(error)
            return result
        result.texts = [" ".join(tags)]
        return None if common.isdisjoint(tags) else result

    def read_rows() -> Iterator[SourceRow]:
        return filter(None, files.read_ahead(read_row, sorted(labels)))

    return Source(read_rows, list(classes), "mirflickr", PAPER_TEST_ITEMS)


def _find_annotations(images: Location) -> list[Location]:
    """They are a download of their own, which people unpack beside the images, or into a directory there."""
    beside = images.parent
    for directory in (beside, *beside.list_children(), images / "annotations"):
        if directory.is_directory() and (directory / "animals.txt").exists():
            found = [file for file in directory.list_children() if file.name.endswith(".txt")]
            return [file for file in found if not file.name.endswith(("README.txt", "_r1.txt"))]
    raise UserError(
        f"MIRFlickr's annotations (animals.txt and the rest) are missing. Unpack them in {beside}."
    )
