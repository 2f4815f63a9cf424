"""`xmr compare` and `xmr study`: variants by seeds, as Ray tasks. Nothing here is registered."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, WorkerCrashedError

from xmr.core import progress
from xmr.core.errors import RunError, UserError
from xmr.data.dataset import Dataset
from xmr.evaluation.comparison import RunResult, compare_runs, evaluate_run, summarize_runs
from xmr.evaluation.report.study import plot_study
from xmr.methods.configs import Config
from xmr.model import pair_metrics
from xmr.pipelines import runtime
from xmr.pipelines.in_process import train_in_process
from xmr.pipelines.resumable_run import record_run_status
from xmr.pipelines.testing import read_test_pairs
from xmr.tracking import Run
from xmr.training.dataset_scan import scan_dataset


def compare_methods(
    dataset: Dataset, configs: Mapping[str, Config], seed_count: int, ranking: str
) -> dict[str, Any]:
    """Each method's test metrics over seeds, and whether its mAP differs from the best one's."""
    with _start_experiment("compare", dataset) as (run, result):
        run_results = _run_variants(dataset, configs, seed_count, run, ranking)
        result |= {"ranking": ranking, "seeds": seed_count, **compare_runs(run_results)}
    return result


def run_study(
    kind: str, dataset: Dataset, groups: Mapping[str, Mapping[str, Config]], seed_count: int, metric: str
) -> dict[str, Any]:
    """`groups` holds the variants of an ablation, or those of each setting of a sensitivity study."""
    configs = {f"{group}: {name}": config for group in groups for name, config in groups[group].items()}
    with _start_experiment(f"study {kind}", dataset) as (run, result):
        run_results = _run_variants(dataset, configs, seed_count, run, None)
        summaries = {
            g: {name: summarize_runs(run_results[f"{g}: {name}"]) for name in groups[g]} for g in groups
        }
        result |= {"study": kind, "metric": metric, "seeds": seed_count, "groups": summaries}
        run.log_file("study.png", plot_study(result))
    return result


@contextlib.contextmanager
def _start_experiment(command: str, dataset: Dataset) -> Iterator[tuple[Run, dict[str, Any]]]:
    if not dataset.manifest.pair_counts[dataset.evaluation_split]:
        raise UserError(f"{dataset.manifest.name} has no held-out pairs of an image and a text to test on.")
    with runtime.connect_to_ray():
        runtime.require_shared_storage()
        with record_run_status(run := Run.start(command, dataset.manifest, command)):
            result = {
                "dataset": dataset.manifest.name,
                "run_id": run.id,
                "test_split": dataset.evaluation_split,
            }
            result |= pair_metrics.describe_gallery(read_test_pairs(dataset, dataset.evaluation_split))
            yield run, result
            run.log_file("results.json", json.dumps(result, indent=1))


def _run_variants(
    dataset: Dataset, configs: Mapping[str, Config], seed_count: int, parent: Run, ranking: str | None
) -> dict[str, list[RunResult]]:
    """`ranking` is that of the paired test, if there is one."""
    resources = runtime.get_task_resources()
    # max_calls=0 keeps the process, and so the features, on GPUs too.
    task = ray.remote(num_cpus=resources.cpus, num_gpus=resources.gpus, max_calls=0)(_train_and_test)
    runs: dict[str, tuple[str, Config]] = {}  # by settings: several variants of a study are the recipe itself
    variants: dict[str, list[str]] = {}
    for name, config in configs.items():
        for seed in range(config.seed, config.seed + seed_count):
            seeded = config.model_copy(update={"seed": seed})
            variants.setdefault(name, []).append(key := seeded.model_dump_json())
            runs.setdefault(key, (f"{name}, seed {seed}", seeded))
    pending = {task.remote(dataset, config, resources, ranking): key for key, (_, config) in runs.items()}
    run_results: dict[str, RunResult] = {}
    try:
        with progress.show_progress("Training", len(runs)) as update:
            while pending:
                [ready], _ = ray.wait(list(pending))
                key = pending.pop(ready)
                try:
                    run_results[key] = ray.get(ready)
                except (WorkerCrashedError, OutOfMemoryError):  # Ray has already tried again
                    run_results[key] = RunResult(failure="Its process died, perhaps for lack of memory.")
                _log_variant(dataset, *runs[key], run_results[key], parent)
                update(len(run_results), runs[key][0])
    finally:
        for unfinished in pending:
            ray.cancel(unfinished, force=True)
    return {name: [run_results[key] for key in keys] for name, keys in variants.items()}


def _train_and_test(
    dataset: Dataset, config: Config, resources: runtime.WorkerResources, ranking: str | None
) -> RunResult:
    try:
        training_result = train_in_process(dataset, config, resources)
    except (UserError, RunError) as error:
        return RunResult(failure=str(error))  # one setting that diverges must not fail the others
    scan = scan_dataset(dataset, hold_out_validation=config.keep == "best")
    pairs = read_test_pairs(dataset, dataset.evaluation_split)
    return evaluate_run(training_result, pairs, scan.set_counts @ scan.label_sets, ranking)


def _log_variant(dataset: Dataset, name: str, config: Config, run_result: RunResult, parent: Run) -> None:
    run = Run.start(name, dataset.manifest, "variant", parent)
    run.log_params(config.model_dump(mode="json"))
    run.log_epochs(run_result.history)
    if run_result.failure:
        run.set_tag("xmr.failure", run_result.failure)
    else:
        run.log_metrics(
            {"test": run_result.test, "score": run_result.validation, "fit_seconds": run_result.seconds}
        )
    run.set_status("FAILED" if run_result.failure else "FINISHED")
