"""`xmr sync` and `xmr index`, and the sync that follows a training. Each is one commit."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Unpack

import pyarrow as pa

from xmr import tracking
from xmr.core import locks
from xmr.core.errors import UserError
from xmr.core.progress import print_status
from xmr.core.workspace import ModelVersion
from xmr.data.collection import rules
from xmr.data.collection.dataset_rows import read_dataset_rows, store_dataset_images
from xmr.data.collection.rows import (
    INCOMING_SCHEMA,
    SourceRecord,
    build_content_rows,
    hash_id,
    split_rows,
    spool_rows,
)
from xmr.data.collection.snapshot import BATCH_ROWS, Snapshot
from xmr.data.collection.store import Collection
from xmr.data.collection.transaction import (
    MAX_REMOVED_FRACTION,
    Change,
    ChangeCounts,
    SourceListing,
    TooManyRemovals,
    plan_sync,
)
from xmr.data.dataset import Dataset
from xmr.data.sources.options import SourceOptions
from xmr.data.sources.registry import get_source_uri
from xmr.model import migration
from xmr.model.bundle import Bundle
from xmr.pipelines.importing import SourceImporter, assign_free_ids
from xmr.pipelines.indexing import encode_rows, update_index
from xmr.pipelines.prepare.api import ReadingKeywords
from xmr.search.item_encoder import ItemEncoder

FILE_OPTIONS = ("image_folder", "sheet", "encoding")  # they describe one file, not its columns


def sync_collection(
    model: str, source: Any = None, *, force: bool = False, **options: Unpack[ReadingKeywords]
) -> dict[str, Any]:
    """Update the items that `model` serves from its catalogue, and return what `xmr sync --json` prints.

    `source` and `options` default to those of the last sync, and are remembered for the next.
    """
    with _open_importer(model) as importer:
        snapshot = importer.collection.create_table()
        last_sync = snapshot.settings.source
        if source is None:
            source = _get_remembered_source(importer.version, last_sync)
        uri = get_source_uri(source)
        remembered = _get_remembered_options(last_sync, uri)
        given = SourceOptions.from_keywords(**options).to_dict()
        record = SourceRecord(uri=uri, options=remembered | given, read_at=time.time())
        with importer.read_source(source, SourceOptions(**remembered | given)) as items:
            rows, hashes = _select_changed_rows(map(build_content_rows, items.iter_batches()), snapshot)
            listing = SourceListing(record, hashes, {reject.id for reject in items.rejects}, force)
            _check_sync(snapshot, listing)  # before the encoding, which may take long
            for item_id in rows["id"].to_pylist():
                del hashes[item_id]
            listing.rejected_ids.update(rows["id"].to_pylist())  # unless the import succeeds
            rows = importer.import_rows(rows, items)
        hashes.update(zip(rows["id"].to_pylist(), rows["content_hash"].to_pylist(), strict=True))
        counts = importer.collection.write(Change(rows, source=listing))
    update_index(importer.version, importer.encoder)
    rejects = [reject._asdict() for reject in sorted(items.rejects)]
    return _format_counts(counts, importer.collection) | ({"rejects": rejects} if rejects else {})


def index_source(model: str, source: Any, **options: Unpack[ReadingKeywords]) -> dict[str, Any]:
    """Write each row of `source` as a `PUT` would, and return what `xmr index --json` prints."""
    with _open_importer(model) as importer:
        importer.collection.require()
        snapshot = importer.collection.read_snapshot()
        remembered = _get_remembered_options(snapshot.settings.source, get_source_uri(source))
        given = SourceOptions.from_keywords(**options).to_dict()
        with importer.read_source(source, SourceOptions(**given), remembered) as items:
            batches = (assign_free_ids(batch, snapshot) for batch in items.iter_batches())
            rows = importer.import_rows(spool_rows(batches, INCOMING_SCHEMA), items)
        counts = importer.collection.write(Change(rows))
    update_index(importer.version, importer.encoder)
    rejects = [reject._asdict() for reject in sorted(items.rejects)]
    return _format_index_result(importer.collection, counts) | {"rejects": rejects}


def remove_items(model: str, ids: Sequence[str]) -> dict[str, Any]:
    """Delete the items as a `DELETE` would, all or none."""
    collection = migration.open_collection(tracking.resolve_version(model))
    collection.require()
    return _format_index_result(collection, collection.write(Change(deleted_ids=ids))) | {"rejects": []}


def sync_from_dataset(name: str, dataset: Dataset, champion: ModelVersion | None = None) -> dict[str, Any]:
    """Sync only if `dataset` was read from the collection's source after the last sync."""
    collection = (
        migration.open_collection(champion) if champion and champion.bundle.exists() else Collection(name)
    )
    manifest = dataset.manifest
    options = manifest.source_options if manifest.read_at else None
    record = SourceRecord(uri=manifest.source, options=options, read_at=manifest.read_at or 0)
    counts, reason = ChangeCounts(), ""
    with collection.hold_bulk_lock():
        snapshot = collection.create_table()
        last_sync = snapshot.settings.source
        if last_sync and last_sync.uri and not last_sync.matches(record.uri):
            reason = f"they come from {last_sync.uri}. To change that: xmr sync {name} {record.uri}"
        elif last_sync and record.read_at <= last_sync.read_at:
            reason = f"the dataset {manifest.name} is not newer than the last sync."
        else:
            try:
                counts = _write_dataset(collection, snapshot, dataset, record, champion)
            except (TooManyRemovals, IncompatibleItems) as error:
                reason = str(error)
        if not collection.exists():
            collection.write_head(snapshot)
    result = _format_counts(counts, collection)
    message = f"The items of {name} are unchanged: {reason}" if reason else describe_sync(result, name)
    return result | {"synced": not reason, "message": message}


def describe_sync(result: dict[str, Any], subject: str = "The collection") -> str:
    changes = ", ".join(f"{result[f'{kind}_count']:,} {kind}" for kind in ("added", "changed", "removed"))
    return f"{subject} has {result['item_count']:,} items: {changes}."


class IncompatibleItems(UserError):
    """The champion could not search the items of a dataset."""


def _write_dataset(
    collection: Collection,
    snapshot: Snapshot,
    dataset: Dataset,
    record: SourceRecord,
    champion: ModelVersion | None,
) -> ChangeCounts:
    rows, hashes = _select_changed_rows(read_dataset_rows(dataset), snapshot)
    listing = SourceListing(record, hashes, set(dataset.manifest.rejected_ids))
    plan_sync(snapshot.read_states(), listing)
    has_cached_features = dataset.manifest.format_version > 1
    rows = spool_rows(
        store_dataset_images(batch, collection, keep_features=not has_cached_features)
        for batch in split_rows(rows, BATCH_ROWS)
    )
    hashes.update(zip(rows["id"].to_pylist(), rows["content_hash"].to_pylist(), strict=True))
    if champion and len(rows):
        _encode_for_champion(champion, collection, rows)
    return collection.write(Change(rows, source=listing))


def _encode_for_champion(champion: ModelVersion, collection: Collection, rows: pa.Table) -> None:
    """Its replicas then find the features cached. A champion that cannot load must not stop a release."""
    try:
        encoder = ItemEncoder(Bundle.open(champion.bundle))
        mismatches = encoder.find_mismatches(rows.slice(0, 1))
        encode_rows(encoder, collection, lambda: split_rows(rows, BATCH_ROWS))
    except UserError as error:
        print_status(f"Cannot encode the new items for {champion}: {error}")
        return
    for cause in mismatches.values():
        raise IncompatibleItems(f"{champion} cannot search the new ones. {cause} See `xmr sync --help`.")


@contextlib.contextmanager
def _open_importer(model: str) -> Iterator[SourceImporter]:
    version = tracking.resolve_version(model)
    importer = SourceImporter(
        version, migration.open_collection(version), ItemEncoder(Bundle.open(version.bundle))
    )
    with locks.protect_from_prune(version.name), importer.collection.hold_bulk_lock():
        yield importer


def _select_changed_rows(batches: Iterable[pa.Table], snapshot: Snapshot) -> tuple[pa.Table, dict[str, str]]:
    """The rows that a sync must write, and the content hash of every row by id."""
    states, hashes = snapshot.read_states(), {}

    def needs_write(item_id: str, content_hash: str) -> bool:
        hashes[item_id] = content_hash
        state = rules.apply_source_row(previous := states.get(hash_id(item_id)), item_id, content_hash)
        return state != previous and not state.deleted

    changed = (
        rows.filter(list(map(needs_write, rows["id"].to_pylist(), rows["content_hash"].to_pylist())))
        for rows in batches
    )
    return spool_rows(changed, INCOMING_SCHEMA), hashes


def _check_sync(snapshot: Snapshot, listing: SourceListing) -> None:
    states, last_sync = snapshot.read_states(), snapshot.settings.source
    updates = plan_sync(states, listing)
    if listing.force or last_sync is None or last_sync.options is not None:
        return
    changed_count = sum(rules.is_live(states.get(key)) for key in updates)
    if changed_count > MAX_REMOVED_FRACTION * snapshot.count_items():
        raise UserError(
            f"This sync would change {changed_count:,} items, and xmr 0.1 recorded no column options. "
            "Pass the options that `xmr prepare` had, such as --labels and --metadata, or else --force."
        )


def _get_remembered_source(version: ModelVersion, last_sync: SourceRecord | None) -> str:
    if last_sync is None or not last_sync.uri or last_sync.is_in_memory:
        raise UserError(
            f"{version.name} has no source to read again. Name one: xmr sync {version.name} SOURCE"
        )
    return last_sync.uri


def _get_remembered_options(last_sync: SourceRecord | None, uri: str) -> dict[str, Any]:
    if last_sync is None or last_sync.options is None:
        return {}
    is_same = last_sync.matches(uri)
    return {key: value for key, value in last_sync.options.items() if is_same or key not in FILE_OPTIONS}


def _format_counts(counts: ChangeCounts, collection: Collection) -> dict[str, Any]:
    return {
        "added_count": counts.added,
        "changed_count": counts.changed,
        "removed_count": counts.removed,
        "item_count": collection.read_snapshot().count_items(),
    }


def _format_index_result(collection: Collection, counts: ChangeCounts) -> dict[str, Any]:
    return {
        "model": collection.name,
        "items": collection.read_snapshot().count_items(),
        "added": counts.added,
        "replaced": counts.changed,
        "removed": counts.removed,
    }
