"""Rows that describe a table and are no items. Only a row without an image is tested."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

MAX_UNITS_ROW = 2  # among the data rows, from 1
_TOTAL = (
    r"(?:grand |sub[ -]?)?(?:totals?|sum|average|count|summe|gesamt(?:summe|ergebnis)?|totale|totaal"
    r"|total général|итого|всего|合计|合計|总计|総計|합계)"
)
_QUANTITY = (
    r"(?:[\s:=(),.\d]|of|all|items?|products?|rows?|records?|articles?|stock|value|amount|count|price)"
)
_TOTALS_CELL = re.compile(
    rf"{_TOTAL}{_QUANTITY}*|\d[\d,.]* (?:items|products|rows|records)(?: in total)?", re.I
)
_UNITS_CELL = re.compile(
    r"\(.*\)|\[.*\]|#\W.*|#|units?:?|(?:free |plain )?text|str(?:ing)?|int(?:eger)?|number|no\.|code|id|sku"
    r"|(?:required|optional|mandatory)(?:\W.*)?|(?:var)?char(?:\(\d+\))?",
    re.I | re.S,
)


def describe_summary_row(row_number: int, item_id: str, texts: Sequence[str], cells: Sequence[Any]) -> str:
    """The cause for rejecting a totals row or a units row. Empty for any other row."""
    first_text = texts[0][:200] if texts else ""
    if row_number <= MAX_UNITS_ROW and _UNITS_CELL.fullmatch(first_text):
        return "The row describes the columns, as a row of units does."
    first_cell = next((text for cell in cells if cell is not None and (text := str(cell).strip())), "")
    candidates = (item_id, first_text) if item_id else (first_cell, first_text)
    if len(cells) > 1 and any(_TOTALS_CELL.fullmatch(text[:200]) for text in candidates):
        return "The row holds totals."
    return ""
