"""`xmr prune`: deletes what nothing needs, and erases deleted items from every store.

A deleted item's row keeps a hash of its id, so an interrupted or partly skipped run can be repeated.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from xmr import tracking
from xmr.core import locks, workspace
from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.core.workspace import ModelVersion
from xmr.data import feature_cache
from xmr.data.collection.dataset_rows import read_dataset_rows
from xmr.data.collection.store import Collection
from xmr.data.dataset import Dataset
from xmr.data.sources.downloads import retain_downloads
from xmr.model import migration
from xmr.model.bundle import MANIFEST, Bundle, read_manifest
from xmr.pipelines.champion import hold_champion_lock
from xmr.pipelines.dataset_pruning import DatasetPruner, ServedItems, delete_reports
from xmr.pipelines.indexing import update_index
from xmr.pipelines.provenance import Provenance
from xmr.search import index_store
from xmr.search.item_encoder import ItemEncoder

DEFAULT_KEPT_VERSIONS = 3


@dataclasses.dataclass
class PruneResult:
    dry_run: bool
    erased_item_count: int = 0
    deleted_versions: list[str] = dataclasses.field(default_factory=list)
    deleted_datasets: list[str] = dataclasses.field(default_factory=list)  # as NAME/VERSION
    rewritten_datasets: list[str] = dataclasses.field(default_factory=list)
    skipped: list[str] = dataclasses.field(default_factory=list)  # what is left, and why


def prune_workspace(keep_versions: int = DEFAULT_KEPT_VERSIONS, dry_run: bool = False) -> dict[str, Any]:
    """Keeps each model's newest `keep_versions` versions, and those that have an alias or were served."""
    if keep_versions < 1:
        raise UserError(f"keep_versions={keep_versions} must be at least 1.")
    result, home = PruneResult(dry_run), workspace.get_home()
    with locks.hold_lock(locks.PRUNE_LOCK):
        protected_names = locks.list_protected_datasets()
        served_items, provenances = [], []
        for model_directory in (home / "models").list_children():
            pruner = ModelPruner(model_directory.name, result)
            pruner.prune(keep_versions, delete_unfinished=not protected_names)
            provenances += pruner.kept_provenances
            if pruner.collection.exists():
                served_items.append(ServedItems(pruner.collection.read_snapshot(), pruner.dataset_names))
        for directory in (home / "datasets").list_children():
            if directory.name in protected_names:
                result.skipped.append(f"The dataset {directory.name} is in use by another command.")
                continue
            try:
                deleted, rewritten = DatasetPruner(directory, served_items, dry_run).prune(provenances)
                result.deleted_datasets += deleted
                result.rewritten_datasets += rewritten
            except UserError as error:
                result.skipped.append(str(error))
        if protected_names:
            result.skipped.append("The feature cache is in use by another command.")
        elif not dry_run:
            _prune_caches()
    return dataclasses.asdict(result)


class ModelPruner:
    """One model name's versions, collection, indexes and reports."""

    def __init__(self, name: str, result: PruneResult) -> None:
        self.name, self.result = name, result
        self.directory, self.collection = workspace.get_model_directory(name), Collection(name)
        self.dataset_names: set[str] = set()  # that any version was trained on
        self.kept_provenances: list[Provenance] = []

    def prune(self, keep_versions: int, delete_unfinished: bool) -> None:
        with hold_champion_lock(self.name):
            versions, served_versions = self._list_versions()
            dropped = [version for version in versions[:-keep_versions] if version not in served_versions]
            self.result.deleted_versions += map(str, dropped)
            bundles = self._read_provenances({version.bundle for version in dropped}, delete_unfinished)
            if not self.result.dry_run:
                if self.collection.exists():
                    self._delete_format_1_items(bundles)
                for version in dropped:
                    self._delete_version(version)
        if not self.collection.exists():
            return
        states = self.collection.read_snapshot().read_states().values()
        erased_count = sum(state.deleted and state.id is not None for state in states)
        self.result.erased_item_count += erased_count
        if self.result.dry_run:
            return
        if erased_count:
            (self.directory / "reports").delete()
            (self.collection.directory / "rejects.csv").delete()
            for dataset_name in self.dataset_names:
                delete_reports(dataset_name)
        with self.collection.hold_bulk_lock():
            self.collection.erase_deleted_items()
        self._prune_indexes(served_versions)

    def _list_versions(self) -> tuple[list[ModelVersion], list[ModelVersion]]:
        """This workspace's versions, oldest first, and those that a server may follow."""
        notes = (self.directory / "served").list_children()
        served_numbers = {note.read_json()["version"] for note in notes}
        versions, served_versions = [], []
        for row in tracking.list_versions():
            if row["name"] == self.name and workspace.get_bundle_directory(self.name, row["bundle"]).exists():
                # This also migrates format 1, before anything that the migration reads is deleted.
                versions.append(tracking.resolve_version(f"{self.name}/{row['version']}"))
                if row["aliases"] or row["version"] in served_numbers:
                    served_versions.append(versions[-1])
        return versions, served_versions

    def _read_provenances(self, dropped_bundles: set[Location], delete_unfinished: bool) -> list[Location]:
        """Returns the readable bundles. An unregistered one stays: another MLflow store may list it."""
        bundles = []
        for directory in (self.directory / "bundles").list_children():
            if not (directory / MANIFEST).exists():
                if delete_unfinished and not self.result.dry_run:
                    directory.delete()
                continue
            try:
                provenance = Provenance.model_validate(read_manifest(directory).info)
            except (UserError, ValueError) as error:
                self.result.skipped.append(str(error))
                continue
            bundles.append(directory)
            self.dataset_names.add(provenance.dataset)
            if directory not in dropped_bundles:
                self.kept_provenances.append(provenance)
        return bundles

    def _delete_format_1_items(self, bundles: list[Location]) -> None:
        for directory in bundles:
            if names := migration.list_item_files(directory):  # an MLflow server got a copy of them
                dataset_name = read_manifest(directory).info["dataset"]
                tracking.delete_artifacts(dataset_name, [f"bundle/{name}" for name in names])
                migration.convert_bundle(directory)
        (self.directory / "edits").delete()

    def _delete_version(self, version: ModelVersion) -> None:
        tracking.delete_version(version)
        version.bundle.delete()
        for report in (self.directory / "reports").list_children():
            if report.name.startswith(f"{version.version}-"):
                report.delete()

    def _prune_indexes(self, served_versions: list[ModelVersion]) -> None:
        """An index is rebuilt if a server may need it. Otherwise it is deleted, and built on next use."""
        versions = {version.bundle.name: version for version in served_versions}
        for directory in index_store.get_indexes_directory(self.name).list_children():
            if version := versions.get(directory.name):
                with contextlib.suppress(UserError):  # of a version that cannot load
                    update_index(version, encoder := ItemEncoder(Bundle.open(version.bundle)))
                    index_store.IndexStore(self.collection, encoder).delete_superseded_indexes()
                    continue
            with index_store.hold_build_lock(self.name, directory.name):
                directory.delete()
        index_store.delete_local_copies(self.name)


def _prune_caches() -> None:
    """Keeps the entries of the items in any collection or dataset."""
    home, image_keys, text_columns = workspace.get_home(), set(), []
    for rows in _read_all_items():
        image_keys.update(pc.list_flatten(rows["image_keys"]).to_pylist())
        text_columns += [pc.list_flatten(rows["texts"]), pc.unique(pc.list_flatten(rows["labels"]))]
    feature_cache.retain_keys(image_keys, (text for column in text_columns for text in column.to_pylist()))
    retain_downloads(image_keys)
    (home / "cache" / "staging").delete()
    (Location.of(workspace.get_local_directory()) / "bundles").delete()  # copies of format 1 bundles on S3


def _read_all_items() -> Iterator[pa.Table]:
    home = workspace.get_home()
    for directory in (home / "collections").list_children():
        if (collection := Collection(directory.name)).exists():
            yield from collection.read_snapshot().read_items()
    for directory in (home / "datasets").list_children():
        for version_directory in directory.list_children():
            with contextlib.suppress(UserError, NotADirectoryError):  # not a version, or a damaged one
                yield from read_dataset_rows(Dataset.at(version_directory))
