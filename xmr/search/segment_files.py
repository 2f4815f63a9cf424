"""A segment as files in one local directory. They are memory-mapped, so processes share them.

segment.json             the shape of each space, and the settings of its ANN index
items.arrow              ids, texts, labels, metadata and thumbnails
terms.NAME.npy           the arrays of the term index
OWNER.SPACE.f32          little-endian float32 vectors
OWNER.SPACE.faiss        for a large space, an ANN index, with its OWNER.SPACE.safetensors
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from xmr.core.encoder_spec import MODALITIES
from xmr.model.model import Model
from xmr.search.ann import AnnSettings, build_ann_index, load_ann_index
from xmr.search.keywords.term_index import TermIndex
from xmr.search.segment import SEGMENT_SCHEMA, Segment, project_items
from xmr.search.spaces import FEATURES, RETRIEVAL, resolve_space

MAX_EXACT_ROWS = 50_000  # a space with more rows gets an ANN index


class SegmentManifest(BaseModel):
    shapes: dict[str, tuple[int, int]] = {}
    ann_settings: dict[str, AnnSettings] = {}

    def map_vectors(self, directory: Path) -> dict[str, np.ndarray]:
        return {
            name: np.asarray(np.memmap(directory / f"{name}.f32", dtype="<f4", mode="r", shape=shape))
            for name, shape in self.shapes.items()
        }


def write_segment(directory: Path, model: Model, batches: Iterable[pa.Table | pa.RecordBatch]) -> None:
    """`batches` have `ENCODED_ITEM_SCHEMA`. One batch of vectors is in memory at a time."""
    directory.mkdir(parents=True, exist_ok=True)
    manifest = SegmentManifest()
    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(pa.ipc.new_file(str(directory / "items.arrow"), SEGMENT_SCHEMA))
        files: dict[str, BinaryIO] = {}
        for batch in filter(len, batches):
            items, vectors = project_items(model, pa.table(batch))
            writer.write(items.combine_chunks())
            for name, rows in vectors.items():
                if name not in files:
                    files[name] = stack.enter_context((directory / f"{name}.f32").open("wb"))
                files[name].write(np.ascontiguousarray(rows, dtype="<f4").data)
                manifest.shapes[name] = (manifest.shapes.get(name, (0,))[0] + len(rows), rows.shape[1])
    terms = TermIndex.build(_map_items(directory))
    for field in dataclasses.fields(terms):
        np.save(directory / f"terms.{field.name}.npy", getattr(terms, field.name))
    _write_ann_indexes(directory, model, manifest)
    (directory / "segment.json").write_text(manifest.model_dump_json())


def read_segment(directory: Path) -> Segment:
    manifest = SegmentManifest.model_validate_json((directory / "segment.json").read_bytes())
    vectors = manifest.map_vectors(directory)
    terms = {
        field.name: np.asarray(np.load(directory / f"terms.{field.name}.npy", mmap_mode="r"))
        for field in dataclasses.fields(TermIndex)
    }
    ann_indexes = {
        name: load_ann_index(directory / name, settings, vectors[name])
        for name, settings in manifest.ann_settings.items()
    }
    return Segment(_map_items(directory), vectors, TermIndex(**terms), ann_indexes)


def _map_items(directory: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(directory / "items.arrow"))).read_all()


def _write_ann_indexes(directory: Path, model: Model, manifest: SegmentManifest) -> None:
    vectors = manifest.map_vectors(directory)
    searched_spaces = {FEATURES, RETRIEVAL, "hash", *(resolve_space(model, n) for n in model.ranker.spaces)}
    for name, rows in vectors.items():
        owner, _, space = name.partition(".")
        is_searched = owner in MODALITIES and space in searched_spaces
        if not is_searched or len(rows) <= MAX_EXACT_ROWS:
            continue
        # Queries come from either modality, except in the features of an encoder that the model maps.
        modalities = [owner] if space == FEATURES and model.text.pair else MODALITIES
        query_sets = [vectors.get(f"{modality}.{space}") for modality in modalities]
        comparable = [each for each in query_sets if each is not None and each.shape[1] == rows.shape[1]]
        if index := build_ann_index(rows, comparable, space):
            index.save(directory / name)
            manifest.ann_settings[name] = index.settings
