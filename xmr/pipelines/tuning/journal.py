"""The trials of a sweep, stored as each ends. A killed sweep resumes from here.

`Tuner.restore` would unpickle a file of the workspace, and has no parameter for another trial count.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel, Field
from ray import tune
from ray.tune.experiment import Trial as RayTrial

from xmr.pipelines.tuning.trial import Sweep


class TrialRecord(BaseModel):
    number: int
    method: str
    values: dict[str, Any]  # empty for the method's unchanged recipe
    status: Literal["running", "finished", "pruned", "failed"] = "running"
    score: float | None = None  # the calibrated model's, so only of finished trials
    epoch_score: float | None = None  # the best epoch's `val/score`, by which trials are pruned
    percent: float = 0
    start_time: float = Field(default_factory=time.time)
    seconds: float = 0
    sweep_seconds: float = 0  # how long the sweep had run when the trial ended
    failure: str = ""
    records: list[dict[str, float]] = []
    run_id: str = ""
    is_logged: bool = False


class Journal(tune.Callback):
    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self.listeners: list[Callable[[TrialRecord], object]] = []
        stored = [
            TrialRecord.model_validate(file.read_json())
            for file in (sweep.directory / "journal").list_children()
        ]
        self.trials = {trial.number: trial for trial in sorted(stored, key=lambda trial: trial.number)}
        self.start_time = time.time() - max((trial.sweep_seconds for trial in stored), default=0)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tune.Callback, ()  # Tune pickles its callbacks for a restore that xmr does not use

    @property
    def best(self) -> TrialRecord | None:
        """Of equal trials the earliest, so that the recipe itself wins a tie."""
        finished = [trial for trial in self.trials.values() if trial.status == "finished"]
        return max(finished, key=lambda trial: (trial.score, -trial.number), default=None)

    def save_trial(self, trial: TrialRecord) -> None:
        (self.sweep.directory / "journal" / f"{trial.number}.json").write_json(trial.model_dump())

    def on_trial_start(self, iteration: int, trials: list[RayTrial], trial: RayTrial, **info: Any) -> None:
        self._update_trial(trial, {})

    def on_trial_result(
        self, iteration: int, trials: list[RayTrial], trial: RayTrial, result: dict[str, Any], **info: Any
    ) -> None:
        self._update_trial(trial, result)

    def on_trial_complete(self, iteration: int, trials: list[RayTrial], trial: RayTrial, **info: Any) -> None:
        result = trial.last_result
        status = "failed" if "failure" in result else "finished" if "finished" in result else "pruned"
        self._update_trial(trial, result | {"status": status})

    def on_trial_error(self, iteration: int, trials: list[RayTrial], trial: RayTrial, **info: Any) -> None:
        lines = str(trial.get_pickled_error() or "Its process died.").strip().splitlines()
        self._update_trial(trial, {"status": "failed", "failure": lines[-1]})

    def _update_trial(self, ray_trial: RayTrial, fields: dict[str, Any]) -> None:
        previous = self.trials.get(ray_trial.config["number"])
        trial = TrialRecord.model_validate((previous.model_dump() if previous else ray_trial.config) | fields)
        earlier_best = self.best
        self.trials[trial.number] = trial
        if trial.status != "running":
            trial.sweep_seconds = time.time() - self.start_time
            self.save_trial(trial)
            for other in (trial, earlier_best):
                if other and other.status == "finished" and other is not self.best:
                    self.sweep.get_trial_directory(other.number).delete()
        for listener in self.listeners:
            listener(trial)
