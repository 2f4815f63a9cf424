"""NUS-WIDE (Chua et al. 2009): the images with one of the 21 most frequent concepts and one of 1,000 tags."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data.sources import files
from xmr.data.sources.record import PAPER_TEST_ITEMS, Source, SourceRow

CONCEPTS = 21
IMAGE_LIST = "ImageList/Imagelist.txt"


def open_source(directory: Location) -> Source | None:
    if not (directory / IMAGE_LIST).exists():
        return None
    paths = files.read_names(directory / IMAGE_LIST)
    concepts = _read_frequent_concepts(directory / "Groundtruth/AllLabels", len(paths))
    names, labels = list(concepts), np.stack(list(concepts.values()), axis=1)

    def read_rows() -> Iterator[SourceRow]:
        tags = (
            _read_image_lines(directory / "NUS_WID_Tags" / name, len(paths))
            for name in ("All_Tags.txt", "AllTags1k.txt")
        )
        for line, (path, row, tag_line, common) in enumerate(zip(paths, labels, *tags, strict=True), 1):
            if row.any() and "1" in common:
                name = "/".join(path.replace("\\", "/").split("/")[-2:])
                text = " ".join(tag_line.split()[1:])  # after the photo's id
                yield SourceRow(
                    line,
                    id=name.removesuffix(".jpg"),
                    images=[directory / f"Flickr/{name}"],
                    texts=[text] if text else [],
                    labels=list(itertools.compress(names, row)),
                )

    return Source(read_rows, names, "nuswide", PAPER_TEST_ITEMS)


def _read_frequent_concepts(directory: Location, images: int) -> dict[str, np.ndarray]:
    concepts = {
        file.name.removeprefix("Labels_").removesuffix(".txt"): np.array(_read_flags(file, images))
        for file in directory.list_children()
        if file.name.startswith("Labels_")
    }
    if not concepts:
        raise UserError(
            f"{directory} has no Labels_<concept>.txt files. Unpack NUS-WIDE's ground truth there."
        )
    return {
        name: concepts[name] for name in sorted(concepts, key=lambda name: -concepts[name].sum())[:CONCEPTS]
    }


def _read_flags(file: Location, images: int) -> list[bool]:
    flags = [flag == b"1" for flag in file.read_bytes().split()]
    _check_count(file, len(flags), images)
    return flags


def _read_image_lines(file: Location, images: int) -> Iterator[str]:
    _check_count(file, sum(1 for line in files.read_lines(file) if line), images)
    return filter(None, files.read_lines(file))


def _check_count(file: Location, lines: int, images: int) -> None:
    if lines != images:
        raise UserError(f"{file} has {lines:,} lines, but {IMAGE_LIST} has {images:,}. Download it again.")
