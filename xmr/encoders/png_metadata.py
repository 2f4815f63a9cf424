"""Pillow rejects a PNG whose metadata inflates past its limits, although the pixels are valid."""

from __future__ import annotations

import struct
import zlib

from PIL import PngImagePlugin

SIGNATURE = b"\x89PNG\r\n\x1a\n"
METADATA_CHUNKS = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")


def remove_oversized_metadata(content: bytes) -> bytes:
    """Return `content` without the metadata chunks past those limits. Other formats are unchanged."""
    if not content.startswith(SIGNATURE):
        return content
    kept_parts, kept_start, total_bytes, start = [], 0, 0, len(SIGNATURE)
    while start + 8 <= len(content):
        length, chunk_type = struct.unpack_from(">I4s", content, start)
        end = start + length + 12  # with the length, type and CRC fields
        if chunk_type in METADATA_CHUNKS:
            inflated_bytes = 0
            if total_bytes < PngImagePlugin.MAX_TEXT_MEMORY:  # bounds the time spent on inflating
                inflated_bytes = _measure_inflated_bytes(chunk_type, content[start + 8 : end - 4])
            total_bytes += length + inflated_bytes
            if (
                inflated_bytes >= PngImagePlugin.MAX_TEXT_CHUNK
                or total_bytes >= PngImagePlugin.MAX_TEXT_MEMORY
            ):
                kept_parts.append(content[kept_start:start])
                kept_start = end
        start = end
    return b"".join([*kept_parts, content[kept_start:]])


def _measure_inflated_bytes(chunk_type: bytes, data: bytes) -> int:
    """The inflated size of a chunk's compressed field, up to Pillow's limit; 0 if it has none."""
    body = data.partition(b"\0")[2]  # after the keyword
    if chunk_type == b"tEXt" or (chunk_type == b"iTXt" and body.startswith(b"\0")):
        return 0
    stream = body[2:].split(b"\0", 2)[-1] if chunk_type == b"iTXt" else body[1:]
    try:
        return len(zlib.decompressobj().decompress(stream, PngImagePlugin.MAX_TEXT_CHUNK))
    except zlib.error:  # Pillow ignores such a chunk
        return 0
