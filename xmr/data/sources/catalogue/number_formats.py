"""A number as a workbook's format displays it, for formats made of digit placeholders and literals."""

from __future__ import annotations

import functools
import re
from decimal import ROUND_HALF_UP, Decimal

_TOKEN = re.compile(r'"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|\[[^\]]*\]|[_*].|(?P<plain>.)', re.S)
Token = tuple[bool, str]  # whether it is a digit placeholder, and its text


@functools.lru_cache(256)
def _parse_format(code: str) -> tuple[list[Token], list[Token], bool] | None:
    """The tokens before and after the decimal point, and whether thousands are grouped."""
    parts: list[list[Token]] = [[]]
    is_grouped = False
    for match in _TOKEN.finditer(code):
        plain = match["plain"] or ""
        if plain == ";":  # the sections for negative numbers, zero and text follow
            break
        if plain and plain in "%?@EeGg":  # percentages, fractions, text, exponents and General
            return None
        if plain == "," and parts[-1] and parts[-1][-1][0]:
            is_grouped = True
        elif plain == "." and len(parts) == 1:
            parts.append([])
        else:
            parts[-1].append((plain in ("0", "#"), plain or match["quoted"] or match["escaped"] or ""))
    if not any(is_digit for is_digit, _ in parts[0]):
        return None
    return parts[0], parts[1] if len(parts) > 1 else [], is_grouped


def format_number(value: float, code: str) -> str | None:
    """None for a negative number or another kind of format."""
    if not 0 <= value < 1e15 or (parsed := _parse_format(code)) is None:
        return None
    whole_tokens, fraction_tokens, is_grouped = parsed
    decimals = min(sum(is_digit for is_digit, _ in fraction_tokens), 12)
    rounded = Decimal(str(value)).quantize(Decimal(10) ** -decimals, ROUND_HALF_UP)
    whole, _, fraction = format(rounded, ",f" if is_grouped else "f").partition(".")
    first_placeholder = next(index for index, (is_digit, _) in enumerate(whole_tokens) if is_digit)
    digits, output = list(whole.lstrip("0")), []
    for index, (is_digit, text) in reversed(list(enumerate(whole_tokens))):
        if is_digit:
            taken = digits if index == first_placeholder else digits[-1:]  # the first takes all that is left
            text, digits = "".join(taken) or text.strip("#"), digits[: -len(taken)]
        output.append(text)
    remaining = iter(fraction.rstrip("0"))
    suffix = "".join(
        next(remaining, text.strip("#")) if is_digit else text for is_digit, text in fraction_tokens
    )
    return "".join(reversed(output)) + (f".{suffix}" if fraction_tokens else "")
