"""The usual names of each role's column. Patterns match keys, which have no case, spaces or punctuation."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from xmr.data.sources.record import normalize_name

_IMAGE = "(image|img|photo|picture|pic|poster|bild|foto|imagen)s?"
_ADDRESS = "(url|link|src|source|path|file|filename|filepath|name|uri)s?"
_PRODUCT = "(product|item|article)"

# For each role, patterns from the most to the least certain. The first that matches a column decides.
NAME_PATTERNS = {
    "image": (
        "images?",
        f"(main|primary|featured|base|cover|{_PRODUCT})*{_IMAGE}({_ADDRESS})?0?1?({_ADDRESS})?",
    ),
    "text": (
        "texts?",
        f"{_PRODUCT}?(display)?(title|name)|headline|captions?|sentences?|alttext|titel|titre"
        f"|({_PRODUCT}|short|long|full)*(description|desc)(html)?|body(html)?|beschreibung",
    ),
    "labels": (
        "labels?",
        f"{_PRODUCT}?categor(y|ies)(name|path)?|kategorien?|catégories?",
        "class(es|name)?|choices?|genres?",
        f"{_PRODUCT}type",
        "googleproductcategory",
        "type",
        "tags?",
    ),
    "id": ("id", f"{_PRODUCT}?sku|{_PRODUCT}(id|code|number|no)|asin", "uu?id|imageid|handle"),
    "split": ("split",),
    "group": ("itemgroupid",),
}
# Further images of the same item.
EXTRA_IMAGE_PATTERN = (
    f"(additional|other|extra|gallery|variant){_IMAGE}({_ADDRESS})?\\d*|gallery"
    f"|{_PRODUCT}?{_IMAGE}({_ADDRESS})?(0?[2-9]|[1-9]\\d)({_ADDRESS})?"
)
DESCRIPTION_PATTERN = ".*(desc|body|beschreibung).*"  # these texts follow an item's title


@functools.lru_cache(4096)
def get_column_key(name: str) -> str:
    return re.sub(r"[\s_\-.()\ufeff]", "", normalize_name(name))


def find_matches(pattern: str, keys: Sequence[str]) -> list[int]:
    return [index for index, key in enumerate(keys) if re.fullmatch(pattern, key)]


def is_usual_name(role: str, name: str) -> bool:
    return any(re.fullmatch(pattern, get_column_key(name)) for pattern in NAME_PATTERNS[role])
