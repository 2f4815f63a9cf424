"""Locks in the workspace, which hold across processes and machines and end with their process.

On a disk a lock is `flock`. On S3 it is a lease: an object created by a conditional write and renewed
by its holder. Its age is measured on the server's clock.
"""

from __future__ import annotations

import contextlib
import errno
import random
import threading
import time
import uuid
from collections.abc import Iterator
from email.utils import parsedate_to_datetime

import filelock

from xmr.core import s3, workspace
from xmr.core.storage import Location

LEASE_SECONDS = 30.0
PRUNE_LOCK = "prune"


class LockBusy(Exception):
    """Another holder has the lock, and `blocking` is false."""


@contextlib.contextmanager
def hold_lock(name: str, blocking: bool = True) -> Iterator[None]:
    """`name` is a relative path. The lock is not reentrant."""
    file = workspace.get_home() / "locks" / name
    with _hold_lease(file, blocking) if file.is_remote else _hold_file_lock(file, blocking):
        yield


def is_read_only_error(error: OSError) -> bool:
    return isinstance(error, PermissionError) or error.errno == errno.EROFS


@contextlib.contextmanager
def protect_from_prune(dataset_name: str) -> Iterator[None]:
    """During the block, `xmr prune` leaves this dataset, the feature cache and unregistered bundles."""
    name = f"readers/{workspace.check_name(dataset_name)}@{uuid.uuid4().hex}"
    with contextlib.ExitStack() as stack:
        with hold_lock(PRUNE_LOCK):
            stack.callback((workspace.get_home() / "locks" / name).delete)
            stack.enter_context(hold_lock(name))
        yield


def list_protected_datasets() -> set[str]:
    """Call with `PRUNE_LOCK` held. Deletes the markers of processes that have ended."""
    names = set()
    for marker in (workspace.get_home() / "locks" / "readers").list_children():
        try:
            with hold_lock(f"readers/{marker.name}", blocking=False):
                pass
            marker.delete()
        except LockBusy:
            names.add(marker.name.partition("@")[0])
    return names


@contextlib.contextmanager
def _hold_file_lock(file: Location, blocking: bool) -> Iterator[None]:
    lock = filelock.FileLock(file.path, thread_local=False)
    try:
        lock.acquire(blocking=blocking, poll_interval=0.005)
    except filelock.Timeout:
        raise LockBusy(file.name) from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _hold_lease(file: Location, blocking: bool) -> Iterator[None]:
    bucket, released = file.bucket, threading.Event()
    with s3.translate_errors(f"Cannot lock {file}"):
        delay = 0.01
        while (etag := _acquire_lease(file)) is None:
            if not blocking:
                raise LockBusy(file.name)
            time.sleep(random.uniform(0, delay := min(2 * delay, 0.25)))

    def renew_lease() -> None:
        nonlocal etag
        while etag and not released.wait(LEASE_SECONDS / 6):
            with contextlib.suppress(OSError), s3.translate_errors(f"Cannot renew {file}"):
                etag = bucket.put_if(file.key, uuid.uuid4().bytes, etag)

    renewer = threading.Thread(target=renew_lease, name="xmr-lease", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        if etag:  # a lease that cannot be deleted expires
            with contextlib.suppress(OSError), s3.translate_errors(f"Cannot unlock {file}"):
                bucket.client.delete_object(Bucket=bucket.name, Key=file.key, IfMatch=etag)


def _acquire_lease(file: Location) -> str | None:
    """The ETag of the new lease, or None if another holder's is still valid."""
    bucket = file.bucket
    if etag := bucket.put_if(file.key, uuid.uuid4().bytes, None):
        return etag
    if (lease := bucket.get_object(file.key)) is None:
        return bucket.put_if(file.key, uuid.uuid4().bytes, None)
    lease["Body"].read()
    now = parsedate_to_datetime(lease["ResponseMetadata"]["HTTPHeaders"]["date"])
    if (now - lease["LastModified"]).total_seconds() <= LEASE_SECONDS:
        return None
    return bucket.put_if(file.key, uuid.uuid4().bytes, lease["ETag"])
