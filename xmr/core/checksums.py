"""Sizes and checksums of the files in a directory, as manifests record them."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Self

from pydantic import BaseModel

from xmr.core.storage import Location

BLOCK_BYTES = 8 << 20


class FileChecksum(BaseModel):
    size: int
    crc32: int

    @classmethod
    def compute(cls, file: Location) -> Self:
        crc32 = size = 0
        with file.open() as reader:
            while block := reader.read_buffer(BLOCK_BYTES):
                crc32, size = zlib.crc32(block, crc32), size + len(block)
        return cls(size=size, crc32=crc32)


def compute_checksums(directory: Location) -> dict[str, FileChecksum]:
    """By relative path, without hidden files."""
    names = (name for name in sorted(directory.list_files()) if not name.rpartition("/")[2].startswith("."))
    return {name: FileChecksum.compute(directory / name) for name in names}


def verify_checksums(directory: Location, expected: Mapping[str, FileChecksum]) -> None:
    """Reads every file to its end. Raises `ValueError` for the first that differs."""
    for name, checksum in expected.items():
        try:
            actual = FileChecksum.compute(directory / name)
        except FileNotFoundError:
            raise ValueError(f"{name} is missing") from None
        if actual != checksum:
            raise ValueError(f"{name} does not match its checksum")
