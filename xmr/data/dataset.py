"""A prepared dataset: a manifest and Parquet files of items with their features.

    datasets/NAME/current.json              names the latest complete version
    datasets/NAME/VERSION/manifest.json     lists the files below with their checksums
    datasets/NAME/VERSION/items/*.parquet

The items of a version never change. Its manifest is written after them, and it becomes the current
version when `current.json` is replaced, which happens last.
"""

from __future__ import annotations

import functools
import hashlib
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import BaseModel, model_validator

from xmr.core import workspace
from xmr.core.checksums import FileChecksum, verify_checksums
from xmr.core.encoder_spec import EncoderPair
from xmr.core.errors import NotFound, UserError
from xmr.core.storage import Location
from xmr.data.pairs import Pairs

SPLITS = ("train", "val", "test")
PAIR_COLUMNS = ("id", "text", "labels", "image_features", "text_features")
BATCH_ROWS = 2048
IMAGES_TYPE = pa.list_(pa.struct({"key": pa.string(), "uri": pa.string()}))


def build_item_schema(encoders: EncoderPair) -> pa.Schema:
    """The columns of format 1, which every dataset has."""
    return pa.schema(
        {
            "id": pa.string(),
            "split": pa.string(),
            "text": pa.list_(pa.string()),  # empty for ready features
            "labels": pa.list_(pa.string()),
            "metadata": pa.string(),  # a JSON object
            "image": pa.string(),  # the URI of the first image; null without one
            "thumbnail": pa.binary(),  # JPEG of the first image
            "image_features": pa.list_(pa.float32(), encoders.image.dimension),  # of the first image
            # One per text. For an image with labels and no text, one for its label names.
            "text_features": pa.list_(pa.list_(pa.float32(), encoders.text.dimension)),
        }
    )


# Added by format 2. `is_pair` is true where an item has an image vector and a text vector.
ADDED_COLUMNS = {"images": IMAGES_TYPE, "has_own_id": pa.bool_(), "is_pair": pa.bool_()}


class DamagedDataset(UserError):
    def __init__(self, directory: Location, cause: str) -> None:
        super().__init__(
            f"The dataset in {directory} is damaged: {cause}. "
            f"Repair it with `xmr prepare SOURCE --name {directory.parent.name}`."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return UserError, self.args  # for Ray, which pickles errors


class DatasetManifest(BaseModel):
    format_version: int = workspace.FORMAT_VERSION
    name: str
    fingerprint: str  # equal exactly when items, labels, splits and encoders are
    source: str
    source_options: dict[str, Any] = {}  # the fields of SourceOptions
    read_at: float | None = None  # Unix time when reading the source began
    benchmark: str | None = None  # "nuswide", "mirflickr", "coco" or "wikipedia": selects paper settings
    encoders: EncoderPair
    label_names: list[str]
    label_vectors: list[list[float]] | None = None  # of the names: from the text encoder or the source
    splits: dict[str, int]  # items in each of SPLITS
    pair_counts: dict[str, int] = {}  # those of them that training sees; by default all
    rejected: int = 0
    rejected_ids: list[str] = []  # of the rejected rows; a sync keeps these items
    overlaps: int = 0  # val and test items that have an image or a group in common with an earlier split
    columns: dict[str, list[str]] = {}  # of a catalogue, by role
    notes: list[str] = []  # what reading and encoding dropped, cut or reinterpreted
    checksums: dict[str, FileChecksum] | None = None  # by relative path; format 1 has none

    @model_validator(mode="after")
    def _fill_pair_counts(self) -> Self:
        self.pair_counts = self.pair_counts or dict(self.splits)
        return self


@dataclass(frozen=True)
class Dataset:
    directory: Location
    manifest: DatasetManifest

    @classmethod
    def open(cls, name: str) -> Dataset:
        pointer = workspace.get_dataset_directory(name) / "current.json"
        if not pointer.exists():
            raise NotFound(
                f"There is no dataset {name!r} in {workspace.get_home()}. "
                "See `xmr list`, or make it with `xmr prepare`."
            )
        try:
            version = pointer.read_json()["version"]
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedDataset(pointer, "it does not name a version") from error
        return cls.at(pointer.parent / version)

    @classmethod
    def at(cls, directory: Location) -> Dataset:
        try:
            fields = (directory / "manifest.json").read_json()
            workspace.check_format(fields["format_version"], f"The dataset in {directory}")
            return cls(directory, DatasetManifest.model_validate(fields))
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise DamagedDataset(directory, "manifest.json is missing or invalid") from error

    @classmethod
    def list_all(cls) -> list[Dataset]:
        directories = (workspace.get_home() / "datasets").list_children()
        return [
            cls.open(directory.name) for directory in directories if (directory / "current.json").exists()
        ]

    def require(self, *splits: str) -> None:
        """Raise unless each of `splits` has items and the files are intact."""
        if empty := [split for split in splits if not self.manifest.splits[split]]:
            raise UserError(
                f"{self.manifest.name} has no {empty[0]} items. "
                "Give some rows that split, or prepare it with --split ''."
            )
        self.verify_files()

    @property
    def evaluation_split(self) -> str:
        """The split that a training reports on: test, or val where only that has pairs."""
        counts = self.manifest.pair_counts
        return "val" if counts["val"] and not counts["test"] else "test"

    def write_manifest(self) -> None:
        """Mark this version as complete. All its item files must be written."""
        (self.directory / "manifest.json").write_json(self.manifest.model_dump())

    def publish(self) -> None:
        """Make this version the current one."""
        self.write_manifest()
        (self.directory.parent / "current.json").write_json({"version": self.directory.name})

    def verify_files(self) -> list[Location]:
        """The item files. The first call checks them against the manifest."""
        return self.files

    @functools.cached_property
    def files(self) -> list[Location]:
        if (checksums := self.manifest.checksums) is None:
            files = (self.directory / "items").list_children()
            self._verify_row_counts(files)
            return files
        try:
            verify_checksums(self.directory, checksums)
        except ValueError as error:
            raise DamagedDataset(self.directory, str(error)) from error
        return [self.directory / path for path in checksums]

    def _verify_row_counts(self, files: Sequence[Location]) -> None:
        """Format 1 has no checksums, so only a changed count or an unreadable file shows."""
        counts: Counter[str] = Counter()
        for file in files:
            try:
                with pq.ParquetFile(file.open()) as reader:
                    counts.update(reader.read(["split"])["split"].to_pylist())
            except (OSError, ValueError, KeyError) as error:
                raise DamagedDataset(self.directory, f"items/{file.name} is not valid Parquet") from error
        if counts != Counter(self.manifest.splits):
            cause = f"its files hold the splits {dict(counts)}, and its manifest lists {self.manifest.splits}"
            raise DamagedDataset(self.directory, cause)

    def iter_batches(
        self, columns: Sequence[str], splits: Sequence[str] = SPLITS, pairs_only: bool = False
    ) -> Iterator[pa.RecordBatch]:
        """The rows of `splits`, at most `BATCH_ROWS` at a time, always in the same order."""
        for file in self.files:
            with pq.ParquetFile(file.open(), pre_buffer=False) as reader:
                stored = {*columns, "split", "image", "is_pair"}.intersection(reader.schema_arrow.names)
                for batch in reader.iter_batches(BATCH_ROWS, columns=list(stored)):
                    mask = pc.is_in(batch["split"], pa.array(splits, pa.string()))
                    if pairs_only and "is_pair" in stored:
                        mask = pc.and_(mask, batch["is_pair"])
                    if len(batch := batch.filter(mask)):
                        yield pa.record_batch({name: _get_column(batch, name) for name in columns})

    def iter_pairs(self, *splits: str) -> Iterator[Pairs]:
        for batch in self.iter_batches(PAIR_COLUMNS, splits, pairs_only=True):
            yield convert_to_pairs(batch, self.manifest.label_names)

    def read(self, *splits: str) -> Pairs:
        empty = pa.RecordBatch.from_pylist([], build_item_schema(self.manifest.encoders))
        return Pairs.join(
            list(self.iter_pairs(*splits)) or [convert_to_pairs(empty, self.manifest.label_names)]
        )

    def copy_without(self, ids: Collection[str], directory: Location) -> Dataset:
        """Write a complete, unpublished version in `directory` that lacks the items with these ids."""
        manifest, removed_ids = self.manifest.model_copy(deep=True), pa.array(sorted(ids), pa.string())
        manifest.rejected_ids = [item_id for item_id in manifest.rejected_ids if item_id not in ids]
        manifest.checksums = {}
        fingerprint = hashlib.sha256(manifest.fingerprint.encode())
        for file in self.files:
            with pq.ParquetFile(file.open()) as reader:
                table = reader.read()
            is_removed = pc.is_in(table["id"], removed_ids)
            for row in table.filter(is_removed).to_pylist():
                manifest.splits[row["split"]] -= 1
                manifest.pair_counts[row["split"]] -= row.get("is_pair", True)
                fingerprint.update(f"{row['id']}\0".encode())
            if len(table := table.filter(pc.invert(is_removed))):
                path = f"items/{file.name}"
                manifest.checksums[path] = write_item_file(directory / path, table)
        if manifest.splits != self.manifest.splits:
            manifest.fingerprint = fingerprint.hexdigest()[:16]
        dataset = Dataset(directory, manifest)
        dataset.write_manifest()
        return dataset


def write_item_file(file: Location, table: pa.Table) -> FileChecksum:
    """Returns the checksum for the manifest."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, use_dictionary=False, write_statistics=False)
    file.write_bytes(content := sink.getvalue())
    return FileChecksum(size=len(content), crc32=zlib.crc32(content))


def _get_column(batch: pa.RecordBatch, name: str) -> pa.Array:
    """Derives `ADDED_COLUMNS` for format 1, which stored no image keys."""
    if name in batch.schema.names or name not in ADDED_COLUMNS:
        return batch[name]
    if name == "images":
        return pa.array([[{"uri": uri}] if uri else [] for uri in batch["image"].to_pylist()], IMAGES_TYPE)
    return pa.repeat(True, len(batch))


def build_label_matrix(labels: pa.ListArray, names: Sequence[str]) -> np.ndarray:
    """[items, names] bool, from each item's list of label names."""
    matrix = np.zeros((len(labels), len(names)), dtype=bool)
    columns = pc.index_in(labels.flatten(), pa.array(names, pa.string()))
    matrix[pc.list_parent_indices(labels).to_numpy(), columns.to_numpy()] = True
    return matrix


def convert_to_pairs(batch: pa.RecordBatch, label_names: Sequence[str]) -> Pairs:
    """`PAIR_COLUMNS` as arrays. Each row must have an image vector and a text vector."""
    text = _convert_to_matrix(batch["text_features"].flatten())
    text_counts = pc.list_value_length(batch["text_features"]).to_numpy().astype(np.int64)
    # Ready features and label names have no stored text, so identical vectors stand for identical texts.
    has_text = np.repeat(pc.list_value_length(batch["text"]).to_numpy() > 0, text_counts)
    texts = iter(batch["text"].flatten().to_pylist())
    contents = [next(texts).encode() if has_text[index] else row.tobytes() for index, row in enumerate(text)]
    digests = b"".join(hashlib.blake2b(content, digest_size=8).digest() for content in contents)
    return Pairs(
        ids=batch["id"].to_numpy(zero_copy_only=False),
        labels=build_label_matrix(batch["labels"], label_names),
        image=_convert_to_matrix(batch["image_features"]),
        text=text,
        text_counts=text_counts,
        text_keys=np.frombuffer(digests, dtype=np.int64),
    )


def _convert_to_matrix(vectors: pa.FixedSizeListArray) -> np.ndarray:
    return np.asarray(vectors.flatten().to_numpy()).reshape(len(vectors), vectors.type.list_size)
