"""A process that kills a server's descendants when the server exits, also after SIGKILL.

Ray leaves HAProxy running, and bound to the port, unless it shuts down gracefully.
"""

from __future__ import annotations

import contextlib
import os
import select
import subprocess
import sys
from collections.abc import Iterator

import psutil

POLL_INTERVAL_SECONDS = 2.0


@contextlib.contextmanager
def reap_descendants() -> Iterator[None]:
    """No process that the block starts outlives it."""
    # In a new session, so that a signal to this process group does not reach it.
    with subprocess.Popen([sys.executable, "-P", __file__], stdin=subprocess.PIPE, start_new_session=True):
        yield


def _run_reaper() -> None:
    server, start_time = psutil.Process(os.getppid()), psutil.Process().create_time()
    descendants: set[psutil.Process] = set()
    is_stdin_closed = False
    while not is_stdin_closed:
        is_stdin_closed = bool(select.select([sys.stdin], [], [], POLL_INTERVAL_SECONDS)[0])
        # Accumulated, since an orphaned process is no longer a descendant.
        descendants = {process for process in descendants if process.is_running()}
        with contextlib.suppress(psutil.NoSuchProcess):
            descendants |= {p for p in server.children(recursive=True) if p.create_time() > start_time}
    for process in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    _run_reaper()
