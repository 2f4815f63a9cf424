"""One trial, as a Ray Tune function."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ray import tune

from xmr.core.errors import RunError, UserError
from xmr.core.storage import Location
from xmr.data.dataset import Dataset
from xmr.pipelines.job import StopRequested, TrainingJob, watch_progress
from xmr.pipelines.runtime import WorkerResources
from xmr.pipelines.tuning.config import SweepConfig

if TYPE_CHECKING:
    from xmr.training.result import EpochMetrics
    from xmr.training.search.data import SearchData

REPORTS_PER_TRIAL = 8  # each blocks until the scheduler replies


@dataclass(frozen=True)
class Sweep:
    dataset: Dataset
    config: SweepConfig
    workers: int
    resources: WorkerResources
    directory: Location
    may_autoscale: bool  # more trials may be pending than the live nodes can run
    search_data: SearchData | None = None  # with judged queries, which then give a finished trial's score

    def get_trial_directory(self, number: int) -> Location:
        return self.directory / "trials" / str(number)


def run_trial(suggestion: dict[str, Any], sweep: Sweep) -> None:
    """Report `epoch_score`, the best `val/score` so far, and at the end `score`, after calibration."""
    # Imported here, so that the sweep's driver starts without PyTorch.
    from xmr.pipelines.distributed import fit_on_cluster
    from xmr.pipelines.in_process import train_in_process
    from xmr.training.search.fit import fit_search
    from xmr.training.search.settings import SearchFitConfig

    start_time = time.time()
    records: list[EpochMetrics] = []
    report_count = 0

    def report_result(score: float | None = None, **fields: Any) -> None:
        epoch_score = max((record["val/score"] for record in records), default=None)
        fields |= {"start_time": start_time, "seconds": time.time() - start_time, "records": records}
        tune.report({"score": score, "epoch_score": epoch_score, **fields})

    def report_progress(latest: list[EpochMetrics]) -> None:
        nonlocal records, report_count
        records, fraction = latest, latest[-1]["epoch"] / (config.epochs or 1)
        if report_count < math.floor(fraction * REPORTS_PER_TRIAL) < REPORTS_PER_TRIAL:
            report_count = math.floor(fraction * REPORTS_PER_TRIAL)
            report_result(percent=100 * fraction)

    directory = sweep.get_trial_directory(suggestion["number"])
    directory.delete()  # a killed sweep may have used this number for other settings
    try:
        config = sweep.config.resolve_trial(suggestion["method"], suggestion["values"])
        if sweep.workers == 1:
            fitted = train_in_process(
                sweep.dataset, config, sweep.resources, lambda record, _: report_progress([*records, record])
            )
        else:
            job = TrainingJob(sweep.dataset, config, sweep.workers, directory)
            with watch_progress(job, report_progress):
                fitted = fit_on_cluster(job, sweep.resources)
    except StopRequested:
        return
    except (UserError, RunError) as error:
        report_result(failure=str(error))  # not raised, so that Tune reuses the actor
    else:
        fitted.save(directory / "fitted")
        records = fitted.history
        score = fitted.score
        if sweep.search_data:
            score = fit_search(fitted.model, sweep.search_data, SearchFitConfig()).judged_ndcg
        report_result(score or 0.0, finished=True)
