"""MS-COCO (Lin et al. 2014): the train and validation images that have a label, with all their captions."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data.sources import files
from xmr.data.sources.record import PAPER_TEST_ITEMS, Source, SourceRow

# The two years divide the same images differently, so only one is read.
YEARS = ("2017", "2014")
# Outlines make up most of the annotations' gigabytes, and are dropped as they are parsed.
KEPT_KEYS = {
    "images",
    "annotations",
    "categories",
    "id",
    "file_name",
    "image_id",
    "category_id",
    "name",
    "caption",
}


def open_source(directory: Location) -> Source | None:
    annotations = directory / "annotations"
    subsets = max(
        (
            [
                name
                for name in (f"train{year}", f"val{year}")
                if (annotations / f"instances_{name}.json").exists()
            ]
            for year in YEARS
        ),
        key=lambda names: sum((directory / name).is_directory() for name in names),
    )
    if not subsets:
        return None
    # The annotations come as one download, but many people fetch only the validation images.
    subsets = [name for name in subsets if (directory / name).is_directory()] or subsets
    categories: dict[int, str] = {}
    rows: list[SourceRow] = []
    for subset in subsets:
        try:
            instances = _load_json(annotations / f"instances_{subset}.json")
            categories |= {category["id"]: category["name"] for category in instances["categories"]}
            captions = _load_json(annotations / f"captions_{subset}.json")
            rows += _build_rows(directory / subset, instances, captions, categories, len(rows) + 1)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"The {subset} files in {annotations} are not valid COCO annotations.") from error
    return Source(
        lambda: iter(rows), [categories[key] for key in sorted(categories)], "coco", PAPER_TEST_ITEMS
    )


def _load_json(file: Location) -> Any:
    with files.open_buffered(file) as stream:
        return json.load(stream, object_pairs_hook=lambda pairs: {k: v for k, v in pairs if k in KEPT_KEYS})


def _build_rows(
    images: Location, instances: Any, captions: Any, categories: dict[int, str], first_line: int
) -> Iterator[SourceRow]:
    labels, texts = defaultdict(set), defaultdict(list)
    for instance in instances["annotations"]:
        labels[instance["image_id"]].add(categories[instance["category_id"]])
    for caption in captions["annotations"]:
        texts[caption["image_id"]].append(caption["caption"].strip())
    labelled = sorted(
        (image["id"], image["file_name"]) for image in instances["images"] if image["id"] in labels
    )
    for line, (key, name) in enumerate(labelled, first_line):
        yield SourceRow(
            line, str(key), [images / name], list(filter(None, texts[key])), labels=sorted(labels[key])
        )
