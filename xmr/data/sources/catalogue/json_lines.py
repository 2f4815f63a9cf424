"""JSON Lines, or one JSON document: an array of objects, an object that holds one, or a COCO export."""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data.sources.catalogue.column_names import get_column_key, is_usual_name
from xmr.data.sources.catalogue.table import Table, TableRow
from xmr.data.sources.catalogue.text_files import read_text_lines
from xmr.data.sources.options import SourceOptions
from xmr.data.sources.record import ReadReport

MAX_DOCUMENT_CHARACTERS = 1_000_000_000


def open_table(file: Location, options: SourceOptions, report: ReadReport) -> Table:
    document = _read_document(file, options.encoding)

    def read_objects() -> Iterable[tuple[int, Any]]:
        """The entries of a document count as its lines."""
        if document is not None:
            return enumerate(document, 1)
        lines = enumerate(read_text_lines(file, options.encoding), 1)
        return ((line, _parse_json(text)) for line, text in lines if text.strip())

    # An optional key may first appear on any line, so the header takes a pass of its own.
    names = dict.fromkeys(name for _, row in read_objects() if isinstance(row, dict) for name in row)
    if not names:
        raise UserError(f"{file} holds no JSON objects. JSON Lines has one whole object on each line.")
    header = {get_column_key(name): name for name in reversed(names)}
    keys = list(dict.fromkeys(map(get_column_key, names)))
    positions = {name: keys.index(get_column_key(name)) for name in names}

    def read_rows(_: Collection[int]) -> Iterator[TableRow]:
        for line, row in read_objects():
            cells = [None] * len(keys)
            for name, cell in row.items() if isinstance(row, dict) else ():
                cells[positions[name]] = cell
            yield TableRow(line, cells, "" if isinstance(row, dict) else "The line is not a JSON object.")

    return Table([header[key] for key in keys], read_rows)


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text.rstrip().removesuffix(","))  # as in lines copied from an array
    except (ValueError, RecursionError):
        return None


def _read_document(file: Location, encoding: str | None) -> list[Any] | None:
    """The rows of a file that is one JSON value. None for JSON Lines."""
    lines = itertools.filterfalse(str.isspace, read_text_lines(file, encoding, MAX_DOCUMENT_CHARACTERS))
    top = list(itertools.islice(lines, 2))
    is_array = bool(top) and top[0].lstrip().startswith("[")
    if not top or (not is_array and len(top) > 1 and any(isinstance(_parse_json(t), dict) for t in top)):
        return None
    try:
        document = json.loads("".join(itertools.chain(top, lines)))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON, and not JSON Lines either: {error}") from error
    if not isinstance(document, dict):
        return document if is_array else None
    if {"images", "annotations"} <= document.keys():
        return _convert_coco(document, file)
    arrays = [
        value
        for name, value in document.items()
        if isinstance(value, list)
        and value
        and isinstance(value[0], dict)
        and not is_usual_name("image", name)
    ]
    return arrays[0] if len(arrays) == 1 else [document]


def _convert_coco(document: dict[str, Any], file: Location) -> list[dict[str, Any]]:
    """Image ids are only positions in one export, so the file names become the ids."""
    fields: dict[Any, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    try:
        categories = {category["id"]: category["name"] for category in document.get("categories", ())}
        for annotation in document["annotations"]:
            if "category_id" in annotation:
                fields[annotation["image_id"]]["labels"].append(categories[annotation["category_id"]])
            if "caption" in annotation:
                fields[annotation["image_id"]]["text"].append(annotation["caption"])
        return [{"image": image["file_name"], **fields[image["id"]]} for image in document["images"]]
    except (KeyError, TypeError) as error:
        raise UserError(f"{file} is a COCO file with a missing or invalid entry: {error}") from error
