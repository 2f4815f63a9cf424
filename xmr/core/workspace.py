"""Where state lives under `XMR_HOME`, and what may name a dataset or a model."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from xmr.core.errors import UserError
from xmr.core.storage import S3_SCHEME, Location

FORMAT_VERSION = 2
_NAME = re.compile(r"\w[\w.-]{0,99}")


def get_home() -> Location:
    configured = os.environ.get("XMR_HOME") or "~/.xmr"
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and not configured.startswith(("/", "~", S3_SCHEME)):
        raise UserError(
            f"XMR_HOME={configured} lies in the job's temporary directory, so all results would be lost. "
            "Give an absolute path or an s3:// URI."
        )
    return Location.of(configured)


def get_local_directory() -> Path:
    """For what cannot live on S3: the SQLite store and copies of remote indexes."""
    return Path.home() / ".xmr" / "s3" / get_home().path if get_home().is_remote else Path(get_home().path)


def get_tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{quote(str(get_local_directory()))}/mlflow.db"


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise UserError(f"{name!r} cannot be a name. Use up to 100 letters, digits, '.', '-' and '_'.")
    return name


def get_dataset_directory(name: str) -> Location:
    return get_home() / "datasets" / check_name(name)


def get_model_directory(name: str) -> Location:
    return get_home() / "models" / check_name(name)


def get_bundle_directory(name: str, key: str) -> Location:
    return get_model_directory(name) / "bundles" / check_name(key)


def get_collection_directory(name: str) -> Location:
    return get_home() / "collections" / check_name(name)


def check_format(version: int, description: str) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{description} has format version {version}, and this xmr reads up to {FORMAT_VERSION}. "
            "Upgrade xmr."
        )


@dataclass(frozen=True)
class ModelVersion:
    """A registered version and where its files are."""

    name: str
    version: int
    run_id: str
    bundle: Location

    def __str__(self) -> str:
        return f"{self.name}/{self.version}"
