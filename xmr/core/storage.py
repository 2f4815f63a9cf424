"""Files and directories on a local disk or S3, behind one small path type."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import fs as arrow_fs

from xmr.core import s3

S3_SCHEME = "s3://"
MULTIPART_BYTES = 8 << 20  # below this, starting the threads of a managed upload costs more than it saves


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@dataclass(frozen=True, order=True)
class Location:
    """An absolute local path or an `s3://` URI. It holds no connection, so it can travel to workers."""

    uri: str

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> Location:
        text = os.fspath(path)
        if text.startswith(S3_SCHEME):
            return cls(text.rstrip("/"))
        return cls(os.path.abspath(Path(text).expanduser()))  # noqa: PTH100 - links stay as the user gave them

    def __truediv__(self, name: str) -> Location:
        return Location(f"{self.uri.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return self.uri

    @property
    def is_remote(self) -> bool:
        return self.uri.startswith(S3_SCHEME)

    @property
    def path(self) -> str:
        """The path without a scheme, as `filesystem` expects it."""
        return self.uri.removeprefix(S3_SCHEME)

    @property
    def url(self) -> str:
        """With a scheme and escapes, for programs that parse what they are given."""
        return self.uri if self.is_remote else Path(self.path).as_uri()

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        return Location(self.uri.rpartition("/")[0] or "/")

    @property
    def filesystem(self) -> arrow_fs.FileSystem:
        if not self.is_remote:
            return arrow_fs.LocalFileSystem()
        return self.bucket.filesystem

    @property
    def bucket(self) -> s3.Bucket:
        return s3.resolve_bucket(self.path.partition("/")[0])

    @property
    def key(self) -> str:
        """The object key within `bucket`."""
        return self.path.partition("/")[2]

    def get_info(self) -> arrow_fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return bool(self.get_info().type != arrow_fs.FileType.NotFound)

    def is_directory(self) -> bool:
        return bool(self.get_info().type == arrow_fs.FileType.Directory)

    def list_children(self) -> list[Location]:
        """What the directory holds, sorted, without hidden entries. A missing directory holds nothing."""
        found = self.filesystem.get_file_info(arrow_fs.FileSelector(self.path, allow_not_found=True))
        return sorted(self / entry.base_name for entry in found if not entry.base_name.startswith("."))

    def list_files(self) -> dict[str, arrow_fs.FileInfo]:
        """Every file below the directory, hidden ones included, by relative path."""
        selector = arrow_fs.FileSelector(self.path, allow_not_found=True, recursive=True)
        entries = self.filesystem.get_file_info(selector)
        return {entry.path[len(self.path) + 1 :]: entry for entry in entries if entry.is_file}

    def open(self) -> pa.NativeFile:
        """A seekable reader."""
        return self.filesystem.open_input_file(self.path)

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def read_json(self) -> Any:
        return json.loads(self.read_bytes())

    @contextlib.contextmanager
    def create(self, replace: bool = True) -> Iterator[BinaryIO]:
        """A writer whose file appears whole when the block ends, or not at all."""
        directory = Path(tempfile.gettempdir() if self.is_remote else self.parent.path)
        directory.mkdir(parents=True, exist_ok=True)
        temporary_file = directory / f".{self.name}.{uuid.uuid4().hex}"
        try:
            with temporary_file.open("wb") as file:
                yield file
            self._publish(temporary_file, replace)
        finally:
            temporary_file.unlink(missing_ok=True)

    def _publish(self, temporary_file: Path, replace: bool) -> None:
        if self.is_remote:
            # Arrow's S3 writer publishes a partial object when interrupted; boto3 publishes all or nothing.
            bucket = self.bucket
            with s3.translate_errors(f"Cannot write {self}"), temporary_file.open("rb") as content:
                if not replace:
                    if bucket.put_if(self.key, content.read(), etag=None) is None:
                        raise FileExistsError(f"{self} exists.")
                elif temporary_file.stat().st_size < MULTIPART_BYTES:
                    bucket.client.put_object(Body=content, Bucket=bucket.name, Key=self.key)
                else:
                    bucket.client.upload_fileobj(content, bucket.name, self.key)
        else:
            fsync_path(temporary_file)
            (os.replace if replace else os.link)(temporary_file, self.path)
            fsync_path(temporary_file.parent)

    def write_new(self, content: bytes) -> bool:
        """Write the file unless it exists. Of several writers at once, exactly one gets True."""
        with contextlib.suppress(FileExistsError):
            with self.create(replace=False) as file:
                file.write(content)
            return True
        return False

    def write_bytes(self, content: bytes) -> None:
        with self.create() as file:
            file.write(content)

    def write_json(self, value: Any) -> None:
        self.write_bytes(json.dumps(value, indent=1, ensure_ascii=False).encode())

    def delete(self) -> None:
        """Remove the file or the whole directory, if it exists."""
        with contextlib.suppress(FileNotFoundError):
            if self.is_directory():
                self.filesystem.delete_dir(self.path)
            else:
                self.filesystem.delete_file(self.path)

    def copy_to(self, target: Location) -> None:
        """Copy a file, or a directory with all that it holds."""
        if self.is_directory():
            for child in self.list_children():
                child.copy_to(target / child.name)
            return
        with self.open() as source, target.create() as sink:
            while block := source.read(8 << 20):
                sink.write(block)
