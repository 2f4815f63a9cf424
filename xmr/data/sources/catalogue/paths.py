"""Where the images that a cell names are."""

from __future__ import annotations

import functools
import posixpath
import re
from pathlib import PureWindowsPath
from typing import Any
from urllib.parse import unquote

from xmr.core.storage import S3_SCHEME, Location
from xmr.data.feature_cache import compute_content_key
from xmr.data.sources.catalogue.cells import InvalidCell, parse_list, parse_text
from xmr.data.sources.image_files import IMAGE_SUFFIX_PATTERN
from xmr.data.sources.record import WebAddress

_WEB_ADDRESS = re.compile(r"(?:https?:)?//(?=[^/])", re.I)
_WINDOWS_PATH = re.compile(r"[A-Za-z]:/|//")
# An address may contain commas, and a file name spaces too, so only these positions separate two of them.
_ADDRESS_SEPARATOR = re.compile(r"[\s,;|]++(?=(?:https?|s3)://)", re.I)
_PATH_SEPARATOR = re.compile(rf"({IMAGE_SUFFIX_PATTERN})\s*+[,;|\n]?+(?<=[\s,;|])\s*+", re.I)
_LABEL_STUDIO_PATH = re.compile(r"/data/(?:upload/(?:\d+/)?(?P<upload>[^/]+)|local-files/?\?d=(?P<local>.+))")


def parse_image_cell(cell: Any) -> list[str | bytes]:
    """The paths, addresses or file contents in a cell."""
    if isinstance(cell, dict):  # as Hugging Face datasets and shop APIs store images
        cell = next(filter(None, map(cell.get, ("bytes", "path", "src", "url"))), None)
    if isinstance(cell, bytes):
        return [cell]
    if (entries := parse_list(cell)) is not None:
        return [image for entry in entries for image in parse_image_cell(entry)]
    text = parse_text(cell)
    if text[:4].lower() == "http":
        parts = _ADDRESS_SEPARATOR.split(text.rstrip(",;| "))
    else:
        parts = _PATH_SEPARATOR.sub("\\1\0", text).split("\0")
    return [part for part in parts if part]


class ImagePaths:
    def __init__(self, directory: Location) -> None:
        self.directory = directory
        self._find_directory_copy = functools.lru_cache(1024)(self._search_directory_copy)

    def locate(self, reference: str) -> Location | WebAddress:
        reference = reference.strip('"')  # Windows adds the quotes to a copied path
        if _WEB_ADDRESS.match(reference):
            return WebAddress(f"https:{reference}" if reference.startswith("//") else reference)
        path = reference.replace("\\", "/")
        if path.startswith("file://"):
            path = re.sub(r"^/(?=[A-Za-z]:/)", "", unquote(path.removeprefix("file://")))
        if path.startswith(S3_SCHEME):
            return Location.of(path)
        if "://" in path and (scheme := re.match(r"\w+://", path)):
            raise InvalidCell(f"xmr reads images from paths, http(s):// and s3://, not from {scheme[0]}.")
        if _WINDOWS_PATH.match(path) and not Location.of(path).exists():
            return self._find_directory_copy(PureWindowsPath(path).parent) / PureWindowsPath(path).name
        if (match := _LABEL_STUDIO_PATH.fullmatch(path)) and not Location.of(path).exists():
            return self._find_label_studio_file(match)
        if path.startswith(("/", "~/")):
            return Location.of(path)
        scheme_prefix = S3_SCHEME if self.directory.is_remote else ""
        return Location(scheme_prefix + posixpath.normpath(f"{self.directory.path}/{path}"))

    def derive_id(self, reference: str, image: Location | WebAddress) -> str:
        """A path within the catalogue's directory, or else a hash. Neither changes when that moves."""
        prefix = f"{self.directory.uri.rstrip('/')}/"
        is_absolute = reference.strip('"').startswith(("/", "~", "..", "file://", S3_SCHEME))
        if image.uri.startswith(prefix) and not is_absolute:
            return image.uri.removeprefix(prefix)
        return compute_content_key(reference.replace("\\", "/").encode())[:16]

    def _find_label_studio_file(self, match: re.Match[str]) -> Location:
        """Label Studio prefixes an upload with a hash, and names a local file from a root of its own."""
        if name := match["upload"]:
            candidates = [unquote(name), re.sub(r"^[0-9a-f]{8}-", "", unquote(name))]
        else:
            parts = unquote(match["local"]).strip("/").split("/")
            candidates = ["/".join(parts[start:]) for start in range(len(parts))]
        files = [self.directory / candidate for candidate in candidates]
        return next((file for file in files[:-1] if file.exists()), files[-1])

    def _search_directory_copy(self, original: PureWindowsPath) -> Location:
        """C:/Users/ann/shop/photos became the `photos` beside the catalogue."""
        parts = original.parts[1:]
        for start in range(len(parts)):
            if (copy := self.directory / "/".join(parts[start:])).is_directory():
                return copy
        if original.name == self.directory.name:
            return self.directory
        raise InvalidCell(
            f"The Windows directory {original} has no copy beside the catalogue. "
            "Put one there, or name the copy with --image-folder."
        )
