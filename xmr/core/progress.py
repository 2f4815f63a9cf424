"""Progress for people, on standard error."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeRemainingColumn,
)

LOG_INTERVAL_SECONDS = 10


def get_console() -> Console:
    # Markup is off because messages quote users' text.
    return Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_status(message: str) -> None:
    get_console().print(message)


@contextlib.contextmanager
def show_progress(title: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Yields `update_progress(done, note="")`. A log file gets an occasional line instead of the bar."""
    output = get_console()
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
    )
    last_log_time = time.monotonic()

    def update_progress(done: int, note: str = "") -> None:
        nonlocal last_log_time
        display.update(task, completed=done, note=note)
        if not output.is_terminal and time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            output.print(f"{title} {done}{f'/{total}' if total else ''} {note}")

    display = Progress(
        *columns,
        console=output,
        refresh_per_second=4,
        redirect_stdout=False,
        transient=total is None,
        disable=not output.is_terminal,
    )
    with display:
        task = display.add_task(title, total=total, note="")
        yield update_progress
