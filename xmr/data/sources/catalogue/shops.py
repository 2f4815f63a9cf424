"""What the product exports of Shopify and WooCommerce mean by their columns."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from xmr.data.sources.catalogue.column_names import get_column_key
from xmr.data.sources.record import SourceRow


@dataclass(frozen=True)
class ExportFormat:
    """The default instance describes any other catalogue."""

    name_patterns: dict[str, tuple[str, ...]] = field(default_factory=dict)  # in place of NAME_PATTERNS
    comma_separated_pattern: str | None = None  # matches the keys of the columns that hold lists
    repeats_id_for_variants: bool = False
    has_parent_column: bool = False
    escapes_line_breaks: bool = False
    status_keys: tuple[str, ...] = ()  # of the columns that say whether a product is published

    def get_separator(self, column_name: str) -> str | None:
        if self.comma_separated_pattern is None:
            return None
        return "," if re.fullmatch(self.comma_separated_pattern, get_column_key(column_name)) else "|"


SHOPIFY = ExportFormat(
    name_patterns={
        "id": ("(url)?handle",),
        "text": ("title|bodyhtml|description",),
        "labels": ("productcategory", "(custom)?(product)?type", "tags"),
    },
    comma_separated_pattern="tags",  # a category's name may contain a comma
    repeats_id_for_variants=True,
    status_keys=("status", "published"),
)
WOOCOMMERCE = ExportFormat(
    name_patterns={"labels": ("categories", "tags")},  # its Type is "simple" or "variable"
    comma_separated_pattern=".*",
    has_parent_column=True,
    escapes_line_breaks=True,
    status_keys=("published",),
)
UNPUBLISHED_VALUES = {"draft", "archived", "false", "0", "-1"}


def detect_export_format(keys: Collection[str]) -> ExportFormat:
    def has_column(*alternatives: str) -> bool:
        return any(key in keys for key in alternatives)

    if has_column("handle", "urlhandle") and has_column("imagesrc", "productimageurl", "option1name"):
        return SHOPIFY
    if (
        has_column("sku", "id")
        and has_column("name")
        and has_column("type")
        and (has_column("regularprice") or (has_column("parent") and has_column("sku")))
    ):
        return WOOCOMMERCE
    return ExportFormat()


def unescape_line_breaks(text: str) -> str:
    r"""WooCommerce writes a line break as \n, and those two characters as \\n."""
    return re.sub(r"\\(\\?)n", lambda match: "\\n" if match[1] else "\n", text)


class VariationLinker:
    """Gives a variation's images to the product that its Parent cell names, by SKU or as `id:104`."""

    def __init__(self, positions: dict[str, int]) -> None:
        """`positions` are those of the columns `parent`, `id` and `sku`, where the table has them."""
        self._positions = positions
        self._item_ids: dict[str, str] = {}  # by the ways to name a product
        self._variations: list[tuple[str, SourceRow]] = []

    def defer_row(self, row: SourceRow, cells: Sequence[Any]) -> bool:
        """True for a variation. It waits for `link_rows`, since its product may come later."""
        if "parent" not in self._positions:
            return False
        values = {
            key: str(cells[position] or "").strip().casefold() for key, position in self._positions.items()
        }
        if values["parent"]:
            row.texts = []
            self._variations.append((values["parent"], row))
            return True
        self._item_ids[values.get("sku", "")] = self._item_ids[f"id:{values.get('id')}"] = row.id
        return False

    def link_rows(self) -> Iterator[SourceRow]:
        for parent, row in self._variations:
            if item_id := self._item_ids.get(parent) or self._item_ids.get(f"id:{parent}"):
                yield SourceRow(row.line, item_id, row.images, is_variant=True)
            else:
                yield SourceRow(
                    row.line, row.id, problem=f"The variation's parent {parent!r} is not in the file."
                )
