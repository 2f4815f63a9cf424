"""What every source yields."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from xmr.core.storage import Location

PAPER_TEST_ITEMS = 2000

_SPLIT_NAMES = {
    "": "",
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class WebAddress(NamedTuple):
    uri: str


ImageSource = Location | WebAddress | bytes


@dataclass(slots=True)
class SourceRow:
    """One row of a source: images and texts, or ready features of both."""

    line: int  # where a user finds the row, from 1
    id: str = ""  # if empty, it is derived from the content
    images: list[ImageSource] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    features: tuple[np.ndarray, np.ndarray] | None = None  # image and text, float32
    labels: list[str] = field(default_factory=list)
    split: str = ""  # as the source spells it; empty leaves the choice to xmr
    group: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    has_own_id: bool = True  # false where `id` is derived from a path or a row number
    requires_text: bool = True  # false where the source has no texts at all
    is_variant: bool = False  # the source says that rows with this id are one product
    problem: str = ""  # why the row is rejected


@dataclass
class ReadReport:
    """What a reader chose, dropped or reinterpreted. It is complete once the rows have been read."""

    columns: dict[str, list[str]] = field(default_factory=dict)  # by role
    # By message, in which {item has|items have} becomes the count with the form that fits it.
    counts: Counter[str] = field(default_factory=Counter)

    def format_notes(self) -> list[str]:
        return [format_count(message, count) for message, count in self.counts.items() if count]


def format_count(message: str, count: int) -> str:
    return re.sub(r"^\{(.*?)\|(.*?)\}", lambda match: f"{count:,} {match[1 if count == 1 else 2]}", message)


@dataclass(frozen=True)
class Source:
    read_rows: Callable[[], Iterator[SourceRow]]
    label_names: list[str] | None = None  # where the source fixes them and their order
    benchmark: str | None = None
    test_items: int | None = None  # a benchmark's test size, where it has no official split
    report: ReadReport = field(default_factory=ReadReport)
    # The rest is for ready features.
    dimensions: tuple[int, int] | None = None
    label_vectors: np.ndarray | None = None
    aligned: bool = False


def normalize_name(name: str) -> str:
    """Equal for names that differ only in letter case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


@functools.lru_cache(64)
def parse_split(name: str) -> str | None:
    return _SPLIT_NAMES.get(normalize_name(name).removesuffix("."))
