"""Which settings to try (Optuna) and which trials to prune (ASHA)."""

from __future__ import annotations

import functools
import itertools
import json
import time
from collections.abc import Sequence
from typing import Any

import optuna
from ray.tune.experiment import Trial as RayTrial
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

from xmr.pipelines.job import request_stop
from xmr.pipelines.tuning.config import SweepConfig, ValueRange
from xmr.pipelines.tuning.journal import TrialRecord
from xmr.pipelines.tuning.trial import Sweep

MIN_IMPORTANCE_TRIALS = 10
FAILED_TRIAL_VALUE = 0.0  # for Optuna, so that it avoids settings that fail


def suggest_settings(sweep_config: SweepConfig, trial: optuna.Trial) -> dict[str, Any]:
    method = trial.suggest_categorical("method", list(sweep_config.spaces))
    values: dict[str, Any] = {}
    for key, domain in ({} if trial.user_attrs.get("unchanged") else sweep_config.spaces[method]).items():
        name = f"{method}.{key}"
        if not isinstance(domain, ValueRange):  # as JSON, since Optuna takes no list as a choice
            values[key] = json.loads(trial.suggest_categorical(name, list(map(json.dumps, domain))))
        elif isinstance(domain.low, int) and isinstance(domain.high, int):
            values[key] = trial.suggest_int(name, domain.low, domain.high, log=domain.log)
        else:
            values[key] = trial.suggest_float(name, domain.low, domain.high, log=domain.log)
    return {"method": method, "values": values}


def create_study(
    sweep_config: SweepConfig,
    trials: Sequence[TrialRecord],
    storage: optuna.storages.BaseStorage | None = None,
) -> optuna.Study:
    """An Optuna study that contains `trials`."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(storage=storage, study_name="sweep", direction="maximize")
    for trial in trials:
        space = sweep_config.spaces[trial.method]
        params = {
            f"{trial.method}.{key}": value if isinstance(space[key], ValueRange) else json.dumps(value)
            for key, value in trial.values.items()
        }
        study.enqueue_trial(params | {"method": trial.method}, {"unchanged": not trial.values})
        suggest_settings(sweep_config, optuna_trial := study.ask())
        if trial.status == "pruned":
            study.tell(optuna_trial, state=optuna.trial.TrialState.PRUNED)
        else:
            study.tell(optuna_trial, FAILED_TRIAL_VALUE if trial.score is None else trial.score)
    return study


def compute_importances(
    sweep_config: SweepConfig, trials: Sequence[TrialRecord]
) -> dict[str, dict[str, float]]:
    """Each setting's fraction of the effect on `score`, for the methods with enough finished trials."""
    importances = {}
    for method, space in sweep_config.spaces.items():
        finished = [t for t in trials if t.method == method and t.values and t.status == "finished"]
        if len({trial.score for trial in finished}) >= MIN_IMPORTANCE_TRIALS:
            names = {f"{method}.{key}": key for key in space}
            study = create_study(sweep_config, finished)
            fractions = optuna.importance.get_param_importances(study, params=list(names))
            importances[method] = {names[name]: float(fraction) for name, fraction in fractions.items()}
    return importances


class TrialSearcher(OptunaSearch):
    """Tries each method's unchanged recipe first, and nothing else after the deadline."""

    def __init__(
        self, sweep_config: SweepConfig, earlier: Sequence[TrialRecord], seed: int, deadline: float
    ) -> None:
        study = create_study(sweep_config, earlier, storage := optuna.storages.InMemoryStorage())
        tried = {trial.method for trial in earlier if not trial.values}
        self.untried_recipe_count = len(sweep_config.spaces.keys() - tried)
        for method in (method for method in sweep_config.spaces if method not in tried):
            study.enqueue_trial({"method": method}, {"unchanged": True})
        self.used_numbers = {trial.number for trial in earlier}
        self.deadline = deadline
        super().__init__(
            functools.partial(suggest_settings, sweep_config),
            metric="score",
            mode="max",
            study_name=study.study_name,
            storage=storage,
            seed=seed + len(earlier),  # a resumed sweep must not draw the same settings again
        )

    def suggest(self, trial_id: str) -> dict[str, Any] | str:  # type: ignore[override]
        if time.time() > self.deadline and self.untried_recipe_count <= 0:
            return self.FINISHED
        self.untried_recipe_count -= 1
        suggestion = super().suggest(trial_id) or {}
        number = next(number for number in itertools.count() if number not in self.used_numbers)
        self.used_numbers.add(number)
        return {"number": number, "method": suggestion["method"], "values": suggestion["values"]}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if "percent" in result:  # Optuna orders pruned trials by their intermediate values
            super().on_trial_result(trial_id, result | {"score": result["epoch_score"]})

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        if result and "failure" in result:
            result = {"score": FAILED_TRIAL_VALUE}
        super().on_trial_complete(trial_id, result, error)


class TrialScheduler(ASHAScheduler):
    """Prunes the worse half at a quarter and at half of their epochs, but never an unchanged recipe."""

    def __init__(self, sweep: Sweep, deadline: float) -> None:
        super().__init__("percent", "epoch_score", "max", 100, 25, reduction_factor=2, stop_last_trials=False)
        self.sweep = sweep
        self.deadline = deadline

    def on_trial_result(self, tune_controller: Any, trial: RayTrial, result: dict[str, Any]) -> str:
        decision = super().on_trial_result(tune_controller, trial, result)
        may_stop = trial.config["values"] and "percent" in result
        if may_stop and (decision == self.STOP or time.time() > self.deadline):
            if self.sweep.workers == 1:
                return self.STOP
            # Tune would kill the trial's driver at once, and its workers' resources would stay reserved.
            request_stop(self.sweep.get_trial_directory(trial.config["number"]))
        return self.CONTINUE
