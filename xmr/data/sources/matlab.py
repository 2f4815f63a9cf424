"""The variables of `.mat` and HDF5 files, each turned so that its rows are items."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data.sources.files import open_buffered
from xmr.data.sources.ready import LazyMatrix, compute_block_rows

HDF5_MARK = b"\x89HDF\r\n\x1a\n"
MATLAB_HEADER_BYTES = 512
MAX_BLOCKS = 32  # read at once


@dataclass(frozen=True)
class MatlabVariable:
    name: str
    file: Location
    load: Callable[[], Any]  # an array, a sparse matrix or an HDF5 dataset
    flipped: bool = False  # MATLAB's HDF5 files store axes in reverse

    def __str__(self) -> str:
        return f"{self.name} in {self.file.name}"


def list_variables(file: Location) -> list[MatlabVariable]:
    import h5py
    import scipy.io

    with open_buffered(file) as stream, _translate_errors(file):
        start = stream.read(MATLAB_HEADER_BYTES + len(HDF5_MARK)).find(HDF5_MARK)
        stream.seek(0)
        if start not in (0, MATLAB_HEADER_BYTES):
            return [
                MatlabVariable(name, file, partial(_load_variable, file, name))
                for name, *_ in scipy.io.whosmat(stream)
            ]
        content = h5py.File(_download_file(stream) if file.is_remote else file.path, "r")
        return [
            MatlabVariable(name, file, partial(_load_hdf5_dataset, content, name), start > 0)
            for name in content
        ]


@contextlib.contextmanager
def _translate_errors(file: Location) -> Iterator[None]:
    from scipy.io.matlab import MatReadError

    try:
        yield
    except (OSError, ValueError, TypeError, IndexError, KeyError, MatReadError, zlib.error) as error:
        raise UserError(f"{file} is not a valid MATLAB or HDF5 file: {error}") from error


def _download_file(stream: BinaryIO) -> BinaryIO:
    """HDF5 reads in many small pieces, each of which would be a request."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the variables
    shutil.copyfileobj(stream, copy)
    return copy


def _load_variable(file: Location, name: str) -> Any:
    """SciPy cannot read part of a variable of the older format, which caps one at 2 GiB."""
    import scipy.io

    with open_buffered(file) as stream:
        return scipy.io.loadmat(stream, variable_names=[name])[name]


def _load_hdf5_dataset(content: Any, name: str) -> Any:
    node = content[name]
    if "MATLAB_sparse" not in node.attrs:
        return node
    from scipy.sparse import csr_array

    shape = (len(node["jc"]) - 1, int(node.attrs["MATLAB_sparse"]))
    return csr_array((node["data"][:], node["ir"][:], node["jc"][:]), shape=shape)


def orient_matrices(
    image: MatlabVariable, text: MatlabVariable, labels: MatlabVariable
) -> Sequence[LazyMatrix]:
    """The number of items is the length that all three share."""
    loaded = []
    for variable in (image, text, labels):
        with _translate_errors(variable.file):
            loaded.append((variable, array := variable.load()))
        if len(getattr(array, "shape", ())) not in (1, 2):
            raise UserError(
                f"{variable} is not a matrix. xmr reads features from a pack, not pixels or cells."
            )
    shared = set.intersection(*(set(array.shape) for _, array in loaded))
    if not shared:
        shapes = ", ".join(f"{variable} is {array.shape}" for variable, array in loaded)
        raise UserError(f"The matrices do not hold the same number of items: {shapes}.")
    return [_build_matrix(variable, array, max(shared)) for variable, array in loaded]


def _build_matrix(variable: MatlabVariable, array: Any, items: int) -> LazyMatrix:
    axes = [axis for axis, length in enumerate(array.shape) if length == items]
    by_columns = axes[-1 if variable.flipped else 0] == 1
    shape = array.shape[::-1] if by_columns else array.shape
    step = compute_block_rows(shape, array.dtype)
    if chunks := getattr(array, "chunks", None):  # a compressed chunk is unpacked whole for any part of it
        step = min(max(step, chunks[by_columns]), step * MAX_BLOCKS)
    if sparse := hasattr(array, "tocsr"):
        array, by_columns = (array.T if by_columns else array).tocsr(), False

    def read_blocks() -> Iterator[np.ndarray]:
        for start in range(0, items, step):
            with _translate_errors(variable.file):
                block = array[:, start : start + step].T if by_columns else array[start : start + step]
            yield block.toarray() if sparse else block

    return LazyMatrix(str(variable), shape, array.dtype, read_blocks)
