"""The bytes of the image files that sources name."""

from __future__ import annotations

import functools
import re
import threading

from pyarrow.fs import FileType

from xmr.core.errors import TooLarge, UserError
from xmr.core.storage import Location
from xmr.data.sources.record import normalize_name

MAX_FILE_BYTES = 256 << 20
IMAGE_SUFFIX_PATTERN = r"\.(?:jpe?g|jfif|png|webp|gif|tiff?|bmp|avif|hei[cf])"
_IMAGE_SUFFIX = re.compile(f"{IMAGE_SUFFIX_PATTERN}$", re.I)


def has_image_suffix(name: str) -> bool:
    return bool(_IMAGE_SUFFIX.search(name))


def read_image(file: Location) -> bytes:
    try:
        info = file.get_info()
        if info.type == FileType.NotFound:
            raise UserError("The image file is missing.")
        if info.type != FileType.File:  # reading a pipe would never end
            raise UserError("The image path is not a file.")
        if info.size > MAX_FILE_BYTES:
            raise TooLarge(f"The image file is larger than {MAX_FILE_BYTES >> 20} MiB.")
        return file.read_bytes()
    except (OSError, ValueError) as error:
        raise UserError(f"The image file cannot be read: {error}") from error


class ImageFinder:
    """Finds a file whose path differs in letter case or Unicode form, or lacks the image suffix.

    Windows and macOS ignore the first two, so catalogues made there may too. Thread-safe.
    """

    def __init__(self) -> None:
        self._get_entries = functools.lru_cache(64)(self._list_entries)
        self._lock = threading.Lock()  # one thread lists a large directory, and the others wait

    def read_file(self, file: Location) -> tuple[Location, bytes]:
        try:
            return file, read_image(file)
        except UserError:
            if (found := self.find_file(file)) is None:
                raise
            return found, read_image(found)

    def find_file(self, file: Location) -> Location | None:
        try:
            return file if file.exists() else self._match_name(file)
        except (OSError, ValueError):
            return None

    def _match_name(self, file: Location) -> Location | None:
        if "/" not in file.path or (directory := self.find_file(file.parent)) is None:
            return None
        with self._lock:
            matches = self._get_entries(directory).get(normalize_name(file.name), [])
        if len(matches) > 1:
            raise UserError(f"Several files match the image's name: {', '.join(matches[:5])}.")
        return directory / matches[0] if matches else None

    @staticmethod
    def _list_entries(directory: Location) -> dict[str, list[str]]:
        entries: dict[str, list[str]] = {}
        for child in directory.list_children():
            key = normalize_name(child.name)
            for name in (key, key.rpartition(".")[0]) if has_image_suffix(key) else (key,):
                entries.setdefault(name, []).append(child.name)
        return entries
