"""What the value in a cell means."""

from __future__ import annotations

import ast
import contextlib
import datetime
import json
import math
import re
import unicodedata
from dataclasses import dataclass
from typing import Any

from xmr.core.errors import UserError

SPREADSHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!"}
# How pandas, R, SQL dumps and people write an empty cell.
MISSING_VALUES = {"n/a", "n.a.", "null", "(null)", "nan", "none", "<na>", "\\n", "undefined", "-", "—"}
MAX_NESTING = 20
_UNPRINTABLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1f\x7f\ud800-\udfff\ufeff\u200b]")
_UNUSUAL_SPACE = re.compile("[\x0b\x0c\xa0\u202f]")
_STRING = "|".join(rf"{quote}(?:[^{quote}\\]|\\.)*+{quote}" for quote in "'\"")
_LIST_OF_STRINGS = re.compile(rf"\[\s*+(?:(?:{_STRING})[\s,]*+)*+\]")  # NumPy prints no commas


class InvalidCell(UserError):
    """Rejects the cell's row. Any other `UserError` ends the reading."""


@dataclass(frozen=True)
class FormattedNumber:
    """A workbook's number with the text that its format displays."""

    value: float
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class UnsavedFormula:
    reference: str  # such as D2

    def build_error(self) -> UserError:
        return UserError(
            f"Cell {self.reference} holds a formula without a saved value. "
            "Open the workbook in a spreadsheet program and save it, so that its formulas are calculated."
        )


def parse_text(cell: Any) -> str:
    if not isinstance(cell, str):
        cell = _convert_to_string(cell)
    if not (cell.isascii() and cell.isprintable()):
        cell = _UNUSUAL_SPACE.sub(" ", _UNPRINTABLE.sub("", cell)).replace("\r\n", "\n")
        cell = unicodedata.normalize("NFC", cell)
    if (text := str(cell.strip())) in SPREADSHEET_ERRORS:
        raise InvalidCell(f"A cell holds the spreadsheet error {text}.")
    return text


def _convert_to_string(cell: Any) -> str:
    if cell is None:
        return ""
    if isinstance(cell, float):  # tools store a column of whole numbers with gaps as floats
        return "" if math.isnan(cell) else str(int(cell) if cell.is_integer() else cell)
    if isinstance(cell, dict | list):
        raise InvalidCell(
            f"A cell holds a {'list' if isinstance(cell, list) else 'nested object'}, not text."
        )
    if isinstance(cell, UnsavedFormula):
        raise cell.build_error()
    return cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)


def is_missing_value(cell: Any) -> bool:
    """Whether the whole cell is a word for "no value". Only capital NA is: Na and na are words."""
    return (
        isinstance(cell, str) and len(cell) < 16 and (cell.strip().lower() in MISSING_VALUES or cell == "NA")
    )


def parse_list(cell: Any) -> list[Any] | None:
    """The entries of a list, or of a list of strings as pandas writes it into CSV."""
    if isinstance(cell, list):
        return cell
    if isinstance(cell, str) and "[" in cell[:4] and _LIST_OF_STRINGS.fullmatch(cell.strip()):
        with contextlib.suppress(SyntaxError, ValueError):
            strings = re.findall(_STRING, cell)
            return [json.loads(entry) if entry[0] == '"' else ast.literal_eval(entry) for entry in strings]
    return None


def parse_texts(cell: Any) -> list[str]:
    entries = parse_list(cell)
    return [text for entry in ([cell] if entries is None else entries) if (text := parse_text(entry))]


def parse_metadata(cell: Any, depth: int = 0) -> Any:
    """The cell as a value that strict JSON can hold."""
    if isinstance(cell, str):
        return (cell if cell.isprintable() else _UNPRINTABLE.sub("", cell)).strip()
    if depth > MAX_NESTING:
        raise InvalidCell(f"The metadata is nested more than {MAX_NESTING} deep.")
    if isinstance(cell, dict):
        return {parse_metadata(str(key)): parse_metadata(value, depth + 1) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return [parse_metadata(value, depth + 1) for value in cell]
    if isinstance(cell, FormattedNumber):  # a code keeps its leading zeros, and a price stays a number
        return cell.text if re.fullmatch(r"0\d+", cell.text) else cell.value
    if isinstance(cell, float) and not math.isfinite(cell):
        return None
    if cell is None or isinstance(cell, int | float):
        return cell
    if isinstance(cell, datetime.date | datetime.time):
        return cell.isoformat().removesuffix("T00:00:00")
    return parse_metadata(_convert_to_string(cell))
