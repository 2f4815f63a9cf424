"""Runs and the model registry: the only code that imports MLflow."""

from xmr.tracking.registry import (
    CHAMPION,
    delete_version,
    describe_version,
    find_champion,
    list_versions,
    register_version,
    resolve_version,
    set_champion,
)
from xmr.tracking.runs import Run, delete_artifacts

__all__ = [
    "CHAMPION",
    "Run",
    "delete_artifacts",
    "delete_version",
    "describe_version",
    "find_champion",
    "list_versions",
    "register_version",
    "resolve_version",
    "set_champion",
]
