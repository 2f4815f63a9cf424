"""The connection to MLflow's store."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.entities import PagedList
from sqlalchemy.exc import SQLAlchemyError

from xmr.core import workspace
from xmr.core.errors import RunError
from xmr.tracking.relocation import relocate_artifacts

PAGE_SIZE = 1000


def is_server() -> bool:
    """A server stores artifacts itself, and may not see this machine's files."""
    return workspace.get_tracking_uri().startswith(("http://", "https://"))


@functools.cache
def _create_client(uri: str) -> MlflowClient:
    if not uri.startswith("sqlite:"):
        return MlflowClient(uri, uri)
    directory = workspace.get_local_directory()
    directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):  # a read-only workspace can still be searched
        return MlflowClient(uri, uri)
    # Processes that open a new database concurrently race to create its tables.
    with FileLock(directory / ".mlflow.lock"):
        client = MlflowClient(uri, uri)
        client.search_registered_models(max_results=1)
        if not os.environ.get("MLFLOW_TRACKING_URI"):  # another store may serve several workspaces
            relocate_artifacts(uri, workspace.get_home().url)
    return client


@contextlib.contextmanager
def open_client() -> Iterator[MlflowClient]:
    """A client whose failures, with any kind of store, are raised as `RunError`."""
    uri = workspace.get_tracking_uri()
    try:
        yield _create_client(uri)
    except (MlflowException, SQLAlchemyError, OSError) as error:
        message = f"MLflow at {uri.partition('?')[0]} failed: {str(error).strip().partition('\n')[0][:300]}"
        raise RunError(re.sub(r"//[^/\s]*@", "//", message)) from error  # without any password


@contextlib.contextmanager
def suppress_errors(*codes: str) -> Iterator[None]:
    """Suppress an `MlflowException` whose `error_code` is in `codes`."""
    try:
        yield
    except MlflowException as error:
        if error.error_code not in codes:
            raise


def iterate_pages[T](search: Callable[..., PagedList[T]]) -> Iterator[T]:
    """All results of one of the client's `search_*` methods."""
    token = None
    while True:
        yield from (page := search(max_results=PAGE_SIZE, page_token=token))
        if not (token := page.token):
            return
