"""`xmr tune`: run the trials, log each, and register the best."""

from __future__ import annotations

import logging
import math
import time
from typing import Any

import yaml
from ray import tune

from xmr.core import workspace
from xmr.core.errors import RunError
from xmr.core.progress import print_status
from xmr.core.storage import Location
from xmr.data.dataset import Dataset
from xmr.evaluation.report.sweep import plot_importances, plot_progress
from xmr.pipelines import runtime
from xmr.pipelines.release import release_model
from xmr.pipelines.resumable_run import open_resumable_run, record_run_status
from xmr.pipelines.search_data import build_search_data
from xmr.pipelines.tuning.config import SweepConfig
from xmr.pipelines.tuning.display import show_trial_table
from xmr.pipelines.tuning.journal import Journal, TrialRecord
from xmr.pipelines.tuning.mlflow_log import log_trials, mark_best_trial
from xmr.pipelines.tuning.search import TrialScheduler, TrialSearcher, compute_importances
from xmr.pipelines.tuning.trial import Sweep, run_trial
from xmr.tracking import Run
from xmr.training.result import TrainingResult
from xmr.training.search.settings import SearchFitConfig

# A shared cluster may autoscale, and its pending trials are what makes it add nodes.
MIN_SHARED_CLUSTER_CONCURRENCY = 8
RESULT_FIELDS = {
    "number",
    "method",
    "values",
    "status",
    "score",
    "epoch_score",
    "seconds",
    "failure",
    "run_id",
}


def run_sweep(
    dataset: Dataset,
    config: SweepConfig,
    name: str,
    trials: int | None,
    minutes: float | None,
    workers: int = 1,
    queries: Location | None = None,
) -> dict[str, Any]:
    """Ends after `trials` trials or `minutes` minutes, whichever is set and comes first."""
    start_time = time.monotonic()
    with runtime.connect_to_ray():
        search_data = build_search_data(dataset, queries, SearchFitConfig()) if queries else None
        resources = runtime.get_task_resources() if workers == 1 else runtime.get_worker_resources(workers, 1)
        runtime.require_shared_storage()
        with open_resumable_run(
            "tune", name, dataset, [config.get_identity(), workers], queries
        ) as resumable:
            may_autoscale = workers == 1 and not runtime.is_private_cluster()
            journal = Journal(
                Sweep(dataset, config, workers, resources, resumable.directory, may_autoscale, search_data)
            )
            with log_trials(journal, resumable.run), show_trial_table(journal):
                _run_trials(journal, trials, journal.start_time + 60 * (minutes or math.inf))
            capacity = runtime.count_schedulable_workers(runtime.list_nodes(), resources.cpus, resources.gpus)
            result = _release_best_trial(journal, name, resumable.run, queries)
    result["seconds"]["total"] = time.monotonic() - start_time
    return result | {"trials_at_once": min(capacity // workers, _get_max_concurrency(journal.sweep))}


def _get_max_concurrency(sweep: Sweep) -> int:
    capacity = sweep.resources.capacity // sweep.workers
    return max(capacity, MIN_SHARED_CLUSTER_CONCURRENCY) if sweep.may_autoscale else capacity


def _run_trials(journal: Journal, trials: int | None, deadline: float) -> None:
    sweep, earlier = journal.sweep, list(journal.trials.values())
    if trials is not None and trials <= len(earlier):
        return
    print_status(f"Searching, up to {_get_max_concurrency(sweep)} trials at a time")
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    # A DDP trial only waits for its workers. If it held a CPU, none might be left for them.
    bundle = sweep.resources.bundle if sweep.workers == 1 else {"memory": 1e6}
    seed = sweep.config.resolve_trial(next(iter(sweep.config.spaces)), {}).seed
    tune.Tuner(
        tune.with_resources(tune.with_parameters(run_trial, sweep=sweep), bundle),
        tune_config=tune.TuneConfig(
            search_alg=TrialSearcher(sweep.config, earlier, seed, deadline),
            scheduler=TrialScheduler(sweep, deadline),
            num_samples=-1 if trials is None else trials - len(earlier),
            max_concurrent_trials=_get_max_concurrency(sweep),
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name=f"xmr-{time.time_ns()}",
            storage_path=(sweep.directory / "ray").path,
            storage_filesystem=sweep.directory.filesystem,
            callbacks=[journal],
            verbose=0,
        ),
    ).fit()


def _release_best_trial(
    journal: Journal, name: str, sweep_run: Run, queries: Location | None
) -> dict[str, Any]:
    sweep, best, trials = journal.sweep, journal.best, list(journal.trials.values())
    if best is None:
        sweep.directory.delete()  # or the same command would find all its trials done, and fail again
        raise RunError(f"No trial finished. {next((t.failure for t in trials if t.failure), '')}")
    config = sweep.config.resolve_trial(best.method, best.values)
    settings = config.model_dump(mode="json")
    recipe = yaml.safe_dump(settings, sort_keys=False)
    with record_run_status(run := _get_release_run(journal, best, name, sweep_run)):
        recipe_file = workspace.get_model_directory(name) / "recipes" / f"{run.id}.yaml"
        recipe_file.write_bytes(recipe.encode())
        run.log_file("recipe.yaml", recipe)
        run.log_params(settings | {"workers": sweep.workers, "best_trial": best.number})
        run.log_file("progress.png", plot_progress([trial.model_dump() for trial in trials]))
        if importances := compute_importances(sweep.config, trials):
            run.log_file("importance.png", plot_importances(importances))
        mark_best_trial(best)
        fitted = TrainingResult.load(sweep.get_trial_directory(best.number) / "fitted")
        run.log_epochs(fitted.history, best.start_time)
        result = release_model(name, sweep.dataset, config, fitted, run, queries)
        run.rename(f"{name}/{result['version']} sweep of {len(trials)} trials, {best.method}")
    result["seconds"]["trials"] = sum(trial.seconds for trial in trials)
    return result | {
        "recipe": str(recipe_file),
        "best_trial": best.number,
        "trials": [trial.model_dump(include=RESULT_FIELDS) for trial in trials],
    }


def _get_release_run(journal: Journal, best: TrialRecord, name: str, sweep_run: Run) -> Run:
    """A run's parameters and bundle are immutable, so it releases one trial only.

    If a release was interrupted and a later trial is better, a new run takes over the sweep.
    """
    release_file = journal.sweep.directory / "release.json"
    release: dict[str, Any] = {"trial": best.number, "run_id": sweep_run.id}
    if release_file.exists():
        release = release_file.read_json()
    if release["trial"] != best.number:
        mark_best_trial(journal.trials[release["trial"]], is_best=False)
        Run(release["run_id"]).rename(f"{name} sweep (superseded)")
        run = Run.start(f"{name} tune", journal.sweep.config.manifest, "tune")
        release = {"trial": best.number, "run_id": run.id}
    release_file.write_json(release)
    if (run := Run(str(release["run_id"]))) != sweep_run:
        for trial in journal.trials.values():
            Run(trial.run_id).set_parent(run)
    return run
