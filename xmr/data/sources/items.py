"""From the rows of any source to validated items. This needs no Ray and no encoder."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from xmr.core import progress
from xmr.core.encoder_spec import MODALITIES
from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data import item as limits
from xmr.data.feature_cache import compute_content_key
from xmr.data.item import FEATURES_TYPE, ITEM_SCHEMA
from xmr.data.sources.image_loader import ImageLoader, LoadedImage
from xmr.data.sources.item_table import ItemTable, SourceItem
from xmr.data.sources.labels import LabelSpellings
from xmr.data.sources.record import Source, SourceRow, normalize_name, parse_split
from xmr.data.sources.rejects import MAX_INITIAL_REJECTS, Reject, Rejects

BATCH_ROWS = 1024
SOURCE_ITEM_SCHEMA = pa.schema(
    [*ITEM_SCHEMA, ("image_uris", pa.list_(pa.string())), ("has_own_id", pa.bool_()), ("line", pa.int64())]
)
EMPTY_TEXT = "The text is empty."
MERGED_NOTE = "{row was|rows were} merged into an earlier row's item."
NO_IMAGE = "The row names no image."


@dataclass(frozen=True)
class SourceItems:
    """The usable items of a source."""

    source: Source
    table: ItemTable
    label_spellings: dict[str, str]  # by normalized name, which is what `table` holds
    rejects: Rejects
    row_count: int  # of the source

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[SourceItem]:
        for item in self.table:
            item.labels = sorted(self.label_spellings[key] for key in item.labels)
            yield item

    @property
    def label_names(self) -> list[str]:
        return self.source.label_names or list(self.label_spellings.values())

    def iter_with_features(self) -> Iterator[tuple[SourceItem, np.ndarray, np.ndarray]]:
        """Ready features are too large to keep, so this reads the source again."""
        rows = self.source.read_rows()
        for item in self:
            features = next((row.features for row in rows if row.line == item.line), None)
            if features is None or _hash_features(features) != item.feature_keys:
                raise UserError("The source changed while it was being read. Run the command again.")
            yield item, *features

    def iter_batches(self, size: int = BATCH_ROWS) -> Iterator[pa.Table]:
        """Tables of `SOURCE_ITEM_SCHEMA`, plus `image_features` and `text_features` for ready features."""
        entries: Iterator[Any] = self.iter_with_features() if self.source.dimensions else zip(self)
        for batch in itertools.batched(entries, size):
            items, *features = zip(*batch, strict=True)
            rows = [
                vars(item) | {"metadata": json.dumps(item.metadata, ensure_ascii=False)} for item in items
            ]
            table = pa.Table.from_pylist(rows, SOURCE_ITEM_SCHEMA)
            for modality, vectors in zip(MODALITIES, features, strict=False):
                column = pa.array([[vector] for vector in vectors], FEATURES_TYPE)
                table = table.append_column(f"{modality}_features", column)
            yield table


@contextlib.contextmanager
def read_items(source: Source, rejects: Rejects, embedded_directory: Location) -> Iterator[SourceItems]:
    """Rows with one id become one item. Images that a catalogue holds are saved in `embedded_directory`."""
    spellings, row_count = LabelSpellings(), 0
    with contextlib.closing(ItemTable()) as table:
        with (
            progress.show_progress("Reading", None) as update,
            contextlib.closing(ImageLoader(embedded_directory).load_rows(source.read_rows())) as rows,
        ):
            for row_count, (row, images) in enumerate(rows, 1):
                if reject := _add_row(table, row, images, spellings):
                    rejects.rows.append(reject)
                if row_count == len(rejects) == MAX_INITIAL_REJECTS and rejects.max_fraction < 1:
                    break
                if row_count % 100 == 0:
                    update(row_count)
            update(row_count)
        if not row_count:
            raise UserError("The source has no rows.")
        source.report.counts[MERGED_NOTE] = table.merge_count
        rejects.rows += [
            Reject(
                item.line,
                item.id,
                "".join(item.image_uris[:1]),
                EMPTY_TEXT if item.requires_text else NO_IMAGE,
            )
            for item in table.pop_incomplete()
            if item.image_keys or not item.failed_uris  # a failed image is listed already
        ]
        rejects.rows.sort()
        rejects.check(row_count, len(table))
        names = spellings.get_names() | {normalize_name(name): name for name in source.label_names or ()}
        yield SourceItems(source, table, names, rejects, row_count)


def _add_row(
    table: ItemTable, row: SourceRow, images: list[LoadedImage], spellings: LabelSpellings
) -> Reject | None:
    failed = next((image for image in images if image.error), None)
    item, first_uri = _build_item(row, images), images[0].uri if images else ""
    if problem := row.problem or _validate_row(row):
        return Reject(row.line, item.id if images or row.texts else row.id, first_uri, problem)
    item.labels = list(dict.fromkeys(spellings.count_labels(item.labels)))
    item = _merge_with_existing(table, item, row.is_variant)
    if problem := limits.find_exceeded_limit(item.id, item.texts, item.labels, len(item.image_keys)):
        return Reject(row.line, item.id[: limits.MAX_NAME_CHARACTERS], first_uri, problem)
    table.put(item)
    table.merge_count += item.line != row.line
    return Reject(row.line, item.id, failed.uri, failed.error) if failed else None


def _validate_row(row: SourceRow) -> str | None:
    if parse_split(row.split) is None:
        return f"The split {row.split!r} is not train, val or test. --split '' ignores the column."
    for modality, vector in zip(MODALITIES, row.features or (), strict=False):
        if not np.isfinite(magnitude := np.abs(vector).max()):
            return f"The {modality} features are not finite."
        if magnitude > limits.MAX_FEATURE_MAGNITUDE:
            return f"The {modality} features exceed the limit of ±{limits.MAX_FEATURE_MAGNITUDE:g}."
    if row.metadata:
        try:
            limits.check_metadata(row.metadata)
        except ValueError as error:
            return f"The metadata is invalid: {error}."
    return None


def _build_item(row: SourceRow, images: list[LoadedImage]) -> SourceItem:
    uris = {image.key: image.uri for image in images if not image.error}
    return SourceItem(
        line=row.line,
        id=row.id or next(iter(uris), compute_content_key(json.dumps(row.texts).encode()))[:16],
        split=parse_split(row.split) or "",
        has_own_id=row.has_own_id,
        group=row.group,
        image_keys=list(uris),
        image_uris=list(uris.values()),
        failed_uris=[image.uri for image in images if image.error],
        texts=list(dict.fromkeys(row.texts)),
        feature_keys=_hash_features(row.features) if row.features else [],
        labels=row.labels,
        metadata=row.metadata,
        requires_text=row.requires_text,
    )


def _hash_features(features: tuple[np.ndarray, np.ndarray]) -> list[str]:
    return [compute_content_key(vector.data) for vector in features]


def _merge_with_existing(table: ItemTable, item: SourceItem, is_variant: bool) -> SourceItem:
    """A later row adds images, texts and labels to the item with its id, unless it is another product."""
    if (first := table.get(item.id)) is None:
        return item
    conflict = ""
    if first.feature_keys != item.feature_keys:
        conflict = "features"
    elif not is_variant and _are_unrelated(first, item):
        conflict = "images and texts" if item.texts else "images and labels"
    elif any(a and b and a != b for a, b in ((first.split, item.split), (first.group, item.group))):
        if not item.has_own_id:
            return _merge_with_existing(table, replace(item, id=f"{item.id}#{item.split}{item.group}"), False)
        conflict = "splits or groups"
    if conflict:
        raise UserError(
            f"Lines {first.line} and {item.line} have the same id {item.id!r} and different {conflict}. "
            "Give each its own id, or name another column with --id."
        )
    uris = dict(zip(first.image_keys + item.image_keys, first.image_uris + item.image_uris, strict=True))
    return replace(
        first,
        image_keys=list(uris),
        image_uris=list(uris.values()),
        failed_uris=list(dict.fromkeys(first.failed_uris + item.failed_uris)),
        texts=list(dict.fromkeys(first.texts + item.texts)),
        labels=list(dict.fromkeys(first.labels + item.labels)),
        metadata=first.metadata or item.metadata,
        split=first.split or item.split,
        group=first.group or item.group,
    )


def _are_unrelated(first: SourceItem, later: SourceItem) -> bool:
    """Whether both have images and descriptions, and have neither in common."""
    images = [{*item.image_keys, *item.failed_uris} for item in (first, later)]
    descriptions = [set(item.texts if first.texts else item.labels) for item in (first, later)]
    return all(left and right and left.isdisjoint(right) for left, right in (images, descriptions))
