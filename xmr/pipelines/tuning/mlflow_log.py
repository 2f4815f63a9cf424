"""A sweep's trials as nested MLflow runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from xmr.pipelines.tuning.journal import Journal, TrialRecord
from xmr.tracking import Run

RUN_STATUSES = {"finished": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}


@contextlib.contextmanager
def log_trials(journal: Journal, parent: Run) -> Iterator[None]:
    """Log each trial in the background as it ends. Any that MLflow missed are logged after the block."""
    executor = ThreadPoolExecutor(1)
    journal.listeners.append(lambda trial: executor.submit(_log_trial, journal, trial, parent))
    try:
        yield
    finally:
        executor.shutdown(cancel_futures=True)
    for trial in journal.trials.values():
        _log_trial(journal, trial, parent)


def mark_best_trial(trial: TrialRecord, is_best: bool = True) -> None:
    run = Run(trial.run_id)
    run.rename(_get_run_name(trial, "BEST" if is_best else trial.status))
    run.set_tag("xmr.best_trial", str(is_best).lower())


def _get_run_name(trial: TrialRecord, outcome: str) -> str:
    return f"trial {trial.number} {trial.method} ({outcome})"


def _log_trial(journal: Journal, trial: TrialRecord, parent: Run) -> None:
    if trial.status == "running" or trial.is_logged:
        return
    config = journal.sweep.config
    if not trial.run_id:
        name = _get_run_name(trial, trial.status)
        trial.run_id = Run.start(name, config.manifest, "trial", parent, trial.start_time).id
        journal.save_trial(trial)
    run = Run(trial.run_id)
    if trial.failure:
        run.set_tag("xmr.failure", trial.failure)
        run.log_params(trial.values | {"method": trial.method})
    else:
        run.log_params(config.resolve_trial(trial.method, trial.values).model_dump(mode="json"))
        score_name = "search/judged_ndcg@10" if journal.sweep.search_data else "score"  # as in a release
        run.log_metrics({score_name: trial.score, "epoch_score": trial.epoch_score})
    run.log_epochs(trial.records, trial.start_time)
    run.set_status(RUN_STATUSES[trial.status], trial.start_time + trial.seconds)
    trial.is_logged = True
    journal.save_trial(trial)
