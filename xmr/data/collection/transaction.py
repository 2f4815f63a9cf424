"""Applies changes to a snapshot in memory, and gives the rows that one commit must write."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from xmr.core.errors import NotFound, UserError
from xmr.data.collection import rules
from xmr.data.collection.rows import (
    CONTENT_SCHEMA,
    SETTINGS_KEY,
    TABLE_SCHEMA,
    CollectionSettings,
    SourceRecord,
    compute_row_checksums,
    fill_columns,
    hash_id,
    replace_columns,
)
from xmr.data.collection.rules import ItemState
from xmr.data.collection.snapshot import BATCH_ROWS, Snapshot

MAX_REMOVED_FRACTION = 0.5


class TooManyRemovals(UserError):
    """A sync would remove over `MAX_REMOVED_FRACTION` of the items."""


@dataclass(frozen=True)
class SourceListing:
    """Every id that the source has now."""

    record: SourceRecord
    content_hashes: Mapping[str, str]  # by id
    rejected_ids: set[str] = field(default_factory=set)  # their items stay as they are
    force: bool = False


@dataclass(frozen=True)
class Change:
    """Applied whole or not at all. With `source` it is a sync, and `rows` needs only the changed rows."""

    rows: pa.Table = field(default_factory=CONTENT_SCHEMA.empty_table)
    deleted_ids: Sequence[str] = ()
    images: Mapping[str, bytes] = field(default_factory=dict)  # by key; those not stored yet
    source: SourceListing | None = None


@dataclass
class ChangeCounts:
    added: int = 0
    changed: int = 0
    removed: int = 0
    version: int = field(default=0, compare=False)  # of the collection, after the commit


@dataclass
class Transaction:
    states: dict[str, ItemState]  # by key, as of the changes applied so far
    settings: CollectionSettings | None = None  # to be written
    # For each key to write: the table and row index of its content, or None if it is deleted.
    _contents: dict[str, tuple[pa.Table, int] | None] = field(default_factory=dict)

    @classmethod
    def begin(cls, snapshot: Snapshot, changes: Sequence[Change]) -> Transaction:
        if any(change.source for change in changes):
            return cls(snapshot.read_states(), snapshot.settings)
        ids = (item_id for c in changes for item_id in (*c.rows["id"].to_pylist(), *c.deleted_ids))
        return cls(snapshot.read_states(set(map(hash_id, ids))))

    @property
    def is_empty(self) -> bool:
        return not self._contents and self.settings is None

    def apply(self, change: Change) -> ChangeCounts:
        """If this raises, the transaction is unchanged."""
        row_indexes = {item_id: index for index, item_id in enumerate(change.rows["id"].to_pylist())}
        if change.source:
            updates = plan_sync(self.states, change.source)
            # A row is absent only if a PUT restored its item during the sync. The next sync applies it.
            updates = {key: new for key, new in updates.items() if new.deleted or new.id in row_indexes}
            self.settings = (self.settings or CollectionSettings()).model_copy(
                update={"source": change.source.record}
            )
        else:
            updates = self._plan_writes(change, row_indexes)
        counts = ChangeCounts()
        for key, new in updates.items():
            old = self.states.get(key)
            if old is None or old.deleted:
                counts.added += not new.deleted
            elif new.deleted:
                counts.removed += 1
            else:
                counts.changed += not change.source or old.content_hash != new.content_hash
            self.states[key] = new
            self._contents[key] = None if new.deleted else (change.rows, row_indexes[new.id])
        return counts

    def mark_deleted(self, item_id: str) -> None:
        """Like a delete through the API, but the item need not exist."""
        state = self.states.get(key := hash_id(item_id)) or ItemState(item_id, "api", True, None, None)
        self.states[key], self._contents[key] = rules.apply_delete(state), None

    def erase_ids(self) -> int:
        """Leave only the key of each deleted item. Returns how many still had an id."""
        keys = [key for key, state in self.states.items() if state.deleted and state.id is not None]
        for key in keys:
            self.states[key], self._contents[key] = self.states[key]._replace(id=None), None
        return len(keys)

    def build_batches(self, version: int) -> Iterator[pa.RecordBatch]:
        for _, group in itertools.groupby(self._contents.items(), lambda entry: entry[1] and id(entry[1][0])):
            for entries in itertools.batched(group, BATCH_ROWS):
                keys = [key for key, _ in entries]
                columns = {"key": keys}
                if contents := [content for _, content in entries if content]:
                    rows = _take_rows(contents[0][0], [index for _, index in contents])
                    columns |= dict(zip(rows.column_names, rows.columns, strict=True))
                states = map(list, zip(*map(self.states.get, keys), strict=True))
                yield from _build_batches(
                    columns | dict(zip(ItemState._fields, states, strict=True)), version
                )
        if self.settings is not None:
            row = {"key": [SETTINGS_KEY], "metadata": [self.settings.model_dump_json()], "deleted": [True]}
            yield from _build_batches(row, version)

    def _plan_writes(self, change: Change, row_indexes: Mapping[str, int]) -> dict[str, ItemState]:
        updates, content_hashes = {}, change.rows["content_hash"].to_pylist()
        for item_id, index in row_indexes.items():
            key = hash_id(item_id)
            updates[key] = rules.apply_put(self.states.get(key), item_id, content_hashes[index])
        for item_id in change.deleted_ids:
            if not rules.is_live(self.states.get(key := hash_id(item_id))):
                raise NotFound(f"There is no item {item_id!r}.")
            updates[key] = rules.apply_delete(self.states[key])
        return updates


def plan_sync(states: Mapping[str, ItemState], source: SourceListing) -> dict[str, ItemState]:
    """The new state of each key that the sync changes."""
    updates, listed_keys = {}, set(map(hash_id, source.rejected_ids))
    for item_id, content_hash in source.content_hashes.items():
        listed_keys.add(key := hash_id(item_id))
        if (state := rules.apply_source_row(states.get(key), item_id, content_hash)) != states.get(key):
            updates[key] = state
    removed_count = 0
    for key, state in states.items():
        if key not in listed_keys and (removed := rules.apply_source_removal(state)) != state:
            updates[key] = removed
            removed_count += not state.deleted
    item_count = sum(not state.deleted for state in states.values())
    if removed_count > MAX_REMOVED_FRACTION * item_count and not source.force:
        raise TooManyRemovals(
            f"{source.record.uri} lacks {removed_count:,} of the {item_count:,} served items. "
            "To remove them, run `xmr sync` with --force."
        )
    return updates


def _take_rows(table: pa.Table, indexes: list[int]) -> pa.Table:
    """`Table.take` concatenates all chunks, which would load a memory-mapped table whole."""
    runs = itertools.groupby(enumerate(indexes), lambda pair: pair[1] - pair[0])
    slices = (table.slice(run[0][1], len(run)) for run in (list(run) for _, run in runs))
    return pa.concat_tables(slices).combine_chunks()


def _build_batches(columns: dict[str, Any], version: int) -> list[pa.RecordBatch]:
    rows = fill_columns(columns | {"version": [version] * len(columns["key"])}, TABLE_SCHEMA)
    return list(replace_columns(rows, checksum=compute_row_checksums(rows)).to_batches())
