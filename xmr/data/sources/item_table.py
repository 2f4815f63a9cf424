"""The items of a source, in a temporary SQLite file so that memory does not grow with their number."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass
class SourceItem:
    """An item with its position in the source. Its images are referenced, not held."""

    line: int  # of its first row
    id: str
    split: str
    has_own_id: bool
    group: str
    image_keys: list[str]  # hashes of the files
    image_uris: list[str]
    failed_uris: list[str]  # of the images that could not be read
    texts: list[str]
    feature_keys: list[str]  # hashes of the ready image and text features
    labels: list[str]
    metadata: dict[str, Any]
    requires_text: bool

    @property
    def is_complete(self) -> bool:
        """An item whose images all failed does not become a text-only item."""
        if self.feature_keys:
            return True
        if self.image_keys:
            return bool(self.texts) or not self.requires_text
        return bool(self.texts) and not self.failed_uris


class ItemTable:
    """Items by id, in the order of their lines."""

    def __init__(self) -> None:
        self.merge_count = 0  # of the rows that joined an earlier item
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute(
            "CREATE TABLE items (line INTEGER PRIMARY KEY, id TEXT UNIQUE, given, assigned, complete, fields)"
        )

    def close(self) -> None:
        self._database.close()

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM items").fetchone()[0])

    def __iter__(self) -> Iterator[SourceItem]:
        return map(_parse_item, self._database.execute("SELECT * FROM items ORDER BY line"))

    def get(self, item_id: str) -> SourceItem | None:
        row = self._database.execute("SELECT * FROM items WHERE id = ?", (item_id,)).fetchone()
        return _parse_item(row) if row else None

    def put(self, item: SourceItem) -> None:
        """Insert or replace. `item.split` is stored as given by the source."""
        line, item_id, split, *fields = vars(item).values()
        row = (line, item_id, split, item.is_complete, json.dumps(fields))
        self._database.execute("REPLACE INTO items VALUES (?, ?, ?, '', ?, ?)", row)

    def update_fields(self, item: SourceItem) -> None:
        """Replace all but the line, id and split."""
        fields = json.dumps(list(vars(item).values())[3:])
        self._database.execute("UPDATE items SET fields = ? WHERE line = ?", (fields, item.line))

    def pop_incomplete(self) -> list[SourceItem]:
        rows = self._database.execute("DELETE FROM items WHERE NOT complete RETURNING *").fetchall()
        return list(map(_parse_item, rows))

    def clear_assigned_splits(self) -> None:
        self._database.execute("UPDATE items SET assigned = '' WHERE assigned != ''")

    def set_assigned_splits(self, splits_and_lines: Iterable[tuple[str, int]]) -> None:
        self._database.executemany("UPDATE items SET assigned = ? WHERE line = ?", splits_and_lines)

    def remove(self, lines: Iterable[int]) -> None:
        self._database.executemany("DELETE FROM items WHERE line = ?", ((line,) for line in lines))


def _parse_item(row: tuple[int, str, str, str, bool, str]) -> SourceItem:
    line, item_id, given_split, assigned_split, _, fields = row
    return SourceItem(line, item_id, given_split or assigned_split, *json.loads(fields))
