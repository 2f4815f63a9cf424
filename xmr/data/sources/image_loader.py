"""Reads and hashes the images that rows name, concurrently and in the rows' order."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from xmr.core.errors import UserError
from xmr.core.storage import Location
from xmr.data.feature_cache import compute_content_key
from xmr.data.item import MAX_IMAGES
from xmr.data.sources.downloads import ImageDownloader
from xmr.data.sources.image_files import ImageFinder
from xmr.data.sources.record import ImageSource, SourceRow, WebAddress

THREAD_COUNT = 32
LOCAL_BATCH_ROWS = 64
MAX_PENDING_LOCAL_BATCHES = 8
MAX_PENDING_ROWS = 128  # a row may hold a whole image


class LoadedImage(NamedTuple):
    uri: str  # where the bytes are; after an error, what the row names
    key: str = ""
    error: str = ""


LoadedRow = tuple[SourceRow, list[LoadedImage]]


class ImageLoader:
    def __init__(self, embedded_directory: Location) -> None:
        self._embedded_directory = embedded_directory
        self._finder = ImageFinder()
        self._downloader = ImageDownloader()

    def load_rows(self, rows: Iterable[SourceRow]) -> Generator[LoadedRow]:
        pool = ThreadPoolExecutor(THREAD_COUNT)
        pending: deque[Future[list[LoadedRow]]] = deque()
        try:
            for batch in _batch_rows(rows):
                if not (pending or any(row.images for row in batch)):
                    yield from ((row, []) for row in batch)
                    continue
                pending.append(pool.submit(list, map(self._load_row, batch)))
                is_full = len(batch) == LOCAL_BATCH_ROWS
                if len(pending) >= (MAX_PENDING_LOCAL_BATCHES if is_full else MAX_PENDING_ROWS):
                    yield from pending.popleft().result()
            for future in pending:
                yield from future.result()
        finally:
            self._downloader.close()
            pool.shutdown(cancel_futures=True)

    def _load_row(self, row: SourceRow) -> LoadedRow:
        if len(row.images) > MAX_IMAGES:
            row.problem = row.problem or f"An item may have at most {MAX_IMAGES} images."
        return row, [] if row.problem else list(map(self._load_image, row.images))

    def _load_image(self, image: ImageSource) -> LoadedImage:
        if isinstance(image, bytes):
            key = compute_content_key(image)
            if not (file := self._embedded_directory / key).exists():
                file.write_bytes(image)
            return LoadedImage(file.uri, key)
        try:
            if isinstance(image, WebAddress):
                file = self._downloader.download_image(image.uri)
                return LoadedImage(file.uri, file.name)
            file, content = self._finder.read_file(image)
        except UserError as error:
            return LoadedImage(image.uri, error=str(error))
        return LoadedImage(file.uri, compute_content_key(content))


def _batch_rows(rows: Iterable[SourceRow]) -> Iterator[list[SourceRow]]:
    """A task for each local file would cost more than reading it. Any other image ends its batch."""
    batch = []
    for row in rows:
        batch.append(row)
        is_local = all(isinstance(image, Location) and not image.is_remote for image in row.images)
        if not is_local or len(batch) == LOCAL_BATCH_ROWS:
            yield batch
            batch = []
    yield batch
