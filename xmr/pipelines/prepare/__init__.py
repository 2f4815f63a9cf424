"""From a source to a published dataset: read and validate the rows, split, encode what is new, write."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

from xmr.core import progress, workspace
from xmr.core.encoder_spec import EncoderPair
from xmr.core.errors import UserError
from xmr.core.locks import protect_from_prune
from xmr.core.storage import Location
from xmr.data.dataset import SPLITS, Dataset
from xmr.data.sources import prepared
from xmr.data.sources.items import SourceItems, read_items
from xmr.data.sources.options import SourceOptions, format_column_mapping
from xmr.data.sources.record import Source
from xmr.data.sources.registry import get_source_uri, open_source
from xmr.data.sources.rejects import Rejects
from xmr.encoders.presets import DEFAULT_PRESET
from xmr.encoders.registry import choose_encoders
from xmr.encoders.text_diagnostics import diagnose_texts
from xmr.pipelines.prepare.encoding import fill_feature_cache
from xmr.pipelines.prepare.features import DatasetFeatures, EncodedFeatures, ReadyFeatures, get_training_texts
from xmr.pipelines.prepare.splits import split_items
from xmr.pipelines.prepare.writing import write_dataset

__all__ = ["fill_feature_cache", "get_rejects_file", "prepare", "read_source", "reencode"]

MAX_DIAGNOSED_ITEMS = 10_000
TEXT_ONLY_PRESET = "light"  # its text encoder is trained to match texts with texts


@contextlib.contextmanager
def read_source(
    source: Any, options: SourceOptions | None = None, rejects_file: Location | None = None
) -> Iterator[SourceItems]:
    """The validated items, without encoding. Images that the source embeds exist until the block ends."""
    options = options or SourceOptions()
    with (
        tempfile.TemporaryDirectory() as directory,
        read_items(
            _open_source(source, options), Rejects(options.max_rejects, rejects_file), Location.of(directory)
        ) as items,
    ):
        yield items


def prepare(
    source: Any,
    name: str,
    options: SourceOptions | None = None,
    encoders: str | None = None,
    image_encoder: str | None = None,
    text_encoder: str | None = None,
    split_seed: int = 0,
) -> Dataset:
    """Ray starts only once the rows are validated, and only if there is much to encode."""
    directory, options = workspace.get_dataset_directory(name), options or SourceOptions()
    fields = {"source": get_source_uri(source), "source_options": options.to_dict(), "read_at": time.time()}
    opened = _open_source(source, options)
    if opened.dimensions and (encoders or image_encoder or text_encoder):
        raise UserError(
            f"{fields['source']} holds ready features, so leave out the options that choose encoders."
        )
    rejects = Rejects(options.max_rejects, get_rejects_file(name))

    def compute_features(items: SourceItems) -> DatasetFeatures:
        if opened.dimensions:
            return ReadyFeatures(items)

        def iter_texts() -> Iterator[str]:
            return (text for item in items if item.split == "train" for text in get_training_texts(item))

        has_images = image_encoder or any(item.image_keys for item in items)
        preset = encoders or (DEFAULT_PRESET if has_images else TEXT_ONLY_PRESET)
        pair = choose_encoders(preset, image_encoder, text_encoder, iter_texts, opened.benchmark)
        features = EncodedFeatures(items, pair)
        features.fill_cache()
        return features

    with protect_from_prune(name), read_items(opened, rejects, directory / "images") as items:
        # Undecodable images show only during encoding. The splits and a vocabulary must not count them.
        reject_count = -1
        while reject_count != len(rejects):
            reject_count, overlap_count = len(rejects), split_items(items, split_seed)
            features = compute_features(items)
        notes = opened.report.format_notes() + _diagnose_texts(items, features.encoders)
        fields |= {"columns": opened.report.columns, "notes": notes}
        dataset = write_dataset(name, items, features, overlaps=overlap_count, **fields)
        rejects.save()
        dataset.publish()
    return dataset


def reencode(dataset: Dataset, encoders: EncoderPair, splits: Sequence[str] = SPLITS) -> Dataset:
    """The dataset's items as encoded by `encoders`. Its current version stays as it is."""
    manifest = dataset.manifest
    if (manifest.encoders.image, manifest.encoders.text) == (encoders.image, encoders.text):
        return dataset
    if "ready" in (manifest.encoders.image.kind, encoders.image.kind):
        raise UserError(
            f"The model takes {_describe_encoders(encoders)}, but {manifest.name} holds "
            f"{_describe_encoders(manifest.encoders)}. Ready features cannot be encoded again: "
            "prepare both datasets from their images and texts."
        )
    rejects = Rejects(0)  # a metric on fewer items would not be the dataset's
    fields = manifest.model_dump(include={"source", "source_options", "read_at", "overlaps", "columns"})
    try:
        source = prepared.open_source(dataset, splits)
        with (
            protect_from_prune(manifest.name),
            read_items(source, rejects, dataset.directory.parent / "images") as items,
        ):
            features = EncodedFeatures(items, encoders)
            features.fill_cache()
            return write_dataset(manifest.name, items, features, **fields)
    except UserError as error:
        if not rejects:
            raise
        first = rejects.rows[0]
        raise UserError(
            f"{manifest.name} cannot be encoded again, because of {first.image}: {first.cause} "
            f"Restore the file, or prepare {manifest.name} again."
        ) from error


def get_rejects_file(name: str) -> Location:
    """Of the latest attempt, whether or not it ended in a dataset."""
    return workspace.get_dataset_directory(name) / "rejects.csv"


def _open_source(source: Any, options: SourceOptions) -> Source:
    with progress.show_progress("Opening", None):  # a benchmark's annotations take a while
        opened = open_source(source, options)
    # A wrong choice must show before the encoding, which can take hours.
    if any(names != [role] for role, names in opened.report.columns.items()):
        progress.print_status(f"Reading the columns {format_column_mapping(opened.report.columns)}")
    return opened


def _diagnose_texts(items: SourceItems, encoders: EncoderPair) -> list[str]:
    if items.source.dimensions:
        return []
    sample = itertools.islice(items.table, 0, None, 1 + len(items) // MAX_DIAGNOSED_ITEMS)
    return diagnose_texts(encoders.text, [text for item in sample for text in item.texts])


def _describe_encoders(encoders: EncoderPair) -> str:
    if encoders.image.kind == "ready":
        return f"ready features of {encoders.image.dimension} and {encoders.text.dimension} numbers"
    return f"features from {encoders.image.model}"
