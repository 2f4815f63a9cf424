"""Wikipedia (Rasiwasia et al. 2010): the raw articles and images, or else the released features."""

from __future__ import annotations

import html
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data.sources import files, matlab
from xmr.data.sources.ready import FeaturePartition, build_ready_source
from xmr.data.sources.record import Source, SourceRow

FEATURES = "raw_features.mat"
VARIABLES = {"train": ("I_tr", "T_tr"), "test": ("I_te", "T_te")}


class WikipediaPair(NamedTuple):
    text_id: str
    image_id: str
    category: int  # from 0


def open_source(location: Location) -> Source | None:
    directory = location.parent if location.name == FEATURES else location
    if not (directory / "trainset_txt_img_cat.list").exists():
        return None
    categories = files.read_names(directory / "categories.list")
    pairs = {
        split: _read_pairs(directory / f"{split}set_txt_img_cat.list", len(categories)) for split in VARIABLES
    }
    if (
        location == directory
        and (directory / "images").is_directory()
        and (directory / "texts").is_directory()
    ):
        return Source(lambda: _read_raw_rows(directory, pairs, categories), categories, "wikipedia")
    if not (directory / FEATURES).exists():
        raise UserError(f"{directory} has Wikipedia's lists, but neither {FEATURES} nor images/ and texts/.")
    variables = {variable.name: variable for variable in matlab.list_variables(directory / FEATURES)}
    parts = []
    for split, names in VARIABLES.items():
        if missing := [name for name in names if name not in variables]:
            raise UserError(f"{directory / FEATURES} has no variable {missing[0]}.")
        labels = np.eye(len(categories))[[pair.category for pair in pairs[split]]]
        listed = matlab.MatlabVariable("categories", directory / f"{split}set_txt_img_cat.list", labels.view)
        image, text, classes = matlab.orient_matrices(variables[names[0]], variables[names[1]], listed)
        parts.append(FeaturePartition(image, text, classes, split, [pair.image_id for pair in pairs[split]]))
    return build_ready_source(parts, categories, benchmark="wikipedia")


def _read_pairs(file: Location, categories: int) -> list[WikipediaPair]:
    pairs = []
    for line, text in enumerate(files.read_lines(file), 1):
        match text.split():
            case [text_id, image_id, number] if number.isdecimal() and 1 <= int(number) <= categories:
                pairs.append(WikipediaPair(text_id, image_id, int(number) - 1))
            case [_, *_]:
                raise UserError(f"Line {line} of {file} is not a text id, an image id and a category number.")
    return pairs


def _read_raw_rows(
    directory: Location, pairs: dict[str, list[WikipediaPair]], categories: list[str]
) -> Iterator[SourceRow]:
    def read_row(entry: tuple[int, tuple[str, WikipediaPair]]) -> SourceRow:
        line, (split, pair) = entry
        category = categories[pair.category]
        image = directory / f"images/{category}/{pair.image_id}.jpg"
        result = SourceRow(line, pair.image_id, [image], labels=[category], split=split)
        try:
            result.texts = _read_article(directory / f"texts/{pair.text_id}.xml")
        except UserError as error:
            result.problem = str(error)
        return result

    return files.read_ahead(
        read_row, enumerate(((split, pair) for split in pairs for pair in pairs[split]), 1)
    )


def _read_article(file: Location) -> list[str]:
    # A pattern, unlike an XML parser, also takes an article with a bare ampersand.
    body = re.search(r"<text>(.*)</text>", " ".join(files.read_lines(file)))
    return [text] if body and (text := html.unescape(body[1]).strip()) else []
