"""Where a table's header is, and which of its columns has which role."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from xmr.core.errors import UserError
from xmr.data.sources.catalogue.cells import is_missing_value
from xmr.data.sources.catalogue.column_names import (
    DESCRIPTION_PATTERN,
    EXTRA_IMAGE_PATTERN,
    NAME_PATTERNS,
    find_matches,
    get_column_key,
)
from xmr.data.sources.catalogue.shops import ExportFormat, detect_export_format
from xmr.data.sources.catalogue.table import Grid, Table, parse_header
from xmr.data.sources.image_files import IMAGE_SUFFIX_PATTERN
from xmr.data.sources.options import COLUMN_FIELDS, SourceOptions

MAX_HEADER_LINE = 50
SAMPLE_ROWS = 50
MAX_LISTED_COLUMNS = 300
MIN_PROSE_WORDS = 3
CONTENT_ROLES = ("image", "text", "labels")  # a column has two of these only if options say so
_IMAGE_REFERENCE = re.compile(rf"{IMAGE_SUFFIX_PATTERN}(?:$|[?,;|'\"])", re.I)


class Column(NamedTuple):
    name: str  # as the option spells it, or else the header
    position: int


class HeaderScore(NamedTuple):
    """The higher, the likelier that a line is the header."""

    given_count: int  # of the columns that the options name
    role_count: int
    has_image: bool
    has_text: bool
    cell_count: int


@dataclass(frozen=True)
class ColumnMapping:
    roles: dict[str, list[Column]]  # by option name
    export_format: ExportFormat
    unused_names: list[str]

    def get_names(self) -> dict[str, list[str]]:
        return {role: [column.name for column in columns] for role, columns in self.roles.items() if columns}


def score_header(cells: Sequence[Any], options: SourceOptions) -> HeaderScore:
    keys = [get_column_key(name[:200]) for name in parse_header(cells) if name]
    given_count, roles = 0, set()
    for role, option in COLUMN_FIELDS.items():
        if (given := getattr(options, option)) is not None:
            count = sum(get_column_key(name) in keys for name in _split_names(given, keys))
            given_count += count
        else:
            count = sum(len(find_matches(pattern, keys)) for pattern in NAME_PATTERNS.get(role, ()))
        if count:
            roles.add(role)
    return HeaderScore(given_count, len(roles), "image" in roles, "text" in roles, len(keys))


def find_header(top: Grid, options: SourceOptions) -> tuple[HeaderScore, int, list[str]]:
    """The first line with the best score, its number and its names. Titles and notes may stand above it."""
    lines = [(score_header(cells, options), line, cells) for line, cells in top]
    score, line, cells = max([(score_header([], options), 0, []), *lines], key=lambda entry: entry[0])
    return score, line, parse_header(cells)


def map_columns(table: Table, options: SourceOptions) -> ColumnMapping:
    """Options come first, then usual names, then the cells. Raises where these leave a choice open."""
    if not any(table.header):
        raise UserError("The catalogue is empty.")
    mapper = _ColumnMapper(table)
    roles: dict[str, list[Column]] = {}
    given = {role: getattr(options, option) for role, option in COLUMN_FIELDS.items()}
    keeps_all = get_column_key(given["metadata"] or "") == "all" and "all" not in mapper.keys
    for role, names in given.items():
        if names is not None and not (role == "metadata" and keeps_all):
            roles[role] = mapper.find_given(role, names)
    for role in NAME_PATTERNS:
        if role not in roles:
            taken = {column.position for other in CONTENT_ROLES for column in roles.get(other, ())}
            roles[role] = mapper.find_usual(role, taken if role in CONTENT_ROLES else set())
    if given["image"] is None and not roles["image"]:
        roles["image"] = mapper.find_image_by_cells() or (roles["id"] if options.image_folder else [])
        if given["text"] is None:  # a column `name` may hold the names of files
            roles["text"] = [column for column in roles["text"] if column not in roles["image"]]
    unused = mapper.list_unused(roles)
    if keeps_all:
        roles["metadata"], unused = unused, []
    roles.setdefault("metadata", [])
    if not roles["image"] and not roles["text"]:
        raise mapper.build_missing_error({"image": "image", "text": "text"})
    if not roles["text"] and given["text"] is None:
        mapper.refuse_unused_prose(unused)
    for column in itertools.chain(*roles.values()):
        if mapper.keys.count(mapper.keys[column.position]) > 1:
            raise UserError(f"Two columns are named {column.name!r}. Rename or remove one.")
    ordered_roles = {role: roles[role] for role in COLUMN_FIELDS}
    return ColumnMapping(ordered_roles, mapper.export_format, [column.name for column in unused])


class _ColumnMapper:
    def __init__(self, table: Table) -> None:
        self._table = table
        self.keys = [get_column_key(name) for name in table.header]
        self.export_format = detect_export_format(self.keys)

    def find_given(self, role: str, names: str) -> list[Column]:
        columns = []
        for name in _split_names(names, self.keys):
            if get_column_key(name) not in self.keys:
                raise self.build_missing_error({role: name})
            columns.append(Column(name, self.keys.index(get_column_key(name))))
        if role in ("id", "split", "group") and len(columns) > 1:
            raise UserError(f"--{role} takes one column.")
        if role == "image" and columns and self.export_format.repeats_id_for_variants:
            extras = set(find_matches(EXTRA_IMAGE_PATTERN, self.keys)) - {c.position for c in columns}
            columns += self._get_columns(sorted(extras))
        return columns

    def find_usual(self, role: str, taken: set[int]) -> list[Column]:
        keys = ["" if position in taken else key for position, key in enumerate(self.keys)]
        patterns = self.export_format.name_patterns.get(role, NAME_PATTERNS[role])
        tiers = [matches for pattern in patterns if (matches := find_matches(pattern, keys))]
        if not tiers:
            return []
        positions = tiers[0]
        if role == "labels" and not re.fullmatch("labels?", keys[positions[0]]):
            positions = next((tier for tier in tiers if self._has_several_values(tier[0])), positions)
        if role == "text":
            descriptions = find_matches(DESCRIPTION_PATTERN, keys)
            return self._get_columns(sorted(positions, key=descriptions.__contains__))
        if len({keys[position] for position in positions}) > 1:
            raise self._build_ambiguity_error(role, positions)
        return self._get_columns(positions + (find_matches(EXTRA_IMAGE_PATTERN, keys) * (role == "image")))

    def find_image_by_cells(self) -> list[Column]:
        """The column, of any name, whose cells mostly hold image files."""
        positions = [
            position
            for position, cells in self._sample_cells(range(len(self.keys))).items()
            if 2 * sum(map(_is_image_reference, cells)) > len(cells)
        ]
        if len(positions) > 1:
            raise self._build_ambiguity_error("image", positions)
        return self._get_columns(positions)

    def refuse_unused_prose(self, unused: list[Column]) -> None:
        for position, cells in self._sample_cells([column.position for column in unused]).items():
            if 2 * sum(len(str(cell).split()) >= MIN_PROSE_WORDS for cell in cells) > len(cells):
                name = self._table.header[position]
                raise UserError(
                    f"The catalogue has no column 'text', but {name!r} may hold texts. "
                    f"Pass --text {name!r} if it does, or --text '' for items without texts."
                )

    def list_unused(self, roles: dict[str, list[Column]]) -> list[Column]:
        used = {column.position for column in itertools.chain(*roles.values())}
        return self._get_columns(p for p, key in enumerate(self.keys) if key and p not in used)

    def build_missing_error(self, names: dict[str, str]) -> UserError:
        header = [repr(name[:40]) for name in self._table.header if name]
        omitted_count = len(header[MAX_LISTED_COLUMNS:])
        listing = ", ".join(header[:MAX_LISTED_COLUMNS]) + (
            f" and {omitted_count:,} more" * (omitted_count > 0)
        )
        return UserError(
            f"The catalogue has no column {' or '.join(map(repr, names.values()))}. Its columns: {listing}. "
            f"Name yours with {' '.join(f'--{role} COLUMN' for role in names)}."
        )

    def _build_ambiguity_error(self, role: str, positions: list[int]) -> UserError:
        names = " and ".join(repr(column.name) for column in self._get_columns(positions))
        return UserError(f"The columns {names} could each hold the {role}. Choose with --{role} COLUMN.")

    def _get_columns(self, positions: Iterable[int]) -> list[Column]:
        return [Column(self._table.header[position], position) for position in positions]

    def _sample_cells(self, positions: Sequence[int]) -> dict[int, list[Any]]:
        """The non-empty ones of the first rows."""
        rows = list(itertools.islice(self._table.read_rows(positions), SAMPLE_ROWS)) if positions else []
        return {p: [row.cells[p] for row in rows if row.cells[p] not in (None, "")] for p in positions}

    def _has_several_values(self, position: int) -> bool:
        values = set()
        for row in self._table.read_rows([position]):
            if (cell := row.cells[position]) not in (None, "") and not is_missing_value(cell):
                values.add(str(cell).strip().casefold())
            if len(values) > 1:
                return True
        return False


def _is_image_reference(cell: Any) -> bool:
    if isinstance(cell, dict):
        return isinstance(cell.get("bytes"), bytes) or _is_image_reference(cell.get("path"))
    text = str(cell) if isinstance(cell, str | list) else ""
    return "<" not in text and bool(_IMAGE_REFERENCE.search(text))  # a description may embed an image


def _split_names(names: str, keys: Sequence[str]) -> list[str]:
    """At commas, except those within a column's own name."""
    parts, result = names.split(","), []
    while parts:
        counts = range(len(parts), 0, -1)
        count = next((count for count in counts if get_column_key(",".join(parts[:count])) in keys), 1)
        result.append(",".join(parts[:count]).strip())
        del parts[:count]
    return [name for name in result if name]
