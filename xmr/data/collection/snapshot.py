"""Reads one version of a collection."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import lance
import pyarrow as pa
import pyarrow.compute as pc

from xmr.core.errors import RunError
from xmr.data.collection.rows import SETTINGS_KEY, CollectionSettings, compute_row_checksums
from xmr.data.collection.rules import ItemState

BATCH_ROWS = 2048
MAX_FILTER_KEYS = 1000  # for more, a scan is faster than a filter


class CollectionUnreadable(RunError):
    """The collection is damaged, its store is unreachable, or the version has been cleaned up."""

    def __init__(self, uri: str, cause: object) -> None:
        super().__init__(
            f"The collection in {uri.removesuffix('/items.lance')} is damaged or unreachable: "
            f"{str(cause).partition('\n')[0][:300]}. If it is damaged, restore that directory "
            "from a backup, or delete it and run `xmr sync MODEL SOURCE`."
        )


@contextlib.contextmanager
def translate_read_errors(uri: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, pa.ArrowException) as error:
        raise CollectionUnreadable(uri, error) from error


@dataclass(frozen=True, eq=False)
class Snapshot:
    table: lance.LanceDataset

    @property
    def version(self) -> int:
        return int(self.table.version)

    @property
    def collection_id(self) -> str:
        """Differs for a collection that was deleted and created again."""
        return str(self.table.schema.metadata[b"collection_id"].decode())

    @functools.cached_property
    def fragment_ids(self) -> list[int]:
        return [fragment.fragment_id for fragment in self.table.get_fragments()]

    @functools.cached_property
    def settings(self) -> CollectionSettings:
        for rows in self._scan(filter=f"key = '{SETTINGS_KEY}'"):
            return CollectionSettings.model_validate_json(rows["metadata"][0].as_py())
        return CollectionSettings()

    def count_changes(self, since_version: int) -> int:
        with translate_read_errors(self.table.uri):
            return int(self.table.count_rows(f"version > {since_version}"))

    def count_items(self) -> int:
        with translate_read_errors(self.table.uri):
            return int(self.table.count_rows("NOT deleted"))

    def read_states(self, keys: Collection[str] | None = None) -> dict[str, ItemState]:
        """By key, deleted items included. With `keys`, the result has at least those that exist."""
        condition = _build_key_filter(keys) or f"key != '{SETTINGS_KEY}'"
        with translate_read_errors(self.table.uri):
            rows = self.table.to_table(columns=["key", *ItemState._fields], filter=condition)
            row_keys, *fields = (column.to_pylist() for column in rows.columns)
        return dict(zip(row_keys, map(ItemState, *fields), strict=True))

    def read_items(self, keys: Collection[str] | None = None) -> Iterator[pa.Table]:
        """The live items, or those of them in `keys`, in batches of `TABLE_SCHEMA`."""
        for rows in self._scan(filter=_build_key_filter(keys)):
            if keys is not None:
                rows = rows.filter([key in keys for key in rows["key"].to_pylist()])
            if len(live_rows := rows.filter(pc.invert(rows["deleted"]))):
                yield live_rows

    def read_changes(self, since_version: int, old_fragment_ids: Collection[int] = ()) -> Iterator[pa.Table]:
        """The rows written after `since_version`: live items, deleted items and the settings.

        `old_fragment_ids` are those of that version. They hold no later row, so they are not read.
        """
        if not (
            fragments := [f for f in self.table.get_fragments() if f.fragment_id not in old_fragment_ids]
        ):
            return
        is_large = sum(fragment.physical_rows for fragment in fragments) > MAX_FILTER_KEYS
        for rows in self._scan(
            fragments=fragments, filter=f"version > {since_version}" if is_large else None
        ):
            if len(changed_rows := rows.filter(pc.greater(rows["version"], since_version))):
                yield changed_rows

    def read_image_keys(self) -> set[str]:
        with translate_read_errors(self.table.uri):
            return set(pc.list_flatten(self.table.to_table(columns=["image_keys"])["image_keys"]).to_pylist())

    def _scan(self, **options: object) -> Iterator[pa.Table]:
        """Verifies each row's checksum, and that no key occurs twice."""
        keys: set[str] = set()
        with translate_read_errors(self.table.uri):
            scanner = self.table.scanner(batch_size=BATCH_ROWS, batch_readahead=2, **options)  # type: ignore[arg-type]
            batches: list[pa.RecordBatch] = []
            for batch in scanner.to_batches():  # small fragments give small batches
                batches.append(batch)
                if sum(map(len, batches)) >= BATCH_ROWS:
                    yield _verify_rows(batches, keys)
                    batches = []
            if sum(map(len, batches)):
                yield _verify_rows(batches, keys)


def _build_key_filter(keys: Collection[str] | None) -> str | None:
    """Keys are hexadecimal, so no user's text enters the filter."""
    return f"key IN ({', '.join(map(repr, keys))})" if keys and len(keys) <= MAX_FILTER_KEYS else None


def _verify_rows(batches: list[pa.RecordBatch], keys: set[str]) -> pa.Table:
    rows = pa.Table.from_batches(batches).replace_schema_metadata()
    rows.validate(full=True)  # Arrow trusts offsets, and damaged ones would crash the process
    if compute_row_checksums(rows) != rows["checksum"].to_pylist():
        raise ValueError("a row does not match its checksum")
    expected_count = len(keys) + len(rows)
    keys.update(rows["key"].to_pylist())
    if len(keys) != expected_count:
        raise ValueError("an id occurs twice")
    return rows
