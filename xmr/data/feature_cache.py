"""Encoder outputs by the hash of their input, shared by all datasets and indexes of a workspace.

    cache/features/ENCODER/*.arrow

Files are immutable. A worker adds one for each batch, so a killed run loses only the batches in flight.
The entries of a small write get a file each, named by key, so other processes find them without a scan.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import sqlite3
import threading
import uuid
from collections.abc import Collection, Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from xmr.core import workspace
from xmr.core.encoder_spec import EncoderSpec, Modality
from xmr.core.storage import Location
from xmr.data.sources.files import read_ahead

CACHE_VERSION = 1  # increment it when preprocessing or the schema changes
# Change it when the decoder accepts more files: errors recorded under another value are retried.
DECODER_METADATA = {b"decoder": b"2"}
MAX_KEYED_FILES = 8  # per write or lookup
SCANNED_FILES_PER_KEY = 128  # scanning more files takes longer than encoding the input again
MIN_COMPACT_ROWS = 32
COMPACTED_FILE_BYTES = 4 << 20


def compute_content_key(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def compute_text_key(text: str) -> str:
    return compute_content_key(b"text " + text.encode())  # distinct from an image file with the same bytes


def get_cache_directory(spec: EncoderSpec, modality: Modality, is_fast: bool) -> Location:
    identity = json.dumps([CACHE_VERSION, modality, spec.model_dump(), is_fast], sort_keys=True)
    return workspace.get_home() / "cache/features" / compute_content_key(identity.encode())


def build_entry_schema(dimension: int) -> pa.Schema:
    """An undecodable image has an entry too, with its `problem`, so that the next run does not retry it."""
    features = pa.list_(pa.float32(), dimension)
    fields = {"key": pa.string(), "problem": pa.string(), "features": features, "thumbnail": pa.binary()}
    return pa.schema(fields, metadata=DECODER_METADATA)


def write_entries(directory: Location, entries: pa.Table, stem: str | None = None) -> Location:
    file = directory / f"{stem or uuid.uuid4().hex}.arrow"
    with file.create() as stream, pa.ipc.new_file(stream, entries.schema) as writer:
        writer.write_table(entries.combine_chunks())
    return file


class FeatureCache:
    """One encoder's entries. Thread-safe. The key index is a temporary SQLite file, to bound memory."""

    def __init__(self, directory: Location, dimension: int) -> None:
        self.directory, self.schema = directory, build_entry_schema(dimension)
        self._lock = threading.RLock()
        self._indexed_files: set[str] = set()
        self._listed_file_count = 0
        self._index = sqlite3.connect("", check_same_thread=False)
        self._index.executescript(
            "CREATE TABLE entries (key TEXT PRIMARY KEY, file TEXT, row INTEGER, problem TEXT) WITHOUT ROWID"
        )

    def __del__(self) -> None:
        self._index.close()

    def refresh(self, max_file_count: float = float("inf")) -> None:
        """Index the files that other processes added, unless there are more than `max_file_count`."""
        with self._lock:
            names = {file.name for file in self.directory.list_children()}
            self._listed_file_count = len(names)
            self._forget_files(self._indexed_files - names)
            if len(new_names := sorted(names - self._indexed_files)) <= max_file_count:
                self._index_files([self.directory / name for name in new_names])

    def __contains__(self, key: str) -> bool:
        """Whether an indexed file has the key."""
        return self._locate_entry(key) is not None

    def get_errors(self) -> dict[str, str]:
        """By key, of the indexed files."""
        with self._lock:
            return dict(self._index.execute("SELECT key, problem FROM entries WHERE problem != ''"))

    def add(self, entries: pa.Table) -> None:
        """Does nothing if the workspace is read-only or full: the caller has the vectors already."""
        with contextlib.suppress(OSError):
            if len(entries) > MAX_KEYED_FILES:
                self._index_files([write_entries(self.directory, entries)])
                return
            for row, key in enumerate(entries["key"].to_pylist()):
                self._index_files([write_entries(self.directory, entries.take([row]), key)])

    def find_entries(self, keys: Collection[str]) -> pa.Table:
        """The entries that exist, in any order. The cost is bounded by `len(keys)`."""
        tables = [self._read_indexed(keys)]
        missing = set(keys).difference(tables[0]["key"].to_pylist())
        if len(missing) <= MAX_KEYED_FILES:
            self._index_files([self.directory / f"{key}.arrow" for key in missing])
        max_file_count = SCANNED_FILES_PER_KEY * sum(key not in self for key in missing)
        if max_file_count > self._listed_file_count:
            self.refresh(max_file_count)
        return pa.concat_tables([*tables, self._read_indexed(missing)])

    def _locate_entry(self, key: str) -> tuple[str, int] | None:
        with self._lock:
            query = self._index.execute("SELECT file, row FROM entries WHERE key = ?", (key,))
            location: tuple[str, int] | None = query.fetchone()
            return location

    def _index_files(self, files: Sequence[Location]) -> None:
        for file, table in zip(files, read_ahead(_read_key_columns, files), strict=True):
            if table is None:
                continue
            is_current = table.schema.metadata == DECODER_METADATA
            entries = enumerate(zip(table["key"].to_pylist(), table["problem"].to_pylist(), strict=True))
            with self._lock:
                self._indexed_files.add(file.name)
                self._index.executemany(
                    "REPLACE INTO entries VALUES (?, ?, ?, ?)",
                    (
                        (key, file.name, row, error)
                        for row, (key, error) in entries
                        if is_current or not error
                    ),
                )

    def _forget_files(self, names: Collection[str]) -> None:
        with self._lock:
            if names:
                self._indexed_files.difference_update(names)
                query = "DELETE FROM entries WHERE file IN (SELECT value FROM json_each(?))"
                self._index.execute(query, (json.dumps(list(names)),))

    def _read_indexed(self, keys: Iterable[str]) -> pa.Table:
        rows: dict[str, list[int]] = {}
        for name, row in filter(None, map(self._locate_entry, set(keys))):
            rows.setdefault(name, []).append(row)

        def read_rows(name: str) -> pa.Table | None:
            table = _read_file(self.directory / name)
            return None if table is None else table.take(rows[name])

        tables = dict(zip(rows, read_ahead(read_rows, rows), strict=True))
        self._forget_files([name for name, table in tables.items() if table is None])  # pruned meanwhile
        return pa.concat_tables([self.schema.empty_table(), *filter(None, tables.values())])


def retain_keys(image_keys: Iterable[str], texts: Iterable[str]) -> int:
    """Erase all other entries of every encoder, and merge small files. Returns the number erased."""
    retained_keys = {*image_keys, *map(compute_text_key, texts)}
    directories = (workspace.get_home() / "cache/features").list_children()
    return sum(_compact_directory(directory, retained_keys) for directory in directories)


def _compact_directory(directory: Location, retained_keys: set[str]) -> int:
    erased_count = 0
    pending: dict[Location, pa.Table] = {}

    def flush_pending() -> None:
        if tables := [table for table in pending.values() if len(table)]:
            write_entries(directory, pa.concat_tables(tables).replace_schema_metadata(DECODER_METADATA))
        for file in pending:
            file.delete()
        pending.clear()

    pending_bytes = 0
    for file in directory.list_children():
        if (table := _read_file(file)) is None:
            file.delete()
            continue
        is_retained = [key in retained_keys for key in table["key"].to_pylist()]
        if all(is_retained) and len(table) >= MIN_COMPACT_ROWS:
            continue
        erased_count += is_retained.count(False)
        retained = table.filter(pa.array(is_retained, pa.bool_()))
        if table.schema.metadata != DECODER_METADATA:
            retained = retained.filter(pc.equal(retained["problem"], ""))
        pending[file] = retained
        if (pending_bytes := pending_bytes + retained.nbytes) > COMPACTED_FILE_BYTES:
            flush_pending()
            pending_bytes = 0
    flush_pending()
    return erased_count


def _read_file(file: Location, fields: list[int] | None = None) -> pa.Table | None:
    """None for a missing or damaged file, whose inputs are then encoded again."""
    try:
        with file.open() if file.is_remote else pa.memory_map(file.path) as stream:
            return pa.ipc.open_file(stream, options=pa.ipc.IpcReadOptions(included_fields=fields)).read_all()
    except (FileNotFoundError, pa.ArrowInvalid):
        return None


def _read_key_columns(file: Location) -> pa.Table | None:
    return _read_file(file, [0, 1])
