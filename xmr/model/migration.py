"""Creates a model name's collection from format 1: the champion's bundle, then the edit log.

It is one commit and deletes nothing, so an interruption loses nothing. `xmr prune` later
deletes the edit log, and calls `convert_bundle`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from xmr.core import locks, progress, workspace
from xmr.core.checksums import FileChecksum, verify_checksums
from xmr.core.encoder_spec import MODALITIES, EncoderPair, Modality
from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.core.workspace import ModelVersion
from xmr.data.collection.dataset_rows import read_dataset_rows, store_dataset_images
from xmr.data.collection.rows import (
    READY,
    STALE_PREFIX,
    CollectionSettings,
    SourceRecord,
    build_content_rows,
    compute_encoder_key,
    hash_id,
    split_rows,
    spool_rows,
)
from xmr.data.collection.snapshot import BATCH_ROWS
from xmr.data.collection.store import Collection
from xmr.data.collection.transaction import Change, SourceListing, Transaction
from xmr.data.dataset import Dataset
from xmr.data.feature_cache import compute_content_key
from xmr.data.item import FEATURES_TYPE
from xmr.model.bundle import FORMAT_1_MODEL_FILES, MANIFEST, Bundle, read_manifest
from xmr.model.stored_projections import PROBABILITIES, estimate_features, serialize_projections

PROJECTION_TOLERANCE = 1e-3

# Of a read-only workspace, by the directory that could not be written. They last as long as the process.
_temporary_directories: dict[Location, tempfile.TemporaryDirectory[str]] = {}


def is_pending(name: str) -> bool:
    return not _get_collection(name).exists()


def open_collection(champion: ModelVersion) -> Collection:
    """The collection of `champion.name`, migrated first if need be. It may not exist yet."""
    collection = _get_collection(champion.name)
    if collection.exists() or read_manifest(champion.bundle).format_version > 1:
        return collection
    try:
        with collection.hold_bulk_lock():
            if not collection.exists():
                _migrate_items(champion, collection)
    except OSError as error:
        if not locks.is_read_only_error(error):
            raise
        directory = tempfile.TemporaryDirectory()
        _migrate_items(champion, Collection(champion.name, Location.of(directory.name)))
        _temporary_directories.setdefault(collection.directory, directory)
    return _get_collection(champion.name)


def list_item_files(directory: Location) -> list[str]:
    """The files of a bundle that hold items or their vectors. Only format 1 has any."""
    fields = (directory / MANIFEST).read_json()
    return [
        name for name in fields["files"] if name not in FORMAT_1_MODEL_FILES and fields["format_version"] == 1
    ]


def convert_bundle(directory: Location) -> None:
    """Make a format 1 bundle model-only. Its collection must exist."""
    manifest = read_manifest(directory)
    for name in list_item_files(directory):
        (directory / name).delete()
    manifest.format_version = workspace.FORMAT_VERSION
    (directory / MANIFEST).write_json(manifest.model_dump(mode="json"))


def _get_collection(name: str) -> Collection:
    temporary = _temporary_directories.get(workspace.get_collection_directory(name))
    return Collection(name, Location.of(temporary.name) if temporary else None)


def _migrate_items(champion: ModelVersion, collection: Collection) -> None:
    snapshot, transaction = collection.create_table(), Transaction({})
    if snapshot.version == 1:  # otherwise an earlier attempt committed, and stopped before head.json
        progress.print_status(f"Migrating the items of {champion} to format {workspace.FORMAT_VERSION}")
        gallery = Format1Gallery(Bundle.open(champion.bundle))
        rows = spool_rows(gallery.read_rows(collection))
        edits, problems = _read_edits(champion.name, collection)
        hashes = dict(zip(rows["id"].to_pylist(), rows["content_hash"].to_pylist(), strict=True))
        for item_id in hashes.keys() & {item_id for ids, _ in edits for item_id in ids}:
            hashes[item_id] = hashes[item_id].replace(
                STALE_PREFIX, ""
            )  # or the next sync would undo the edit
        source = SourceRecord(uri=gallery.source_uri, options=None, read_at=0)
        transaction.settings = CollectionSettings(problems=problems)
        transaction.apply(Change(rows, source=SourceListing(source, hashes)))
        for ids, edited_rows in edits:
            if edited_rows is None:
                for item_id in ids:
                    transaction.mark_deleted(item_id)
            else:
                # Format 1 served the bundle's item in place of an edit with unusable features.
                is_usable = gallery.accepts(edited_rows)
                is_applied = [is_usable or hash_id(item_id) not in transaction.states for item_id in ids]
                transaction.apply(Change(edited_rows.filter(is_applied)))
    collection.commit(transaction, snapshot)


class Format1Gallery:
    """The items and vectors in a format 1 bundle. It has neither features nor original images."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle, self.encoders = bundle, bundle.manifest.encoders
        self.manifest = (bundle.directory / MANIFEST).read_json()
        self.items = pa.ipc.open_file(self._read_file("items.arrow")).read_all()
        self.text_starts = np.append(0, np.cumsum(self.items["text_rows"].to_numpy()))
        self.datasets = self._list_datasets()
        self.source_uri = self.datasets[0].manifest.source if self.datasets else ""

    def accepts(self, rows: pa.Table) -> bool:
        """Whether the model can use the rows of one edit."""
        if self.encoders.image.kind != READY:
            return bool(rows["image_keys"][0].as_py())
        return all(
            rows[f"{modality}_encoder"][0].as_py() == READY
            and len(rows[f"{modality}_features"][0][0]) == self.encoders[modality].dimension
            for modality in MODALITIES
        )

    def read_rows(self, collection: Collection) -> Iterator[pa.Table]:
        """Every item as `CONTENT_SCHEMA`, with its features from any dataset version that has them."""
        remaining = {item_id: position for position, item_id in enumerate(self.items["id"].to_pylist())}
        for dataset in self.datasets:
            if not remaining or dataset.manifest.encoders != self.encoders:
                continue
            try:
                for rows in read_dataset_rows(dataset):
                    rows = rows.filter([item_id in remaining for item_id in rows["id"].to_pylist()])
                    if len(rows) and dataset.manifest.fingerprint != self.manifest["info"].get(
                        "dataset_fingerprint"
                    ):
                        rows = self._select_unchanged(rows, remaining)
                    if len(rows):
                        yield store_dataset_images(rows, collection, keep_features=True)
                        for item_id in rows["id"].to_pylist():
                            del remaining[item_id]
            except (UserError, pa.ArrowInvalid):  # a damaged dataset counts as a deleted one
                continue
        for positions in itertools.batched(remaining.values(), BATCH_ROWS):
            yield self._build_rows(list(positions), collection)

    @functools.cached_property
    def _vectors(self) -> dict[Modality, dict[str, np.ndarray]]:
        vectors: dict[Modality, dict[str, np.ndarray]] = {"image": {}, "text": {}}
        for entry in self.manifest["vectors"]:
            content = self._read_file(f"{entry['modality']}.{entry['space']}.f32")
            vectors[entry["modality"]][entry["space"]] = np.frombuffer(content, "<f4").reshape(entry["shape"])
        return vectors

    def _get_vectors(self, position: int) -> dict[Modality, dict[str, np.ndarray]]:
        ranges = {
            "image": slice(position, position + 1),
            "text": slice(*self.text_starts[position : position + 2]),
        }
        return {m: {name: rows[ranges[m]] for name, rows in self._vectors[m].items()} for m in MODALITIES}

    def _select_unchanged(self, rows: pa.Table, positions: dict[str, int]) -> pa.Table:
        """The rows of another dataset version that equal the bundle's, and project to its vectors."""

        def is_unchanged(row: dict) -> bool:
            [item] = self.items.slice(positions[row["id"]], 1).to_pylist()
            if (row["texts"], row["labels"], row["metadata"]) != (
                item["text"],
                item["labels"],
                item["metadata"],
            ):
                return False
            for modality, stored in self._get_vectors(positions[row["id"]]).items():
                spaces = self.bundle.model.project(np.array(row[f"{modality}_features"]), modality).spaces
                for name in stored.keys() - {PROBABILITIES}:
                    if spaces[name].shape != stored[name].shape or not np.allclose(
                        spaces[name], stored[name], atol=PROJECTION_TOLERANCE
                    ):
                        return False
            return True

        return rows.filter([is_unchanged(row) for part in split_rows(rows, 64) for row in part.to_pylist()])

    def _build_rows(self, positions: list[int], collection: Collection) -> pa.Table:
        """Without a dataset, the thumbnail stands in for the image, and vectors for ready features."""
        items = pa.concat_tables(self.items.slice(position, 1) for position in positions).combine_chunks()
        columns = {"texts": items["text"]} | {name: items[name] for name in ("id", "labels", "metadata")}
        columns["image_keys"] = _store_images(items["thumbnail"], collection)
        if self.encoders.image.kind != READY:
            return build_content_rows(pa.table(columns | {"thumbnail": items["thumbnail"]}))
        vectors = [self._get_vectors(position) for position in positions]
        for modality in MODALITIES:  # ready features have one row per item and modality
            spaces = {
                name: np.concatenate([v[modality][name] for v in vectors]) for name in vectors[0][modality]
            }
            features = estimate_features(
                self.bundle.model, modality, spaces, self.encoders[modality].dimension
            )
            columns[f"{modality}_features"] = pa.array([[row] for row in features], FEATURES_TYPE)
        columns["projections"] = [serialize_projections(self.bundle.manifest.key, v) for v in vectors]
        return build_content_rows(pa.table(columns))

    def _list_datasets(self) -> list[Dataset]:
        """The version that the model was trained on comes first."""
        info, datasets = self.manifest["info"], []
        for directory in workspace.get_dataset_directory(info["dataset"]).list_children() if info else ():
            if directory.is_directory() and (directory / "manifest.json").exists():
                with contextlib.suppress(UserError):
                    datasets.append(Dataset.at(directory))
        return sorted(datasets, key=lambda dataset: dataset.directory.name != info["dataset_folder"])

    def _read_file(self, name: str) -> pa.Buffer:
        directory = self.bundle.directory
        try:
            verify_checksums(directory, {name: FileChecksum(**self.manifest["files"][name])})
        except ValueError as error:
            raise UserError(
                f"The bundle in {directory} is damaged: {error}. Restore it, or move the alias `champion` to "
                "another version in `xmr ui`."
            ) from error
        with (
            (directory / name).open()
            if directory.is_remote
            else pa.memory_map((directory / name).path) as file
        ):
            return file.read_buffer()


def _read_edits(
    name: str, collection: Collection
) -> tuple[list[tuple[list[str], pa.Table | None]], list[str]]:
    """Each id's last edit, oldest first, as ids with their rows or with None if removed; and the problems."""
    directory = workspace.get_model_directory(name) / "edits"
    stems = (file.name.removesuffix(".parquet") for file in directory.list_children())
    edits: list[tuple[list[str], pa.Table | None]] = []
    problems: list[str] = []
    seen_ids: set[str] = set()
    for number in range(max((int(stem) for stem in stems if stem.isdecimal()), default=0), 0, -1):
        file = directory / f"{number:012}.parquet"
        try:
            table = pq.read_table(pa.BufferReader(file.read_bytes()), use_threads=False)
            encoders = EncoderPair.model_validate_json((table.schema.metadata or {})[b"encoders"])
        except (FileNotFoundError, ValueError, KeyError):
            problems.append(f"{file} is missing or damaged, so its edits were not migrated.")
            progress.print_status(problems[-1])
            continue
        last_rows = {id_: row for row, id_ in enumerate(table["id"].to_pylist()) if id_ not in seen_ids}
        seen_ids.update(last_rows)
        is_removed = table["removed"].to_pylist()
        edits.append(([id_ for id_, row in last_rows.items() if is_removed[row]], None))
        if indexes := [row for row in last_rows.values() if not is_removed[row]]:
            rows = _convert_edit(table.take(indexes), encoders, collection)
            edits.append((rows["id"].to_pylist(), rows))
    return edits[::-1], problems


def _convert_edit(table: pa.Table, encoders: EncoderPair, collection: Collection) -> pa.Table:
    columns = {name: table[name] for name in ("id", "labels", "metadata", "thumbnail", "text_features")}
    columns |= {
        "texts": table["text"],
        "image_keys": _store_images(table["image"], collection),
        "image_features": pa.ListArray.from_arrays(
            range(len(table) + 1), table["image_features"].combine_chunks()
        ),
    }
    columns |= {f"{m}_encoder": [compute_encoder_key(encoders[m])] * len(table) for m in MODALITIES}
    return build_content_rows(pa.table(columns))


def _store_images(contents: pa.ChunkedArray, collection: Collection) -> pa.Array:
    """Returns the column `image_keys`."""
    keys = [[compute_content_key(content)] if content else [] for content in contents.to_pylist()]
    collection.store_images(
        {row[0]: content.as_py() for row, content in zip(keys, contents, strict=True) if row}
    )
    return pa.array(keys, pa.list_(pa.string()))
