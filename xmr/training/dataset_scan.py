"""A first pass over a dataset: which rows are pairs, which of them train, and which validate."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xmr.core.storage import Location
from xmr.data.dataset import PAIR_COLUMNS, Dataset, DatasetManifest, build_label_matrix, convert_to_pairs
from xmr.data.pairs import Pairs
from xmr.data.sources.files import read_ahead

MAX_VALIDATION_PAIRS = 5000
MAX_SAMPLE_PAIRS = 8192
VALIDATION_FRACTION = 0.1
MAX_READER_THREADS = 8


@dataclass(frozen=True)
class RowGroup:
    """One Parquet row group, and the role of each of its pairs."""

    file: Location
    index: int
    pair_mask: np.ndarray  # [rows] the row has an image vector and a text vector
    train_mask: np.ndarray  # [pairs], like the next two
    sample_mask: np.ndarray
    validation_mask: np.ndarray
    set_indices: np.ndarray  # [training pairs] indices into `DatasetScan.label_sets`, or -1
    text_count: int  # of the training pairs

    def read_pairs(self, label_names: Sequence[str]) -> Pairs:
        with pq.ParquetFile(self.file.open()) as reader:
            table = reader.read_row_group(self.index, list(PAIR_COLUMNS), use_threads=False)
        if not self.pair_mask.all():
            table = table.filter(self.pair_mask)
        return convert_to_pairs(table.combine_chunks().to_batches()[0], label_names)


@dataclass(frozen=True)
class DatasetScan:
    row_groups: list[RowGroup]  # those with a pair
    label_sets: np.ndarray  # [sets, labels] bool, the most frequent first
    set_counts: np.ndarray


def read_row_groups(
    groups: Sequence[RowGroup], manifest: DatasetManifest, thread_count: int = 1
) -> Iterator[Pairs]:
    """In order, with at most one row group per thread in memory."""
    thread_count = min(thread_count, MAX_READER_THREADS)
    return read_ahead(lambda group: group.read_pairs(manifest.label_names), groups, thread_count, 1)


def hash_ids(ids: Sequence[str] | np.ndarray) -> np.ndarray:
    """A uint64 for each id, so that sampling depends on no seed, row order or other row."""
    digests = b"".join(hashlib.blake2b(id.encode(), digest_size=8, person=b"hash_ids").digest() for id in ids)
    return np.frombuffer(digests, dtype="<u8")


def select_one_text(pairs: Pairs) -> Pairs:
    texts = pairs.text_starts + (hash_ids(pairs.ids) % pairs.text_counts.astype(np.uint64)).astype(np.int64)
    ones = np.ones_like(pairs.text_counts)
    return Pairs(pairs.ids, pairs.labels, pairs.image, pairs.text[texts], ones, pairs.text_keys[texts])


def scan_dataset(dataset: Dataset, hold_out_validation: bool) -> DatasetScan:
    """With `hold_out_validation`, a dataset without validation pairs takes a tenth of its training pairs."""
    names = dataset.manifest.label_names
    locations, columns, set_numbers = [], [], dict[bytes, int]()
    for file, index, table in _iterate_row_groups(dataset):
        has_flag = "is_pair" in table.column_names  # in format 1, every row is a pair
        pair_mask = table["is_pair"].to_numpy() if has_flag else np.ones(len(table), dtype=bool)
        if not pair_mask.any():
            continue
        table = table.filter(pair_mask)
        packed = np.packbits(build_label_matrix(table["labels"].combine_chunks(), names), axis=1)
        locations.append((file, index, pair_mask))
        columns.append(
            (
                pc.equal(table["split"], "train").to_numpy(),
                pc.equal(table["split"], "val").to_numpy(),
                hash_ids(table["id"].to_pylist()),
                np.array([set_numbers.setdefault(row.tobytes(), len(set_numbers)) for row in packed]),
                pc.list_value_length(table["text"]).to_numpy().clip(min=1),  # ready features list no texts
            )
        )
    if not columns:
        return DatasetScan([], np.zeros((0, len(names)), dtype=bool), np.zeros(0, dtype=np.int64))
    train, validation, hashes, sets, text_counts = map(np.concatenate, zip(*columns, strict=True))
    if hold_out_validation and not validation.any():
        count = min(round(VALIDATION_FRACTION * train.sum()) or 1, MAX_VALIDATION_PAIRS)
        validation = _sample_mask(train, hashes, count)
        train = train & ~validation
    validation = _sample_mask(validation, hashes, MAX_VALIDATION_PAIRS)
    sample = _sample_mask(train, hashes, MAX_SAMPLE_PAIRS)

    counts = Counter(
        dict(zip(set_numbers, np.bincount(sets[train], minlength=len(set_numbers)), strict=True))
    )
    ordered = sorted((key for key in +counts if any(key)), key=lambda key: (-counts[key], key))
    set_indices = np.full(len(set_numbers), -1)
    set_indices[[set_numbers[key] for key in ordered]] = np.arange(len(ordered))
    packed = np.frombuffer(b"".join(ordered), dtype=np.uint8).reshape(len(ordered), (len(names) + 7) // 8)

    groups, end = [], 0
    for file, index, pair_mask in locations:
        rows = slice(end, end := end + int(pair_mask.sum()))
        masks = (pair_mask, train[rows], sample[rows], validation[rows])
        text_count = int(text_counts[rows][train[rows]].sum())
        groups.append(RowGroup(file, index, *masks, set_indices[sets[rows][train[rows]]], text_count))
    label_sets = np.unpackbits(packed, axis=1, count=len(names)).astype(bool)
    return DatasetScan(groups, label_sets, np.array([counts[key] for key in ordered], dtype=np.int64))


def read_validation_pairs(dataset: Dataset) -> Pairs:
    """The pairs that select the best epoch; possibly none."""
    scan = scan_dataset(dataset, hold_out_validation=True)
    groups = [group for group in scan.row_groups if group.validation_mask.any()]
    contents = zip(groups, read_row_groups(groups, dataset.manifest, pa.cpu_count()), strict=True)
    parts = [pairs.take(np.flatnonzero(group.validation_mask)) for group, pairs in contents]
    return join_pairs(parts, dataset.manifest)


def join_pairs(parts: Sequence[Pairs], manifest: DatasetManifest) -> Pairs:
    """`Pairs.join` that also accepts an empty `parts`."""
    if parts:
        return Pairs.join(parts)
    encoders, no_integers = manifest.encoders, np.zeros(0, dtype=np.int64)
    image, text = (np.zeros((0, spec.dimension), np.float32) for spec in (encoders.image, encoders.text))
    labels = np.zeros((0, len(manifest.label_names)), dtype=bool)
    return Pairs(np.zeros(0, dtype=object), labels, image, text, no_integers, no_integers)


def _iterate_row_groups(dataset: Dataset) -> Iterator[tuple[Location, int, pa.Table]]:
    columns = ["id", "split", "labels", "text", "is_pair"]
    for file in dataset.files:
        with pq.ParquetFile(file.open()) as reader:
            for index in range(reader.num_row_groups):
                yield file, index, reader.read_row_group(index, columns)


def _sample_mask(mask: np.ndarray, hashes: np.ndarray, max_count: int) -> np.ndarray:
    """`mask`, reduced to the `max_count` rows with the lowest `hashes`."""
    if mask.sum() <= max_count:
        return mask
    return mask & (hashes < np.partition(hashes[mask], max_count)[max_count])
