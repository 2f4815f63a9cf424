"""Items' fields as numbers, dates and booleans. They are stored as the source spells them.

A spelling has two readings, one per convention: a decimal point or a decimal comma, and month first or day
first. A reading is NaN where the spelling is invalid under that convention.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

import regex

Scalar = str | int | float | bool
Readings = tuple[float, float]
Parser = Callable[[Scalar], Readings]

INVALID = (math.nan, math.nan)
MAX_CHARACTERS = 64  # of a number or a date

_CURRENCY = r"(?:[A-Z]{0,3}\p{Sc}|[A-Z]{3}|Rs\.?|kr\.?|zł|Kč|Ft|円|元)"
_AMOUNT = regex.compile(
    rf"([-+]?)\s*{_CURRENCY}?\s*([-+]?)([\d.,'\u2019 ]*\d)(?:[.,]-)?\s*(?:{_CURRENCY}|%)?"
)
_SCIENTIFIC = re.compile(r"[-+]?\d+([.,]\d+)?[eE][-+]?\d{1,2}")
_NUMBER_FORMS = [
    re.compile(
        rf"(\d*|[1-9]\d{{0,2}}(?:[{group}'\u2019 ]\d{{2,3}})*[{group}'\u2019 ]\d{{3}})(?:\{point}(\d+))?"
    )
    for point, group in (".,", ",.")
]
_NUMERIC_DATE = re.compile(r"(\d{1,4})([-/.])(\d{1,2})\2(\d{1,4})(?:[ T,]+(.+))?")
_TIME_FORMATS = ("%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M:%S %p")
_NAMED_MONTH_FORMATS = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "y", "1", "1.0"), 1.0),
    **dict.fromkeys(("false", "no", "n", "0", "0.0"), 0.0),
}


def flatten_fields(value: Any, name: str = "") -> Iterator[tuple[str, Scalar]]:
    """Every non-empty value with its field's name. A nested object gives `outer.inner`."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from flatten_fields(inner, f"{name}.{key}" if name else key)
    elif isinstance(value, list):
        for inner in value:
            yield from flatten_fields(inner, name)
    elif value is not None and value != "":
        yield name, value


def parse_number(value: Scalar) -> Readings:
    text = " ".join(str(value).replace("\N{MINUS SIGN}", "-").split())
    if isinstance(value, bool) or len(text) > MAX_CHARACTERS:
        return INVALID
    if not isinstance(value, str) or _SCIENTIFIC.fullmatch(text):
        return (float(text.replace(",", ".")),) * 2
    if not (amount := _AMOUNT.fullmatch(text)):
        return INVALID
    sign = -1 if "-" in amount[1] + amount[2] else 1
    point, comma = (
        sign * float(f"0{re.sub(r'\D', '', parts[1])}.{parts[2] or 0}") if parts else math.nan
        for parts in (form.fullmatch(amount[3]) for form in _NUMBER_FORMS)
    )
    return point, comma


def parse_date(value: Scalar) -> Readings:
    """As Unix times. A date without a time zone is in UTC."""
    if not isinstance(value, str) or len(value) > MAX_CHARACTERS or value.strip().isdecimal():
        return INVALID
    text = value.strip()
    with contextlib.suppress(ValueError):
        return (_convert_to_timestamp(datetime.fromisoformat(text)),) * 2
    if not (parts := _NUMERIC_DATE.fullmatch(text)):
        words = " ".join(re.split(r"[\s,.-]+", text))
        return (_parse_formats(words, _NAMED_MONTH_FORMATS) if re.search(r"\d", words) else math.nan,) * 2
    first, second, third, time = parts[1], parts[3], parts[4], parts[5]
    year = "%y" if len(third) == 2 else "%Y"
    orders = ("%Y %m %d",) * 2 if len(first) == 4 else (f"%m %d {year}", f"%d %m {year}")
    month_first, day_first = (
        _parse_formats(f"{first} {second} {third} {time}", tuple(f"{order} {t}" for t in _TIME_FORMATS))
        if time
        else _parse_formats(f"{first} {second} {third}", (order,))
        for order in orders
    )
    # No common convention writes the month first between dots.
    return (day_first if parts[2] == "." else month_first), day_first


def parse_boolean(value: Scalar) -> Readings:
    return (_BOOLEANS.get(str(value).strip().lower(), math.nan),) * 2


def _parse_formats(text: str, formats: tuple[str, ...]) -> float:
    for format_ in formats:
        with contextlib.suppress(ValueError):
            return _convert_to_timestamp(datetime.strptime(text, format_))
    return math.nan


def _convert_to_timestamp(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
