"""Ready features in a NumPy `.npz` file."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

import numpy as np

from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data.sources.files import get_suffix, open_buffered
from xmr.data.sources.ready import FeaturePartition, LazyMatrix, build_ready_source, compute_block_rows
from xmr.data.sources.record import Source

REQUIRED = ("image", "text", "labels")


def open_source(file: Location) -> Source | None:
    if get_suffix(file) != ".npz":
        return None
    with _open_archive(file) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
    if missing := [key for key in REQUIRED if key not in keys]:
        raise UserError(
            f"{file} has no array {' or '.join(map(repr, missing))}. Its arrays: {', '.join(keys)}."
        )

    def read_array(key: str) -> np.ndarray | None:
        if key not in keys:
            return None
        with _open_member(file, key) as (stream, shape, by_columns, dtype):
            array = np.frombuffer(stream.read(), dtype).reshape(shape, order="F" if by_columns else "C")
        return np.char.decode(array) if dtype.kind == "S" else array

    def read_column(key: str) -> np.ndarray | None:
        return None if (array := read_array(key)) is None else array.ravel()

    splits, names, aligned = read_column("split"), read_column("label_names"), read_column("aligned")
    image, text, labels = (_build_matrix(file, key) for key in REQUIRED)
    source = build_ready_source(
        [FeaturePartition(image, text, labels, "" if splits is None else splits, read_column("id"))],
        None if names is None else [str(name) for name in names],
        label_vectors=read_array("label_vectors"),
        aligned=aligned is not None and bool(aligned.all()),
    )
    _check_extras(source, file)
    return source


def _check_extras(source: Source, file: Location) -> None:
    if source.aligned and len(set(source.dimensions or ())) > 1:
        raise UserError(f"{file} is marked as aligned, but its image and text features differ in width.")
    vectors, labels = source.label_vectors, len(source.label_names or ())
    if vectors is not None and not (
        vectors.ndim == 2
        and len(vectors) == labels
        and vectors.dtype.kind in "biuf"
        and np.isfinite(vectors).all()
    ):
        raise UserError(
            f"label_vectors in {file} must have a row of finite numbers for each of {labels} labels."
        )


@contextlib.contextmanager
def _open_archive(file: Location) -> Iterator[zipfile.ZipFile]:
    try:
        with open_buffered(file) as stream, zipfile.ZipFile(stream) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError) as error:
        raise UserError(f"{file} is not a valid .npz file: {error}") from error


@contextlib.contextmanager
def _open_member(file: Location, key: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype]]:
    """The array's bytes and layout. `np.load` would hold all of it in memory."""
    with _open_archive(file) as archive, archive.open(f"{key}.npy") as stream:
        layout = np.lib.format
        read_header = (
            layout.read_array_header_1_0
            if layout.read_magic(stream)[0] == 1
            else layout.read_array_header_2_0
        )
        shape, by_columns, dtype = read_header(stream)
        if dtype.hasobject:
            raise UserError(
                f"{key} in {file} holds pickled objects, which are unsafe to load. "
                "Save it with .astype(str) or .astype(float)."
            )
        yield stream, shape, by_columns, dtype


def _build_matrix(file: Location, key: str) -> LazyMatrix:
    def read_blocks() -> Iterator[np.ndarray]:
        with _open_member(file, key) as (stream, shape, by_columns, dtype):
            step = compute_block_rows(shape, dtype)
            if by_columns:  # as pandas gives its values: no row is whole until the last byte
                with tempfile.TemporaryFile() as unpacked:
                    shutil.copyfileobj(stream, unpacked)
                    unpacked.flush()
                    for start in range(0, shape[0], step):
                        yield np.array(np.memmap(unpacked, dtype, "r", 0, shape, "F")[start : start + step])
                return
            for start in range(0, shape[0], step):
                block = (min(step, shape[0] - start), *shape[1:])
                yield np.frombuffer(stream.read(int(np.prod(block)) * dtype.itemsize), dtype).reshape(block)

    with _open_member(file, key) as (_, shape, _, dtype):
        return LazyMatrix(key, shape, dtype, read_blocks)
