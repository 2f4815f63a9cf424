"""Reading the many files of a source, on a local disk or S3."""

from __future__ import annotations

import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from xmr.core.errors import UserError
from xmr.core.storage import Location

READERS = 16
BUFFER_BYTES = 1 << 20


def get_suffix(file: Location) -> str:
    return "." + file.name.rpartition(".")[2].lower() if "." in file.name else ""


def open_buffered(file: Location) -> BinaryIO:
    """A seekable reader that makes few requests."""
    try:
        return io.BufferedReader(file.open(), BUFFER_BYTES)
    except FileNotFoundError as error:
        raise UserError(f"{file} is missing.") from error


def read_lines(file: Location) -> Iterator[str]:
    """The stripped lines of a benchmark's text file. Only a line feed ends one: tags hold anything."""
    with open_buffered(file) as stream:
        for line in stream:
            yield line.decode("utf-8-sig", errors="replace").strip()


def read_names(file: Location) -> list[str]:
    return [line for line in read_lines(file) if line]


def read_ahead[Input, Output](
    read: Callable[[Input], Output], values: Iterable[Input], readers: int = READERS, each: int = 8
) -> Iterator[Output]:
    """`map`, with at most `each` results a reader in memory. On S3 every read waits for the network."""
    with ThreadPoolExecutor(readers) as pool:
        for batch in itertools.batched(values, each * readers):
            yield from pool.map(read, batch)
