"""Search images by text and text by images."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xmr.pipelines.api import run_pipeline as run_pipeline
    from xmr.pipelines.api import train_model as train_model
    from xmr.pipelines.api import tune_model as tune_model
    from xmr.pipelines.evaluate import evaluate_model as evaluate_model
    from xmr.pipelines.prepare.api import prepare_dataset as prepare_dataset
    from xmr.pipelines.sync import sync_collection as sync_collection
    from xmr.search.retriever import Retriever

# Imported on first use, so that `import xmr` and `xmr --help` stay quick.
_MODULES = {
    "prepare_dataset": "xmr.pipelines.prepare.api",
    "train_model": "xmr.pipelines.api",
    "run_pipeline": "xmr.pipelines.api",
    "tune_model": "xmr.pipelines.api",
    "evaluate_model": "xmr.pipelines.evaluate",
    "sync_collection": "xmr.pipelines.sync",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'xmr' has no attribute {name!r}")
    from xmr.core import environment

    environment.configure()
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return ["load", *_MODULES]


def load(model: str) -> Retriever:
    """Open a registered model for search. `model` is `name`, `name@alias` or `name/version`."""
    from xmr.core import environment

    environment.set_defaults(environment.MLFLOW_SETTINGS)

    from xmr import tracking
    from xmr.search.retriever import Retriever

    return Retriever.open(tracking.resolve_version(model))
