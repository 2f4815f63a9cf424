"""The retriever that a replica serves, kept current with the registry and with the collection."""

from __future__ import annotations

import hashlib
import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from xmr import tracking
from xmr.core import workspace
from xmr.core.errors import RunError, UserError
from xmr.core.locks import is_read_only_error
from xmr.core.storage import Location
from xmr.core.workspace import ModelVersion
from xmr.search.encoding import Encoders
from xmr.search.live_index import LiveIndex
from xmr.search.retriever import POLL_SECONDS, Retriever

REGISTRY_POLL_SECONDS = 2.0
COMPACTION_POLL_SECONDS = 10.0
LOAD_RETRY_SECONDS = 30.0  # before a version that failed to load is loaded again

logger = logging.getLogger(__name__)


class LoadFailure(NamedTuple):
    version: ModelVersion
    message: str
    retry_time: float


class LiveModel:
    """A request reads `retriever` once and keeps the reference, so it never sees two versions."""

    def __init__(self, reference: str, thread_count: int = 1) -> None:
        self.reference = reference
        self.thread_count = thread_count
        self._problems: dict[str, str] = {}  # by action
        self._failure: LoadFailure | None = None
        self._swap_lock = threading.Lock()
        self._stop_event = threading.Event()
        try:
            self.retriever = self._load_version(tracking.resolve_version(reference), None)
        except (UserError, RunError, OSError) as error:
            # A replica that restarts during an outage serves the same version as the other replicas.
            if not self._last_version_file.exists():
                raise
            self.retriever = self._load_version(self._read_last_version(), None)
            self._record_problem(f"follow {reference}", error)

    @property
    def index(self) -> LiveIndex:
        return self.retriever.index

    @property
    def problems(self) -> list[str]:
        return [*self._problems.copy().values(), *self.index.problems]

    def apply_write(self, write: Callable[[LiveIndex], object]) -> None:
        """Call `write(index)`. The served index has the change on return, even after a concurrent swap."""
        index = self.index
        write(index)
        with self._swap_lock:
            served_index = self.index
        if served_index is not index:
            served_index.refresh()

    def start_polling(self, should_compact: Callable[[], bool] = lambda: True) -> None:
        """One thread each, so that a slow load or an unresponsive registry does not delay item changes."""

        def compact_collection() -> None:
            try:
                if should_compact():
                    self.index.compact_if_needed()
            except OSError as error:
                if not is_read_only_error(error):  # a read-only workspace is served as it is
                    raise

        self.run_periodically(f"follow {self.reference}", self.follow_registry, REGISTRY_POLL_SECONDS)
        self.run_periodically("read the collection", lambda: self.index.refresh(), POLL_SECONDS)
        self.run_periodically("compact the collection", compact_collection, COMPACTION_POLL_SECONDS)

    def stop_polling(self) -> None:
        self._stop_event.set()

    def run_periodically(self, action: str, function: Callable[[], object], interval_seconds: float) -> None:
        """Call `function` in a thread until `stop_polling`. While it raises, `problems` names `action`."""

        def run_loop() -> None:
            while not self._stop_event.wait(interval_seconds):
                try:
                    function()
                    self._problems.pop(action, None)
                except Exception as error:
                    self._record_problem(action, error)

        threading.Thread(target=run_loop, name=f"xmr: {action}", daemon=True).start()

    def _record_problem(self, action: str, error: Exception) -> None:
        message = f"Cannot {action}: {error}"
        if self._problems.get(action) != message:
            logger.warning(message)
        self._problems[action] = message

    def follow_registry(self) -> None:
        """Swap to the version that `reference` resolves to. Raise RunError if it fails to load."""
        version = tracking.resolve_version(self.reference)
        if version == self.index.version:
            self._failure = None
            return
        if self._failure and self._failure.version == version and time.monotonic() < self._failure.retry_time:
            raise RunError(self._failure.message)
        try:
            retriever = self._load_version(version, self.retriever.encoders)
            retriever.index.refresh()  # the bulk of the changes, before writes have to wait for the lock
            with self._swap_lock:
                retriever.index.refresh()
                self.retriever = retriever
        except Exception as error:
            message = f"{version} failed to load: {error}"
            self._failure = LoadFailure(version, message, time.monotonic() + LOAD_RETRY_SECONDS)
            raise RunError(message) from error

    def _load_version(self, version: ModelVersion, loaded_encoders: Encoders | None) -> Retriever:
        retriever = Retriever.open(version, self.thread_count, loaded_encoders)
        retriever.warm_up()
        fields = {"name": version.name, "version": version.version, "run_id": version.run_id}
        try:
            self._last_version_file.write_json(fields | {"bundle": version.bundle.name})
        except OSError as error:  # the workspace may be read-only
            logger.info("Cannot record the served version: %s", error)
        return retriever

    @property
    def _last_version_file(self) -> Location:
        """Records the version that last loaded for `reference`."""
        name = self.reference.partition("@")[0].partition("/")[0]
        key = hashlib.sha256(self.reference.encode()).hexdigest()[:16]
        return workspace.get_model_directory(name) / "served" / f"{key}.json"

    def _read_last_version(self) -> ModelVersion:
        fields = self._last_version_file.read_json()
        bundle = workspace.get_bundle_directory(fields["name"], fields["bundle"])
        return ModelVersion(fields["name"], fields["version"], fields["run_id"], bundle)
