"""A directory of images. Its subdirectories name classes, and a first level may name the splits."""

from __future__ import annotations

from collections.abc import Iterator

from xmr.core.storage import Location
from xmr.data.sources.catalogue.label_cells import expand_category_path
from xmr.data.sources.files import read_ahead, read_lines
from xmr.data.sources.image_files import has_image_suffix
from xmr.data.sources.record import ReadReport, Source, SourceRow, parse_split


def open_source(directory: Location) -> Source | None:
    if not directory.is_directory():
        return None
    paths = {
        path
        for path in directory.list_files()
        if not any(part.startswith((".", "__MACOSX")) for part in path.split("/"))
    }
    if not (image_paths := sorted(filter(has_image_suffix, paths))):
        return None
    has_splits = all("/" in path and parse_split(path.partition("/")[0]) for path in image_paths)
    caption_paths = {path: f"{path.rpartition('.')[0]}.txt" for path in image_paths}
    report = ReadReport()
    skipped_count = len(paths.difference(image_paths, caption_paths.values()))
    report.counts["{file was|files were} skipped, for being neither an image nor its caption."] = (
        skipped_count
    )

    def read_row(entry: tuple[int, str]) -> SourceRow:
        line, path = entry
        *levels, _ = path.split("/")
        row = SourceRow(line, path, [directory / path], has_own_id=False, requires_text=False)
        row.split = levels.pop(0) if has_splits else ""
        row.labels = expand_category_path(" > ".join(levels)) if levels else []
        if caption_paths[path] in paths:
            row.texts = list(filter(None, read_lines(directory / caption_paths[path])))
        return row

    def read_rows() -> Iterator[SourceRow]:
        has_captions = not paths.isdisjoint(caption_paths.values())
        return (read_ahead if has_captions else map)(read_row, enumerate(image_paths, 1))

    return Source(read_rows, report=report)
