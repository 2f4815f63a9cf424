"""Finds the layout that a source has."""

from __future__ import annotations

import os
from typing import Any

from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data.sources import catalogue, coco, image_directory, mirflickr, npz, nuswide, packs, wikipedia
from xmr.data.sources.catalogue import in_memory
from xmr.data.sources.files import get_suffix
from xmr.data.sources.options import SourceOptions
from xmr.data.sources.record import ReadReport, Source

# The first layout whose `open_source` returns a source takes it.
LAYOUTS = (coco, nuswide, mirflickr, wikipedia, npz, packs)
MEMORY_SCHEME = "memory:"


def get_source_uri(source: Any) -> str:
    """A table in memory has only its type's name, and cannot be read again."""
    if isinstance(source, str | os.PathLike | Location):
        return Location.of(source.uri if isinstance(source, Location) else source).uri
    return f"{MEMORY_SCHEME}{type(source).__module__.partition('.')[0]}.{type(source).__name__}"


def open_source(source: Any, options: SourceOptions) -> Source:
    if (uri := get_source_uri(source)).startswith(MEMORY_SCHEME):
        return catalogue.build_source(in_memory.open_table(source), Location.of("."), options, ReadReport())
    location = Location(uri)
    if not location.exists():
        raise UserError(f"{location} does not exist.")
    if opened := catalogue.open_source(location, options):
        return opened
    opened = next(filter(None, (layout.open_source(location) for layout in LAYOUTS)), None)
    if opened is None:
        _refuse_directory_with_catalogue(location)
        opened = image_directory.open_source(location)
    if opened is None:
        raise UserError(
            f"{location} is not a source that xmr knows. Give a catalogue (.csv, .tsv, .jsonl, .parquet, "
            ".xlsx), a directory of images, ready features (.npz, .mat, HDF5), "
            "or the official directory of NUS-WIDE, MIRFlickr-25K, MS-COCO or Wikipedia."
        )
    # Ignoring `--group`, for example, would leak items between splits unnoticed.
    if options.to_dict().keys() - {"max_rejects"}:
        raise UserError(f"{location} is not a catalogue, so leave out the options that describe one.")
    return opened


def _refuse_directory_with_catalogue(location: Location) -> None:
    """Reading only its images would lose the catalogue's texts and labels."""
    suffixes = {*catalogue.READERS, ".npz"} - {".txt"}
    for file in location.list_children() if location.is_directory() else ():
        if get_suffix(file) in suffixes:
            raise UserError(f"{location} is a directory. Name the catalogue in it, such as {file}.")
