"""The live table of a sweep."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from rich.live import Live
from rich.table import Table
from rich.text import Text

from xmr.core import progress
from xmr.pipelines.tuning.journal import Journal, TrialRecord

MAX_ROWS = 12


def format_trial(trial: TrialRecord) -> list[str]:
    values = " ".join(f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in trial.values.items())
    return [
        str(trial.number),
        trial.method,
        f"{trial.percent:.0f}%" if trial.status == "running" else trial.status,
        "" if trial.score is None else f"{trial.score:.4f}",
        f"{trial.seconds:.1f} s",
        trial.failure or values or "the recipe, unchanged",
    ]


@contextlib.contextmanager
def show_trial_table(journal: Journal) -> Iterator[None]:
    """The running and the best trials. A log file gets a line for each trial that ends."""
    console = progress.get_console()
    live = Live(console=console, redirect_stdout=False)

    def show_trial(changed: TrialRecord) -> None:
        if not console.is_terminal:
            if changed.status != "running":
                console.print("Trial " + "  ".join(format_trial(changed)))
            return
        trials = sorted(journal.trials.values(), key=lambda t: (t.status != "running", -(t.score or 0)))
        ended_count = sum(trial.status != "running" for trial in trials)
        table = Table("trial", "method", "status", "validation", "time", "settings", box=None)
        table.caption = f"{ended_count} trials ended"
        for trial in trials[:MAX_ROWS]:
            table.add_row(*map(Text, format_trial(trial)), style="bold" if trial is journal.best else "")
        live.update(table)

    journal.listeners.append(show_trial)
    with live if console.is_terminal else contextlib.nullcontext():
        yield
