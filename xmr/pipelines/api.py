"""The Python functions behind `xmr train`, `xmr run` and `xmr tune`.

Each takes its command's options as keywords, and returns what the command prints with `--json`.
Arguments are validated before PyTorch, Ray or MLflow is imported, so that a mistake fails at once.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from xmr.core import environment, workspace
from xmr.core.errors import NotFound, UserError
from xmr.core.progress import print_status
from xmr.core.storage import Location
from xmr.data.dataset import Dataset
from xmr.data.sources.judged_queries import read_judged_queries
from xmr.training.config import resolve_config

if TYPE_CHECKING:
    from xmr.pipelines.prepare.api import PrepareKeywords

DEFAULT_METHOD = "dscgcn"
DEFAULT_TRIAL_COUNT = 24

FilePath = str | os.PathLike[str]


def train_model(
    dataset: str,
    *,
    name: str | None = None,
    method: str = DEFAULT_METHOD,
    recipe: FilePath = "default",
    settings: Mapping[str, Any] | None = None,
    seed: int | None = None,
    workers: int = 1,
    queries: FilePath | None = None,
) -> dict[str, Any]:
    """Train on a prepared dataset, then test, index and register the model. `settings` is `--set`."""
    environment.configure()
    name = workspace.check_name(name or dataset)
    _require_positive(workers=workers)
    prepared, queries_file = _open_dataset(dataset), _locate_queries(queries)
    config = resolve_config(method, os.fspath(recipe), merge_settings(settings, seed), prepared.manifest)
    print_status(f"Training {method} on {dataset}")
    from xmr.pipelines.train import train

    return train(prepared, config, name, workers, queries_file)


def run_pipeline(
    source: Any,
    name: str | None = None,
    *,
    method: str = DEFAULT_METHOD,
    recipe: FilePath = "default",
    settings: Mapping[str, Any] | None = None,
    seed: int | None = None,
    workers: int = 1,
    queries: FilePath | None = None,
    on_prepared: Callable[[dict[str, Any]], None] | None = None,
    **options: Unpack[PrepareKeywords],
) -> dict[str, Any]:
    """`prepare_dataset` with `options`, then `train_model`. `on_prepared` gets the first one's result."""
    environment.configure()
    # Validate before the encoding, which can take hours.
    resolve_config(method, os.fspath(recipe), merge_settings(settings, seed))
    _require_positive(workers=workers)
    _locate_queries(queries)
    from xmr.pipelines.prepare.api import check_same_source, prepare_dataset

    if name is None:
        if not isinstance(source, str | os.PathLike):
            raise UserError("name is required for a source that is not a path.")
        name = re.sub(r"[^\w.-]+", "-", Path(source).absolute().stem).strip("-.")
        check_same_source(name, source)
    summary = prepare_dataset(source, name, **options)
    if on_prepared:
        on_prepared(summary)
    return train_model(
        name, method=method, recipe=recipe, settings=settings, seed=seed, workers=workers, queries=queries
    )


def tune_model(
    dataset: str,
    *,
    name: str | None = None,
    method: str | Sequence[str] = DEFAULT_METHOD,
    trials: int | None = None,
    minutes: float | None = None,
    space: FilePath | None = None,
    recipe: FilePath = "default",
    settings: Mapping[str, Any] | None = None,
    seed: int | None = None,
    workers: int = 1,
    queries: FilePath | None = None,
) -> dict[str, Any]:
    """Search the settings of one or several methods, and register the best trial."""
    environment.configure()
    from xmr.pipelines.tuning.config import build_sweep_config

    name = workspace.check_name(name or dataset)
    _require_positive(workers=workers, trials=trials, minutes=minutes)
    prepared, queries_file = _open_dataset(dataset), _locate_queries(queries)
    methods = [method] if isinstance(method, str) else method
    space_file = os.fspath(space) if space else None
    config = build_sweep_config(
        prepared.manifest, methods, os.fspath(recipe), merge_settings(settings, seed), space_file
    )
    print_status(f"Connecting to Ray to tune {', '.join(config.spaces)} on {dataset}")
    from xmr.pipelines.tuning.sweep import run_sweep

    trials = trials or (None if minutes else DEFAULT_TRIAL_COUNT)
    return run_sweep(prepared, config, name, trials, minutes, workers, queries_file)


def merge_settings(settings: Mapping[str, Any] | None, seed: int | None) -> dict[str, Any]:
    """The overrides of a recipe: `settings`, and the options that each stand for one setting."""
    return {**(settings or {}), **({} if seed is None else {"seed": seed})}


def _open_dataset(name: str) -> Dataset:
    dataset = Dataset.open(name)
    dataset.require("train")
    return dataset


def _locate_queries(path: FilePath | None) -> Location | None:
    if path is None:
        return None
    if not (file := Location.of(path)).get_info().is_file:
        raise NotFound(f"There is no queries file {file}.")
    read_judged_queries(file)  # a mistake in it must show before the training
    return file


def _require_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value > 0:
            raise UserError(f"{name}={value} is invalid: it must be positive.")
