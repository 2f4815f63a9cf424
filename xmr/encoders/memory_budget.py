"""A limit on the memory that concurrent threads reserve."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator


class MemoryBudget:
    def __init__(self, capacity_bytes: int) -> None:
        self._available_bytes = capacity_bytes
        # One reservation never takes the whole capacity, so that small ones proceed beside it.
        self._max_bytes = capacity_bytes * 3 // 4
        self._small_bytes = capacity_bytes // 16
        self._released = threading.Condition()
        self._queue_lock = threading.Lock()

    @contextlib.contextmanager
    def reserve(self, byte_count: int) -> Iterator[None]:
        """Block until `byte_count` is available. A request above the capacity excludes other large ones."""
        byte_count = min(byte_count, self._max_bytes)
        # Large requests wait one at a time, so that a stream of medium ones cannot starve them.
        with self._queue_lock if byte_count > self._small_bytes else contextlib.nullcontext(), self._released:
            self._released.wait_for(lambda: self._available_bytes >= byte_count)
            self._available_bytes -= byte_count
        try:
            yield
        finally:
            with self._released:
                self._available_bytes += byte_count
                self._released.notify_all()
