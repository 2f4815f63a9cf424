"""Stored indexes: one model version applied to one collection version. Any of them can be rebuilt.

models/NAME/indexes/BUNDLE/VERSION-ID/   the files of `xmr.search.segment_files`, then manifest.json

The files are memory-mapped, so each machine keeps a local copy of an index on S3.
"""

from __future__ import annotations

import contextlib
import logging
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from pydantic import BaseModel

from xmr.core import locks, workspace
from xmr.core.checksums import FileChecksum, compute_checksums, verify_checksums
from xmr.core.storage import Location
from xmr.data.collection.snapshot import CollectionUnreadable, Snapshot
from xmr.data.collection.store import Collection
from xmr.search.item_encoder import ItemEncoder
from xmr.search.segment import Segment
from xmr.search.segment_files import read_segment, write_segment

MANIFEST = "manifest.json"
# Later changes are projected at each start and searched without an ANN index. Past these, it is rebuilt.
MAX_CHANGED_FRACTION = 0.01  # a changed item costs a start about 30 times as much as a stored one
MIN_REBUILD_CHANGES = 64

log = logging.getLogger(__name__)


class IndexManifest(BaseModel):
    format_version: int = workspace.FORMAT_VERSION
    bundle_key: str
    collection_id: str
    collection_version: int
    fragment_ids: list[int] = []  # of that version
    item_count: int
    errors: dict[str, str]  # the cause, by id, for each item that is left out
    files: dict[str, FileChecksum]

    def is_outdated_by(self, change_count: int) -> bool:
        return change_count > max(MIN_REBUILD_CHANGES, MAX_CHANGED_FRACTION * self.item_count)


@dataclass(frozen=True)
class StoredIndex:
    manifest: IndexManifest
    segment: Segment


class IndexStore:
    def __init__(self, collection: Collection, encoder: ItemEncoder) -> None:
        self.collection, self.encoder = collection, encoder
        self._bundle_name = encoder.bundle.directory.name
        self.directory = get_indexes_directory(collection.name) / self._bundle_name
        self._copies_directory = _get_copies_directory(collection.name)

    def find_manifest(self) -> IndexManifest | None:
        """Of the newest usable index. Its files are not verified."""
        return next((manifest for _, manifest in self._list_usable()), None)

    def find_index(self) -> StoredIndex | None:
        """The newest usable index whose files match their checksums."""
        for directory, manifest in self._list_usable():
            try:
                local_directory = self._fetch_files(directory, manifest)
                return StoredIndex(manifest, read_segment(Path(local_directory.path)))
            except (ValueError, KeyError, FileNotFoundError) as error:
                log.warning("The index in %s is damaged, and is not used: %s.", directory, error)
        return None

    def open_index(self) -> StoredIndex:
        """Builds the index if it is missing or damaged; in a read-only workspace, for this process alone."""
        if index := self.find_index():
            return index
        try:
            return self.update_index()
        except OSError as error:
            if not locks.is_read_only_error(error):
                raise
        with tempfile.TemporaryDirectory() as directory:  # mapped files outlive their names
            manifest = self._write_files(Location.of(directory))
            return StoredIndex(manifest, read_segment(Path(directory)))

    def update_index(self) -> StoredIndex:
        """Builds a new index unless the stored one is intact and recent."""
        with hold_build_lock(self.collection.name, self._bundle_name):
            manifest = self.find_manifest()
            if manifest and not self.is_outdated(manifest) and (index := self.find_index()):
                return index
            while True:  # an index that a concurrent erasure makes unusable is built again
                self._build_index()
                if index := self.find_index():
                    return index
                if self.find_manifest():
                    raise OSError(f"The new index in {self.directory} does not match its checksums.")

    def delete_superseded_indexes(self) -> None:
        """An interrupted build may have left some."""
        with hold_build_lock(self.collection.name, self._bundle_name):
            self._delete_all_but(next((directory for directory, _ in self._list_usable()), None))

    def delete_local_copies(self) -> None:
        _delete_orphaned_copies(self._copies_directory, self.directory.parent)

    def is_outdated(self, manifest: IndexManifest) -> bool:
        return manifest.is_outdated_by(
            self.collection.read_snapshot().count_changes(manifest.collection_version)
        )

    def _list_usable(self) -> Iterator[tuple[Location, IndexManifest]]:
        for directory in reversed(self.directory.list_children()):
            try:
                manifest = IndexManifest.model_validate_json((directory / MANIFEST).read_bytes())
            except (ValueError, FileNotFoundError):  # unfinished or damaged
                continue
            snapshot = self.collection.read_snapshot()
            if (
                manifest.format_version == workspace.FORMAT_VERSION
                and manifest.bundle_key == self.encoder.bundle.manifest.key
                and manifest.collection_id == snapshot.collection_id
                and snapshot.settings.erased_version <= manifest.collection_version <= snapshot.version
                and directory.name.startswith(f"{manifest.collection_version:012}-")
            ):
                yield directory, manifest

    def _fetch_files(self, directory: Location, manifest: IndexManifest) -> Location:
        """A local directory whose files are verified."""
        if not directory.is_remote:
            verify_checksums(directory, manifest.files)
            return directory
        copy = self._copies_directory / self._bundle_name / directory.name
        for name, checksum in manifest.files.items():
            try:
                verify_checksums(copy, {name: checksum})
            except ValueError:
                (directory / name).copy_to(copy / name)
                verify_checksums(copy, {name: checksum})
        self.delete_local_copies()
        return copy

    def _build_index(self) -> None:
        """Replaces every earlier index of the bundle. The caller holds the build lock."""
        with contextlib.ExitStack() as stack:
            is_remote = self.directory.is_remote
            parent = (
                Location.of(stack.enter_context(tempfile.TemporaryDirectory()))
                if is_remote
                else self.directory
            )
            stack.callback((draft := parent / f"unfinished-{uuid.uuid4().hex}").delete)
            manifest = self._write_files(draft)
            directory = self.directory / f"{manifest.collection_version:012}-{uuid.uuid4().hex[:8]}"
            if is_remote:
                draft.copy_to(directory)
            else:
                Path(draft.path).rename(directory.path)
        (directory / MANIFEST).write_bytes(manifest.model_dump_json().encode())
        self._delete_all_but(directory)

    def _delete_all_but(self, directory: Location | None) -> None:
        for child in self.directory.list_children():
            if child != directory:
                child.delete()

    def _write_files(self, directory: Location) -> IndexManifest:
        while True:
            snapshot = self.collection.read_snapshot()
            try:
                return self._write_snapshot(directory, snapshot)
            except CollectionUnreadable:
                if self.collection.read_snapshot().version == snapshot.version:
                    raise
                directory.delete()  # that version may have been cleaned up during the scan

    def _write_snapshot(self, directory: Location, snapshot: Snapshot) -> IndexManifest:
        errors: dict[str, str] = {}

        def encode_rows(rows: pa.Table) -> pa.Table:
            encoded, new_errors = self.encoder.encode(rows, self.collection.locate_image)
            errors.update(new_errors)
            return encoded

        write_segment(Path(directory.path), self.encoder.model, map(encode_rows, snapshot.read_items()))
        return IndexManifest(
            bundle_key=self.encoder.bundle.manifest.key,
            collection_id=snapshot.collection_id,
            collection_version=snapshot.version,
            fragment_ids=snapshot.fragment_ids,
            item_count=snapshot.count_items() - len(errors),
            errors=errors,
            files=compute_checksums(directory),
        )


def get_indexes_directory(name: str) -> Location:
    return workspace.get_model_directory(name) / "indexes"


def hold_build_lock(name: str, bundle_name: str) -> contextlib.AbstractContextManager[None]:
    return locks.hold_lock(f"indexes/{name}@{bundle_name}")


def delete_local_copies(name: str) -> None:
    """This machine's copies of indexes that no longer exist."""
    _delete_orphaned_copies(_get_copies_directory(name), get_indexes_directory(name))


def _get_copies_directory(name: str) -> Location:
    return Location.of(workspace.get_local_directory()) / "index-copies" / name


def _delete_orphaned_copies(copies_directory: Location, indexes_directory: Location) -> None:
    for bundle_directory in copies_directory.list_children():
        for copy in bundle_directory.list_children():
            if not (indexes_directory / bundle_directory.name / copy.name / MANIFEST).exists():
                copy.delete()
