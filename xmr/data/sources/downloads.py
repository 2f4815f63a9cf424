"""Downloads the images that a catalogue names by web address.

downloads/images/KEY            the bytes, which datasets refer to
downloads/addresses/HASH.json   the key and the validators of an address's last response
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable

from xmr.core import workspace
from xmr.core.storage import Location
from xmr.data.feature_cache import compute_content_key
from xmr.data.sources.http_client import HttpClient

# The request header that revalidates each response header.
VALIDATORS = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}


def get_downloads_directory() -> Location:
    return workspace.get_home() / "downloads"


class ImageDownloader:
    """Thread-safe. Each run asks the server again, and receives the bytes only if they have changed."""

    def __init__(self) -> None:
        self._client = HttpClient()
        self.download_image = functools.lru_cache(1 << 14)(self._download_image)  # rows may repeat one

    def close(self) -> None:
        self._client.close()

    def _download_image(self, url: str) -> Location:
        """Returns the stored file, whose name is its key. Raises `UserError` with the cause."""
        directory = get_downloads_directory()
        record_file = directory / f"addresses/{compute_content_key(url.encode())}.json"
        key, conditions = _read_record(record_file)
        is_stored = key and _is_intact(directory / "images" / key)
        response = self._client.fetch(url, conditions if is_stored else {})
        if response.content is not None:
            key = compute_content_key(response.content)
            if not _is_intact(file := directory / "images" / key):
                file.write_bytes(response.content)
            conditions = {
                VALIDATORS[name]: response.headers[name] for name in VALIDATORS if name in response.headers
            }
            record_file.write_json({"key": key, "conditions": conditions})
        return directory / "images" / key


def retain_downloads(image_keys: Iterable[str]) -> int:
    """Erase all other downloaded images. Returns their number."""
    retained_keys, directory = set(image_keys), get_downloads_directory()
    erased = [file for file in (directory / "images").list_children() if file.name not in retained_keys]
    records = [
        f for f in (directory / "addresses").list_children() if _read_record(f)[0] not in retained_keys
    ]
    for file in (*records, *erased):
        file.delete()
    return len(erased)


def _read_record(file: Location) -> tuple[str, dict[str, str]]:
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        record = file.read_json()
        return record["key"], record["conditions"]
    return "", {}


def _is_intact(file: Location) -> bool:
    try:
        return compute_content_key(file.read_bytes()) == file.name
    except FileNotFoundError:
        return False
