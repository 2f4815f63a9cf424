"""The labels in one column: lists, category paths, class numbers, or yes and no."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from xmr.core.errors import UserError
from xmr.data.sources.catalogue.cells import InvalidCell, is_missing_value, parse_list, parse_text
from xmr.data.sources.catalogue.html_text import decode_entities
from xmr.data.sources.record import normalize_name

MAX_KNOWN_CELLS = 1 << 14
CHECK_MARKS = set("✓✔✅☑√○◯●•")
YES = {"1", "true", "t", "yes", "y", "x", "+", "ja", "j", "wahr", "oui", "vrai", "si", "sí", "是", "☒"}
NO = {"", "0", "-1", "false", "f", "no", "n", "nein", "falsch", "non", "faux", "否"}
NO |= set("\u2013\u00d7✗✘✕❌☐")
FLAG_VALUES = YES | NO | CHECK_MARKS
_PATH_SEPARATOR = re.compile(r"(?<![-=<])\s*(?:>+|\u203a|»)\s*(?!=)")
_ANNOTATION_KEY = re.compile(r"choices|\w*labels|taxonomy")  # in Label Studio's JSON


def normalize_flag(cell: Any) -> str:
    return _normalize_flag(str(cell) if isinstance(cell, list | dict) else cell)


@functools.lru_cache(1024)
def _normalize_flag(cell: Any) -> str:
    return "" if is_missing_value(cell) else re.sub(r"[.,]0+$|\ufe0f", "", normalize_name(parse_text(cell)))


def find_yes_values(values: set[str]) -> set[str]:
    """Of a yes/no column with these normalized `values`. Beside check marks alone, x is a cross."""
    is_cross = "x" in values and values > {"x"} and values <= CHECK_MARKS | {"x"}
    return CHECK_MARKS if is_cross else YES | CHECK_MARKS


def expand_category_path(label: str) -> list[str]:
    """`Nature > Coast` gives `Nature` and `Nature > Coast`."""
    levels = _PATH_SEPARATOR.split(label)
    if len(levels) == 1 or not all(levels):
        return [label]
    return [" > ".join(levels[:depth]) for depth in range(1, len(levels) + 1)]


class LabelSplitter:
    """Splits the cells of one column, and remembers their entries to detect another separator."""

    def __init__(self, separator: str | None, class_names: list[str] | None) -> None:
        self._separator = {"\\n": "\n", "\\t": "\t"}.get(separator or "", separator or "|")
        self._pattern = re.compile(rf"(?<!\\){re.escape(self._separator)}")
        self._is_separator_certain = separator is not None or class_names is not None
        self._class_names = class_names
        self._first_lines: dict[str, int] = {}  # of each entry
        self._known_cells: dict[str, list[str]] = {}  # most cells repeat

    def split_cell(self, cell: Any, line: int) -> list[str]:
        if not isinstance(cell, str):
            return self._parse_cell(cell, line)
        if (labels := self._known_cells.get(cell)) is None:
            labels = self._parse_cell(cell, line)
            if len(self._known_cells) < MAX_KNOWN_CELLS:
                self._known_cells[cell] = labels
        return labels

    def _parse_cell(self, cell: Any, line: int) -> list[str]:
        if isinstance(cell, str) and re.match(r"\s*(\[\s*)?\{|\s*\[[\d\s,]+\]", cell):
            with contextlib.suppress(ValueError, RecursionError):
                cell = json.loads(cell)
        entries = list(_flatten_annotations(cell)) if isinstance(cell, dict | list) else parse_list(cell)
        if entries is None:
            text, escaped = decode_entities(parse_text(cell)), f"\\{self._separator}"
            entries = [entry.replace(escaped, self._separator) for entry in self._pattern.split(text)]
        # As in ready features, -1 is no label.
        labels = [text for entry in entries if (text := parse_text(entry)) not in ("", "-1")]
        self._is_separator_certain |= len(labels) > 1
        for label in labels:
            self._first_lines.setdefault(label, line)
        return list(map(self._get_class_name, labels)) if self._class_names else labels

    def _get_class_name(self, number: str) -> str:
        names = self._class_names or []
        if not (number.isdecimal() and int(number) < len(names)):
            raise InvalidCell(
                f"The class number {number} is not among the schema's {len(names)} class names."
            )
        return names[int(number)]

    def refuse_other_separators(self) -> None:
        if self._is_separator_certain:
            return
        for mark in ",;\n/+ ":
            parts = {
                entry: set(filter(None, map(normalize_name, entry.split(mark))))
                for entry in self._first_lines
                if len(expand_category_path(entry)) == 1 or mark in ",;"
            }
            if entry := next(_iter_joined_labels(parts, is_usual_mark=mark in ",;\n"), None):
                raise UserError(
                    f"Line {self._first_lines[entry]} has the label {entry!r}, which may be several. "
                    f"Pass --label-separator {mark!r} if it is, or --label-separator '|' if it is one."
                )


def _iter_joined_labels(parts: dict[str, set[str]], is_usual_mark: bool) -> Iterator[str]:
    """The entries that may be several labels, given each entry's `parts`."""
    standalone = {name for names in parts.values() if len(names) == 1 for name in names}
    joined = {entry: names for entry, names in parts.items() if len(names) > 1}
    counts = Counter(name for names in set(map(frozenset, joined.values())) for name in names)
    recurring = [entry for entry, names in joined.items() if all(counts[name] > 1 for name in names)]
    if is_usual_mark:  # `red, blue` where `red` also stands alone, or where both recur elsewhere
        yield from (entry for entry, names in joined.items() if names & standalone)
        yield from recurring
        return
    # `car park` and `AC/DC` are ordinary labels, so most joined entries must contain another label.
    if 2 * sum(not names.isdisjoint(standalone) for names in joined.values()) >= len(joined):
        yield from (entry for entry, names in joined.items() if names <= standalone)
    if len(recurring) > len(counts) and len({len(joined[entry]) for entry in recurring}) > 1:
        yield from recurring


def _flatten_annotations(value: Any) -> Iterable[Any]:
    if isinstance(value, list):
        return [label for entry in value for label in _flatten_annotations(entry)]
    if not isinstance(value, dict):
        return [value]
    if not (key := next(filter(_ANNOTATION_KEY.fullmatch, value), None)):
        raise InvalidCell("The labels are a JSON object without the key 'choices' or 'labels'.")
    if key == "taxonomy":
        return [" > ".join(map(str, path)) for path in value[key] if isinstance(path, list)]
    return _flatten_annotations(value[key])
