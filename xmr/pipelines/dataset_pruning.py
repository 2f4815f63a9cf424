"""The part of `xmr prune` that concerns one dataset name."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow.compute as pc

from xmr import tracking
from xmr.core import workspace
from xmr.core.storage import Location
from xmr.data.collection.rows import hash_id
from xmr.data.collection.rules import ItemState, is_live
from xmr.data.collection.snapshot import Snapshot
from xmr.data.dataset import Dataset
from xmr.pipelines.provenance import REWRITE_SEPARATOR, Provenance

ID_OPTIONS = ("id_column", "image_column", "sheet")  # the source options that decide the ids


@dataclass(frozen=True)
class ServedItems:
    """A collection, and the names of the datasets that its model was trained on."""

    snapshot: Snapshot
    dataset_names: set[str]

    @functools.cached_property
    def states(self) -> dict[str, ItemState]:
        return self.snapshot.read_states()

    def has_source_of(self, dataset: Dataset) -> bool:
        """Whether the dataset's ids name the same rows as the collection's."""
        source, manifest = self.snapshot.settings.source, dataset.manifest
        if source is None or source.is_in_memory or not source.matches(manifest.source):
            return False
        if manifest.read_at is None:  # format 1 recorded no options
            return manifest.name in self.dataset_names
        return all((source.options or {}).get(key) == manifest.source_options.get(key) for key in ID_OPTIONS)

    def find_deleted_ids(self, dataset: Dataset, ids: set[str]) -> set[str]:
        """Those of the dataset's `ids` that were deleted from this collection."""
        source, read_at = self.snapshot.settings.source, dataset.manifest.read_at or 0
        synced_at = source.read_at if source else 0
        # The source lost such a row before the collection could record it, as under format 1.
        absent_is_deleted = self.has_source_of(dataset) and read_at < synced_at
        rejected_ids = set(dataset.manifest.rejected_ids)

        def is_deleted(item_id: str) -> bool:
            if (state := self.states.get(hash_id(item_id))) is None:
                return absent_is_deleted and item_id not in rejected_ids
            # In a dataset that is newer than the last sync, a row that a sync removed has come back.
            return state.deleted and (state.origin == "api" or read_at <= synced_at)

        return set(filter(is_deleted, ids))


@dataclass(frozen=True)
class DatasetPruner:
    directory: Location
    collections: Sequence[ServedItems]
    dry_run: bool

    def prune(self, provenances: Sequence[Provenance]) -> tuple[list[str], list[str]]:
        """Keeps the current version and those of `provenances`. Returns the deleted and the rewritten."""
        name = self.directory.name
        current = Dataset.open(name) if (self.directory / "current.json").exists() else None
        trained_on = (provenance.open_dataset() for provenance in provenances if provenance.dataset == name)
        kept = {dataset.directory: dataset for dataset in (current, *trained_on) if dataset}
        unneeded = [
            child
            for child in self.directory.list_children()
            if child.is_directory() and child.name != "images" and child not in kept
        ]
        erased_ids = {directory: ids for directory in kept if (ids := self._find_erased_ids(kept[directory]))}
        if not self.dry_run:
            if erased_ids:
                delete_reports(name)
            for directory, ids in erased_ids.items():
                stem = directory.name.partition(REWRITE_SEPARATOR)[0]
                copy_directory = self.directory / f"{stem}{REWRITE_SEPARATOR}{uuid.uuid4().hex[:6]}"
                kept[directory] = kept[directory].copy_without(ids, copy_directory)
                if current and directory == current.directory:
                    kept[directory].publish()
            for directory in (*unneeded, *erased_ids):
                (directory / "manifest.json").delete()  # first, so that no partial version opens
                directory.delete()
            self._delete_unused_images(list(kept.values()))
        return [f"{name}/{d.name}" for d in unneeded], [f"{name}/{d.name}" for d in erased_ids]

    def _find_erased_ids(self, dataset: Dataset) -> set[str]:
        """An item stays while any related collection serves it."""
        related = [
            items
            for items in self.collections
            if dataset.manifest.name in items.dataset_names or items.has_source_of(dataset)
        ]
        if not related:
            return set()
        ids = {item_id for batch in dataset.iter_batches(["id"]) for item_id in batch["id"].to_pylist()}
        ids.update(dataset.manifest.rejected_ids)
        deleted_ids = set().union(*(items.find_deleted_ids(dataset, ids) for items in related))
        return {
            item_id
            for item_id in deleted_ids
            if not any(is_live(items.states.get(hash_id(item_id))) for items in related)
        }

    def _delete_unused_images(self, datasets: list[Dataset]) -> None:
        """These are the images that a Parquet catalogue embedded."""
        if unused := set((self.directory / "images").list_files()):
            for batch in (batch for dataset in datasets for batch in dataset.iter_batches(["images"])):
                uris = pc.struct_field(batch["images"].flatten(), "uri").to_pylist()
                unused.difference_update(Location(uri).name for uri in uris)
        for name in unused:
            (self.directory / "images" / name).delete()


def delete_reports(dataset_name: str) -> None:
    """Reports show sample items, and rejects.csv lists ids. `xmr evaluate` writes a report again."""
    (workspace.get_dataset_directory(dataset_name) / "rejects.csv").delete()
    tracking.delete_artifacts(dataset_name, ["report.html"])
    for model_directory in (workspace.get_home() / "models").list_children():
        for report in (model_directory / "reports").list_children():
            if report.name.partition("-")[2] in (f"{dataset_name}.html", f"{dataset_name}-train.html"):
                report.delete()
