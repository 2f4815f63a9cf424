"""`xmr prepare` as a Python function."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

from xmr.core.errors import NotFound, UserError
from xmr.data.dataset import DamagedDataset, Dataset
from xmr.data.sources.options import SourceOptions
from xmr.data.sources.registry import get_source_uri
from xmr.pipelines.prepare import prepare
from xmr.pipelines.prepare.summary import summarize_dataset

ColumnNames = str | Sequence[str] | None


class ReadingKeywords(TypedDict, total=False):
    """The command-line options that describe a catalogue."""

    image: ColumnNames
    text: ColumnNames
    labels: ColumnNames
    id: str | None
    split: str | None
    group: str | None
    metadata: ColumnNames
    label_separator: str | None
    image_folder: str | os.PathLike[str] | None
    sheet: str | None
    encoding: str | None
    max_rejects: float


class PrepareKeywords(ReadingKeywords, total=False):
    encoders: str | None
    image_encoder: str | None
    text_encoder: str | None
    split_seed: int


def prepare_dataset(source: Any, name: str, **options: Unpack[PrepareKeywords]) -> dict[str, Any]:
    """Encode `source` as the dataset `name`, and return what `xmr prepare --json` prints.

    `source` is a path, an s3:// URI, a pandas or Arrow table, or a Hugging Face or Ray dataset.
    """
    keywords: dict[str, Any] = dict(options)
    encoding_keys = (PrepareKeywords.__optional_keys__ - ReadingKeywords.__optional_keys__) & keywords.keys()
    settings = {key: keywords.pop(key) for key in encoding_keys}
    return summarize_dataset(prepare(source, name, SourceOptions.from_keywords(**keywords), **settings))


def check_same_source(name: str, source: Any) -> None:
    """Raise if the dataset `name` exists and was prepared from another source."""
    try:
        previous_uri = Dataset.open(name).manifest.source
    except (NotFound, DamagedDataset):
        return
    uri = get_source_uri(source)
    if uri != previous_uri and os.path.realpath(uri) != os.path.realpath(previous_uri):
        raise UserError(
            f"The dataset {name!r} was prepared from {previous_uri}, not from {uri}. "
            f"Pass --name with another name, or --name {name} to replace it."
        )
