"""The on-disk cache of converted models and of check results, so that each is computed once."""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

from xmr.core.storage import Location
from xmr.encoders.files import ModelFiles

# Increment this when a change to a check should invalidate its cached results.
CHECK_VERSION = 1


def get_cache_directory() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return Path(os.environ.get("XMR_CACHE") or base / "xmr").expanduser() / "encoders"


def get_or_create_entry[T](
    name: str, key: Any, read_entry: Callable[[Path], T | None], create_entry: Callable[[Path], T]
) -> T:
    """Each function gets the entry's directory. The first process creates the entry while others wait."""
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:16]
    directory = get_cache_directory() / f"{name}-{digest}"
    if entry := read_entry(directory):
        return entry
    directory = _ensure_writable_directory(directory)
    with FileLock(directory / "lock"):
        return read_entry(directory) or create_entry(directory)


def run_cached_check(
    name: str, files: ModelFiles, options: Any, libraries: Sequence[str], run_check: Callable[[], Any]
) -> Any:
    """Return the JSON result of `run_check`, which runs once for each revision and `libraries` version."""

    def read_entry(directory: Path) -> Any:
        with contextlib.suppress(OSError, ValueError):
            return json.loads((directory / "check.json").read_bytes())

    def create_entry(directory: Path) -> Any:
        entry = {"result": run_check()}
        Location.of(directory / "check.json").write_json(entry)
        return entry

    key = [CHECK_VERSION, files.revision, options, [version(library) for library in libraries]]
    return get_or_create_entry(f"{Path(files.model).name}-{name}", key, read_entry, create_entry)["result"]


def _ensure_writable_directory(directory: Path) -> Path:
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    if os.access(directory, os.W_OK):
        return directory
    # A container may have a read-only home directory. Each process then uses a temporary one.
    temporary_directory = tempfile.mkdtemp(prefix="xmr-encoder-")
    atexit.register(shutil.rmtree, temporary_directory, ignore_errors=True)
    return Path(temporary_directory)
