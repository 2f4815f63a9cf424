"""The one write path of a collection, and its maintenance.

Every commit holds the collection's lock, because the rules read an id's state before they write it.
"""

from __future__ import annotations

import contextlib
import threading
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path

import lance
import pyarrow as pa

from xmr.core import locks, workspace
from xmr.core.errors import NotFound, RunError, UserError
from xmr.core.storage import Location, fsync_path
from xmr.data.collection.rows import TABLE_SCHEMA, CollectionSettings
from xmr.data.collection.snapshot import CollectionUnreadable, Snapshot, translate_read_errors
from xmr.data.collection.transaction import Change, ChangeCounts, Transaction
from xmr.data.feature_cache import compute_content_key
from xmr.data.sources.image_files import read_image

COMMIT_ATTEMPTS = 3
MAX_SMALL_FRAGMENTS = 8  # each write adds one, and every write and manifest pays for each
METADATA_CACHE_BYTES = 8 << 20  # by default it grows with every commit, up to 1 GiB
SMALL_FRAGMENT_ROWS = 256
VERSION_RETENTION = timedelta(minutes=10)  # for readers that are scanning an older version


class Collection:
    """Thread-safe."""

    def __init__(self, name: str, directory: Location | None = None) -> None:
        self.name = name
        self.directory = directory or workspace.get_collection_directory(name)
        self._snapshot: Snapshot | None = None
        self._pending: list[tuple[Change, Future[ChangeCounts]]] = []
        self._is_committing = False
        self._turn = threading.Condition()
        self._durable_files: set[str] = set()

    def exists(self) -> bool:
        return (self.directory / "head.json").exists()

    def require(self) -> None:
        if not self.exists():
            raise NotFound(
                f"The items of {self.name} are not in {self.directory}. "
                f"Add them with `xmr sync {self.name} SOURCE`."
            )

    def locate_image(self, key: str) -> Location:
        return self.directory / "images" / key

    def read_snapshot(self) -> Snapshot:
        """The latest version. If nothing has changed, this reads no manifest and returns the same object."""
        snapshot = self._snapshot
        with translate_read_errors(self._table_uri):
            if snapshot is None:
                snapshot = self._snapshot = self._open_snapshot()
            elif (version := snapshot.table.latest_version) != snapshot.version:
                is_newer = version > snapshot.version
                snapshot = (
                    Snapshot(snapshot.table.checkout_version(version)) if is_newer else self._open_snapshot()
                )
                self._snapshot = snapshot
        return snapshot

    def write(self, change: Change) -> ChangeCounts:
        """Changes from concurrent threads share one commit. The change is stored when this returns."""
        result: Future[ChangeCounts] = Future()
        with self._turn:
            self._pending.append((change, result))
            self._turn.wait_for(lambda: result.done() or not self._is_committing)
            if result.done():
                return result.result()
            batch, self._pending, self._is_committing = self._pending, [], True
        try:
            self._write_batch(batch)
        except BaseException as error:
            for _, future in batch:
                if not future.done():
                    future.set_exception(error)
        finally:
            with self._turn:
                self._is_committing = False
                self._turn.notify_all()
        return result.result()

    def hold_bulk_lock(self) -> contextlib.AbstractContextManager[None]:
        """Held by whatever stores or deletes images outside a commit: sync, index, migration and prune."""
        return locks.hold_lock(f"collections/{self.name}@bulk")

    def store_images(self, images: Mapping[str, bytes]) -> None:
        for key, content in images.items():
            if not (file := self.locate_image(key)).exists():
                file.write_bytes(content)

    def copy_image(self, key: str, file: Location) -> str | None:
        """Store `file` under `key`. Returns the cause if it is unreadable or has other content by now."""
        if key and self.locate_image(key).exists():
            return None
        try:
            content = read_image(file)
        except UserError as error:
            return str(error)
        if compute_content_key(content) != key:
            return "The image file changed after it was read."
        self.locate_image(key).write_bytes(content)
        return None

    def create_table(self) -> Snapshot:
        """Create an empty table unless there is one. The collection exists after the first commit."""
        if not (self.directory / "items.lance" / "_versions").list_children() and not self.exists():
            schema = TABLE_SCHEMA.with_metadata({"collection_id": uuid.uuid4().hex})
            lance.write_dataset(schema.empty_table(), self._table_uri, storage_options=self._storage_options)
        return self.read_snapshot()

    def commit(self, transaction: Transaction, snapshot: Snapshot) -> Snapshot:
        """Returns the new version. `snapshot` is the latest, and the caller excludes other writers."""
        error = None
        for _ in range(0 if transaction.is_empty else COMMIT_ATTEMPTS):
            version, error = snapshot.version + 1, None
            rows = pa.RecordBatchReader.from_batches(TABLE_SCHEMA, transaction.build_batches(version))
            merge = snapshot.table.checkout_version(snapshot.version).merge_insert("key")
            try:
                merge.when_matched_update_all().when_not_matched_insert_all().execute(rows)
            except (OSError, RuntimeError) as failure:
                error = failure
            # An upsert is idempotent, so it is repeated if its outcome is unknown. It is repeated too if
            # an expired lease let another commit in: readers select changes by the rows' version.
            if (snapshot := self.read_snapshot()).version == version and error is None:
                break
        else:
            if not transaction.is_empty:
                raise RunError(f"Cannot write to the collection in {self.directory}: {error or 'conflict'}")
        self.write_head(snapshot)
        return snapshot

    def write_head(self, snapshot: Snapshot) -> None:
        """Acknowledge `snapshot`: from now on, its loss is reported."""
        self._fsync_files(snapshot)
        head = {"format_version": workspace.FORMAT_VERSION, "version": snapshot.version}
        (self.directory / "head.json").write_json(head)

    def delete_old_versions(self) -> None:
        """Needs no lock: Lance spares the files of unfinished commits."""
        self.read_snapshot().table.cleanup_old_versions(VERSION_RETENTION)

    def erase_deleted_items(self) -> None:
        """Erase the ids, rows and images of deleted and replaced items. The caller holds the bulk lock."""
        stored_images = (self.directory / "images").list_files()  # slow, so writers do not wait for it
        with self._hold_commit_lock() as snapshot:
            transaction = Transaction(snapshot.read_states())
            if transaction.erase_ids() or snapshot.settings.problems:
                settings = CollectionSettings(
                    source=snapshot.settings.source, erased_version=snapshot.version + 1
                )
                transaction.settings = settings
                self.commit(transaction, snapshot)
            # Lance only marks a deleted row, and by default rewrites a file once 10% of it is marked.
            self._compact(self.read_snapshot(), materialize_deletions_threshold=0.0)
            self._fsync_files(snapshot := self.read_snapshot())
            snapshot.table.cleanup_old_versions(timedelta(0), delete_unverified=True)
            for name in stored_images.keys() - snapshot.read_image_keys():
                self.locate_image(name).delete()

    @property
    def _table_uri(self) -> str:
        return (self.directory / "items.lance").uri

    @property
    def _storage_options(self) -> dict[str, str] | None:
        return self.directory.bucket.lance_options if self.directory.is_remote else None

    @contextlib.contextmanager
    def _hold_commit_lock(self) -> Iterator[Snapshot]:
        with locks.hold_lock(f"collections/{self.name}@commit"):
            yield self.read_snapshot()

    def _open_snapshot(self) -> Snapshot:
        head = (self.directory / "head.json").read_json() if self.exists() else {}
        workspace.check_format(head.get("format_version", 0), f"The collection in {self.directory}")
        options = self._storage_options
        snapshot = Snapshot(
            lance.dataset(
                self._table_uri, storage_options=options, metadata_cache_size_bytes=METADATA_CACHE_BYTES
            )
        )
        if snapshot.version < head.get("version", 0):
            raise CollectionUnreadable(self._table_uri, f"version {head['version']} is missing")
        return snapshot

    def _write_batch(self, batch: list[tuple[Change, Future[ChangeCounts]]]) -> None:
        with self._hold_commit_lock() as snapshot:
            large_ids = _select_large_fragments(snapshot)
            if len(snapshot.fragment_ids) - len(large_ids) >= MAX_SMALL_FRAGMENTS:
                self._compact(snapshot, excluded_fragment_ids=large_ids)
                snapshot = self.read_snapshot()
            transaction = Transaction.begin(snapshot, [change for change, _ in batch])
            applied = []
            images: dict[str, bytes] = {}
            for change, future in batch:
                try:
                    applied.append((future, transaction.apply(change)))
                    images.update(change.images)
                except UserError as error:
                    future.set_exception(error)
            if applied:
                self.store_images(images)
                snapshot = self.commit(transaction, snapshot)
        for future, counts in applied:
            counts.version = snapshot.version
            future.set_result(counts)

    def _fsync_files(self, snapshot: Snapshot) -> None:
        """Lance does not, and an acknowledged write must survive a power failure."""
        if self.directory.is_remote:
            return
        names = {f"_versions/{2**64 - 1 - snapshot.version}.manifest"}
        for fragment in snapshot.table.get_fragments():
            names |= {f"data/{file.path}" for file in fragment.data_files()} | {
                fragment.deletion_file() or ""
            }
        new_names = names - self._durable_files
        for name in {*new_names, *(name.partition("/")[0] for name in new_names)}:
            fsync_path(Path(self._table_uri, name))
        self._durable_files = names

    def _compact(self, snapshot: Snapshot, **options: object) -> None:
        with translate_read_errors(self._table_uri):
            snapshot.table.checkout_version(snapshot.version).optimize.compact_files(**options)  # type: ignore[arg-type]


def _select_large_fragments(snapshot: Snapshot) -> list[int]:
    """Those that outweigh all later ones. Leaving them out copies each row O(log n) times."""
    fragments, row_count = snapshot.table.get_fragments(), 0
    while fragments and fragments[-1].physical_rows <= max(2 * row_count, SMALL_FRAGMENT_ROWS):
        row_count += fragments.pop().physical_rows
    return [fragment.fragment_id for fragment in fragments]
