"""A stored index plus the collection's later changes, and the writes that go through it."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from xmr.core.workspace import ModelVersion
from xmr.data.collection.rows import SETTINGS_KEY, CollectionSettings, hash_id
from xmr.data.collection.snapshot import CollectionUnreadable, Snapshot
from xmr.data.collection.transaction import Change, ChangeCounts
from xmr.data.item import Item
from xmr.encoders.base import Encoder
from xmr.encoders.registry import load_encoder
from xmr.model import migration
from xmr.model.bundle import Bundle
from xmr.search.gallery import Gallery
from xmr.search.index_store import IndexManifest, IndexStore, StoredIndex
from xmr.search.item_encoder import ItemEncoder
from xmr.search.segment import Segment

INDEX_POLL_SECONDS = 2.0  # while the stored index is outdated
CLEANUP_SECONDS = 60.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class IndexState:
    gallery: Gallery
    manifest: IndexManifest  # of the stored index that `gallery` starts from
    errors: dict[str, str]  # the cause, by id, for each item that is left out
    settings: CollectionSettings
    snapshot: Snapshot | None = None  # what `gallery` shows; None for the stored index alone
    change_count: int = 0  # rows applied since the stored index

    @property
    def version(self) -> int:
        return self.snapshot.version if self.snapshot else self.manifest.collection_version

    @property
    def is_outdated(self) -> bool:
        holds_erased_items = self.manifest.collection_version < self.settings.erased_version
        return holds_erased_items or self.manifest.is_outdated_by(self.change_count)


class LiveIndex:
    """Thread-safe. `gallery` is immutable, so a search reads it once and takes no lock."""

    def __init__(self, version: ModelVersion, encoder: ItemEncoder) -> None:
        self.version, self.bundle, self.encoder = version, encoder.bundle, encoder
        self.collection = migration.open_collection(version)
        self.collection.require()
        self._store = IndexStore(self.collection, encoder)
        self._refresh_lock, self._swap_lock = threading.Lock(), threading.Lock()
        self._polled_at = self._cleaned_at = time.monotonic()
        self._state = self._start_from(self._store.open_index())

    @classmethod
    def open(
        cls, version: ModelVersion, threads: int | None = None, load: Callable[..., Encoder] = load_encoder
    ) -> LiveIndex:
        """`load(spec, modality, threads=threads)` gives an encoder, once an item needs one."""
        return cls(version, ItemEncoder(Bundle.open(version.bundle), threads, load))

    @property
    def gallery(self) -> Gallery:
        return self._state.gallery

    @property
    def collection_version(self) -> int:
        return self._state.version

    @property
    def problems(self) -> list[str]:
        state = self._state
        return state.settings.problems + [
            f"{self.version} cannot search {len(state.errors):,} of the items, such as {item_id!r}: {cause}"
            for item_id, cause in itertools.islice(state.errors.items(), 1)
        ]

    def put(self, items: Iterable[Item]) -> ChangeCounts:
        """Add or replace the items, all or none. They are stored and searchable when this returns."""
        return self._write(self.encoder.build_change(list(items)))

    def remove(self, ids: Sequence[str]) -> ChangeCounts:
        """Delete the items, all or none. Raises `NotFound` for an id that does not exist."""
        return self._write(Change(deleted_ids=ids))

    def refresh(self) -> None:
        """Apply every commit so far. A newer stored index is loaded in the background."""
        self._catch_up()
        is_due = time.monotonic() - self._polled_at > INDEX_POLL_SECONDS and not self._swap_lock.locked()
        if is_due and self._state.is_outdated:
            self._polled_at = time.monotonic()
            threading.Thread(target=self._swap_to_newer_index, name="xmr-index", daemon=True).start()

    def compact_if_needed(self) -> bool:
        """Rebuild the stored index if many items changed since. Returns whether it was replaced.

        One process per model version should call this periodically. The others load its result.
        """
        self._catch_up()
        if time.monotonic() - self._cleaned_at > CLEANUP_SECONDS:
            self._cleaned_at = time.monotonic()
            self.collection.delete_old_versions()
        if not self._state.is_outdated:
            return False
        with self._swap_lock:
            return self._swap_index(self._store.update_index())

    def _write(self, change: Change) -> ChangeCounts:
        if not (len(change.rows) or change.deleted_ids):
            return ChangeCounts()
        counts = self.collection.write(change)
        if self._state.version < counts.version:
            self._catch_up(counts.version)
        return counts

    def _catch_up(self, min_version: int | None = None) -> None:
        """`min_version` lets the writers of one commit share one update."""
        with self._refresh_lock:
            if min_version is not None and self._state.version >= min_version:
                return
            snapshot = self.collection.read_snapshot()
            if snapshot is self._state.snapshot:
                return
            if (
                snapshot.collection_id != self._state.manifest.collection_id
                or snapshot.version < self._state.version
            ):
                self._state = self._start_from(
                    self._store.open_index()
                )  # recreated, or restored from a backup
            else:
                self._state = self._advance(self._state, publish_deletions=True)

    def _swap_to_newer_index(self) -> None:
        try:
            with self._swap_lock:
                manifest = self._store.find_manifest()
                if manifest and manifest != self._state.manifest and (index := self._store.find_index()):
                    self._swap_index(index)
                self._store.delete_local_copies()
        except Exception as error:  # the current index still serves, and the next poll tries again
            log.warning("Cannot load the newer index of %s: %s", self.version, error)

    def _swap_index(self, index: StoredIndex) -> bool:
        if index.manifest == self._state.manifest:
            return False
        state = self._start_from(index)
        state.gallery.warm_up()
        state.gallery.warm_up()
        with self._refresh_lock:
            self._state = self._advance(state)
        return True

    def _start_from(self, index: StoredIndex) -> IndexState:
        snapshot, manifest = self.collection.read_snapshot(), index.manifest
        state = IndexState(Gallery.from_segment(index.segment), manifest, manifest.errors, snapshot.settings)
        if manifest.errors:  # their cause, such as an unreachable image, may have passed
            for rows in snapshot.read_items(set(map(hash_id, manifest.errors))):
                state = self._add_rows(state, rows)
        return self._advance(state)

    def _advance(self, state: IndexState, publish_deletions: bool = False) -> IndexState:
        """`state` at the latest version. With `publish_deletions`, a failure still hides deleted items."""
        while True:
            snapshot = self.collection.read_snapshot()
            try:
                return self._apply_changes(state, snapshot, publish_deletions)
            except CollectionUnreadable:  # the version may have been cleaned up during the scan
                if self.collection.read_snapshot().version == snapshot.version:
                    raise

    def _apply_changes(self, state: IndexState, snapshot: Snapshot, publish_deletions: bool) -> IndexState:
        changes = list(snapshot.read_changes(state.version, (state.snapshot or state.manifest).fragment_ids))
        deleted_rows = [
            row
            for rows in changes
            for row in rows.select(["key", "id", "metadata"]).filter(rows["deleted"]).to_pylist()
        ]
        if deleted_rows:
            state = _remove_rows(state, deleted_rows)
        try:
            for rows in changes:
                if len(live_rows := rows.filter(pc.invert(rows["deleted"]))):
                    state = self._add_rows(state, live_rows)
        except Exception:
            if publish_deletions and deleted_rows:
                self._state = _remove_rows(self._state, deleted_rows)
            raise
        return replace(state, snapshot=snapshot, change_count=state.change_count + sum(map(len, changes)))

    def _add_rows(self, state: IndexState, rows: pa.Table) -> IndexState:
        encoded, new_errors = self.encoder.encode(rows, self.collection.locate_image)
        added = Segment.build(self.encoder.model, encoded) if len(encoded) else None
        errors = _drop_keys(state.errors, rows["id"].to_pylist()) | new_errors
        return replace(state, gallery=state.gallery.apply_changes(list(new_errors), added), errors=errors)


def _remove_rows(state: IndexState, rows: list[dict[str, str]]) -> IndexState:
    ids = [row["id"] for row in rows if row["id"] is not None]
    settings, erased_keys = state.settings, set[str]()
    for row in rows:
        if row["key"] == SETTINGS_KEY:
            settings = CollectionSettings.model_validate_json(row["metadata"])
        elif row["id"] is None:
            erased_keys.add(row["key"])
    if erased_keys:  # these rows have no id, and this process may not have seen their deletion
        columns = (view.segment.items["id"].to_pylist() for view in state.gallery.views)
        ids += [
            item_id for item_id in itertools.chain(state.errors, *columns) if hash_id(item_id) in erased_keys
        ]
    gallery = state.gallery.apply_changes(ids, None) if ids else state.gallery
    return replace(state, gallery=gallery, errors=_drop_keys(state.errors, ids), settings=settings)


def _drop_keys(errors: dict[str, str], ids: list[str]) -> dict[str, str]:
    return {item_id: errors[item_id] for item_id in errors.keys() - ids} if errors else errors
