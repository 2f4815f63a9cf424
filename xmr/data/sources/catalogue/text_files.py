"""The lines of a catalogue that is saved as text."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator

from xmr.core.errors import TooLarge, UserError
from xmr.core.storage import Location
from xmr.data.sources.files import open_buffered

MAX_LINE_CHARACTERS = 16_000_000
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_text_lines(
    file: Location, encoding: str | None, max_length: int = MAX_LINE_CHARACTERS
) -> Iterator[str]:
    """Without `encoding`, the file is UTF-8 unless a byte-order mark says UTF-16 or UTF-32."""
    with open_buffered(file) as stream:
        encoding = encoding or json.detect_encoding(stream.read(4))
        stream.seek(0)
        try:
            text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        except LookupError as error:
            raise UserError(f"{encoding!r} is not a text encoding. Try cp1252, gbk or shift_jis.") from error
        number = 1
        try:
            while line := text.readline(max_length):
                if len(line) == max_length:
                    raise TooLarge(f"Line {number} of {file} is longer than {max_length:,} characters.")
                if _UNDECODED.search(line):
                    raise UnicodeError
                yield line
                number += 1
        except UnicodeError as error:
            raise UserError(
                f"Line {number} of {file} is not {encoding} text. Save the file as UTF-8, "
                "or name its encoding, such as --encoding cp1252 for Excel in a Western language."
            ) from error
