"""Filters over labels and fields, in MongoDB's JSON form."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from xmr.core.errors import TooLarge, UserError
from xmr.data.fields import Parser, parse_boolean, parse_date, parse_number
from xmr.data.sources.record import normalize_name
from xmr.search.gallery import Gallery
from xmr.search.gallery_field import GalleryField

MAX_DEPTH = 8  # of $and and $or
MAX_CONDITIONS = 100
MAX_VALUES = 10_000  # in all $in and $nin lists together

_RANGES = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
_OPERATORS = ("$eq", "$ne", "$in", "$nin", *_RANGES, "$exists")


def evaluate_filter(conditions: dict[str, Any], gallery: Gallery) -> np.ndarray:
    """[gallery.size] bool: the live items that pass."""
    return _FilterEvaluator(gallery).evaluate(conditions, depth=0) & gallery.alive


class _FilterEvaluator:
    def __init__(self, gallery: Gallery) -> None:
        self.gallery = gallery
        self.condition_count = 0
        self.value_count = 0

    def evaluate(self, conditions: Any, depth: int) -> np.ndarray:
        if not isinstance(conditions, dict):
            raise UserError("Invalid filter: each entry of $and and $or must be an object.")
        if depth > MAX_DEPTH:
            raise TooLarge(f"The filter nests $and and $or more than {MAX_DEPTH} deep.")
        self._count_condition(0 if conditions else 1)
        mask = np.ones(self.gallery.size, dtype=bool)
        for name, operand in conditions.items():
            if name in ("$and", "$or"):
                if not isinstance(operand, list) or not operand:
                    raise UserError(f"Invalid filter: {name} takes a non-empty list of objects.")
                combine = operator.and_ if name == "$and" else operator.or_
                mask &= functools.reduce(combine, (self.evaluate(each, depth + 1) for each in operand))
            elif not isinstance(name, str) or name.startswith("$") or operand == {}:
                raise UserError(
                    f"Invalid filter at {str(name)[:100]!r}: use $and, $or, or a field with a value."
                )
            else:
                for symbol, value in (operand if isinstance(operand, dict) else {"$eq": operand}).items():
                    mask &= self._evaluate_operator(name, symbol, value)
        return mask

    def _count_condition(self, count: int) -> None:
        self.condition_count += count
        if self.condition_count > MAX_CONDITIONS:
            raise TooLarge(f"The filter has more than {MAX_CONDITIONS} conditions.")

    def _evaluate_operator(self, name: str, symbol: str, operand: Any) -> np.ndarray:
        self._count_condition(1)
        if symbol not in _OPERATORS:
            raise UserError(f"Invalid filter: {str(symbol)[:100]!r} is not one of {', '.join(_OPERATORS)}.")
        if symbol == "$exists":
            if not isinstance(operand, bool):
                raise UserError("Invalid filter: $exists takes true or false.")
            return self.gallery.get_field(name, required=False).select_items() == operand
        field = self.gallery.get_field(name)
        if symbol in _RANGES:
            return _match_range(field, _RANGES[symbol], operand)
        if (symbol in ("$in", "$nin")) != isinstance(operand, list):
            raise UserError(
                f"Invalid filter on {name!r}: $in and $nin take a list, and no other operator does."
            )
        values = operand if isinstance(operand, list) else [operand]
        self.value_count += len(values)
        if self.value_count > MAX_VALUES:
            raise TooLarge(f"The filter has more than {MAX_VALUES:,} values.")
        return _match_values(field, values) == (symbol in ("$eq", "$in"))


def _parse_operand(value: Any) -> tuple[Parser, float] | None:
    """None for a string that is not one unambiguous number or date."""
    if not isinstance(value, str | int | float):
        raise UserError("Invalid filter: a value must be a string, a number, true or false.")
    for parser in (parse_boolean,) if isinstance(value, bool) else (parse_number, parse_date):
        if len(readings := {reading for reading in parser(value) if math.isfinite(reading)}) == 1:
            return parser, readings.pop()
    return None


def _match_range(field: GalleryField, compare: Callable[[Any, Any], Any], operand: Any) -> np.ndarray:
    if (parsed := _parse_operand(operand)) is None:
        raise UserError(
            f"Invalid filter on {field.name!r}: {str(operand)[:100]!r} is not an unambiguous number or date. "
            'Write a JSON number, or a date such as "2024-02-01".'
        )
    parser, bound = parsed
    return field.select_items([compare(values, bound) for values in field.read_as(parser)])


def _match_values(field: GalleryField, values: list[Any]) -> np.ndarray:
    """A string matches as text, and as a date if it is one. `"007"` therefore differs from `"7"`."""
    masks = [np.zeros(len(index.values), dtype=bool) for index in field.indexes]
    typed: dict[Parser, list[float]] = {}
    for value in values:
        parsed = _parse_operand(value)
        if isinstance(value, str):
            for mask, index in zip(masks, field.indexes, strict=True):
                mask[index.indexes_by_key.get(normalize_name(value), [])] = True
        if parsed and (not isinstance(value, str) or (field.type == "date" and parsed[0] is parse_date)):
            typed.setdefault(parsed[0], []).append(parsed[1])
    for parser, expected in typed.items():
        for mask, readings in zip(masks, field.read_as(parser), strict=True):
            mask |= np.isin(readings, expected)
    return field.select_items(masks)
