"""The rows of a source that cannot be used, and how many of them are too many."""

from __future__ import annotations

import csv
import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from xmr.core.errors import UserError
from xmr.core.storage import Location

MAX_INITIAL_REJECTS = 1000  # a source that starts with this many rejects is not read to its end


class Reject(NamedTuple):
    line: int
    id: str
    image: str
    cause: str


@dataclass
class Rejects:
    max_fraction: float  # of the rows
    file: Location | None = None
    rows: list[Reject] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Reject]:
        return iter(self.rows)

    def check(self, row_count: int, item_count: int | None = None) -> None:
        """Raise if these exceed `max_fraction` of `row_count`, or if no item is left."""
        if item_count is None:
            item_count = row_count - len(self)
        if len(self) <= self.max_fraction * row_count and item_count > 0:
            return
        self.save()
        cause, count = Counter(row.cause for row in self.rows).most_common(1)[0]
        example = next(row for row in self.rows if row.cause == cause)
        where = f"line {example.line}" + (f" ({example.image})" if example.image else "")
        raise UserError(
            f"{len(self):,} of {row_count:,} rows are unusable "
            f"(--max-rejects allows {self.max_fraction:.0%}). "
            f"{count:,} are like {where}: {cause}" + (f"\nAll are listed in {self.file}" if self.file else "")
        )

    def save(self) -> None:
        if self.file is None:
            return
        if not self.rows:
            self.file.delete()
            return
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(Reject._fields)
        writer.writerows([row.line, *map(_escape_formula, row[1:])] for row in sorted(self.rows))
        self.file.write_bytes(text.getvalue().encode("utf-8-sig"))  # the mark tells Excel the encoding


def _escape_formula(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
