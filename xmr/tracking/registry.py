"""Registered models: names, their numbered versions, and the `champion` alias."""

from __future__ import annotations

import re
from typing import Any

from mlflow.entities.model_registry import ModelVersion as MlflowVersion

from xmr.core import workspace
from xmr.core.errors import NotFound, UserError
from xmr.core.storage import Location
from xmr.core.workspace import ModelVersion
from xmr.model import migration
from xmr.tracking.runs import delete_run_artifacts
from xmr.tracking.store import is_server, iterate_pages, open_client, suppress_errors

CHAMPION = "champion"
# The bundle's directory under the model's, so that a workspace can be moved or mounted elsewhere.
BUNDLE_TAG = "xmr.bundle"
PROMOTION_TAG = "xmr.promotion"
REFERENCE_PATTERN = re.compile(r"(?P<name>[^@/]+)(@(?P<alias>[\w-]+)|/(?P<version>[0-9]{1,9}))?")
NOT_FOUND_CODES = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")  # the second is for an unknown alias


def resolve_version(reference: str) -> ModelVersion:
    """The version that `name`, `name@alias` or `name/3` means now."""
    parts = REFERENCE_PATTERN.fullmatch(reference)
    if parts is None:
        raise UserError(f"{reference!r} does not name a model. Write name, name@alias or name/3.")
    found = _find_version(workspace.check_name(parts["name"]), parts["alias"] or CHAMPION, parts["version"])
    if found is None:
        raise NotFound(f"There is no model {reference!r}. See `xmr list`, or make it with `xmr train`.")
    if not found.bundle.exists():
        raise NotFound(
            f"{reference} is registered, but its files are not in {workspace.get_home()}. "
            "Set XMR_HOME to the workspace that trained it."
        )
    if migration.is_pending(found.name):  # format 1 served the champion's items
        champion = find_champion(found.name)
        migration.open_collection(champion if champion and champion.bundle.exists() else found)
    return found


def find_champion(name: str) -> ModelVersion | None:
    return _find_version(name, CHAMPION, None)


def set_champion(reference: str, reason: str = "") -> ModelVersion:
    version = resolve_version(reference)
    if reason:
        describe_version(version, reason)
    with open_client() as client:
        client.set_registered_model_alias(version.name, CHAMPION, str(version.version))
    return version


def describe_version(version: ModelVersion, reason: str) -> None:
    """Record why `version` was or was not promoted: in its description, and as a tag on it and its run."""
    name, number = version.name, str(version.version)
    with open_client() as client:
        summary = _get_summary(client.get_model_version(name, number))
        client.update_model_version(name, number, f"{summary}\n\n{reason}")
        client.set_model_version_tag(name, number, PROMOTION_TAG, reason)
        with suppress_errors(*NOT_FOUND_CODES):  # the run may have been deleted
            client.set_tag(version.run_id, PROMOTION_TAG, reason)


def delete_version(version: ModelVersion) -> None:
    """Remove `version`, its aliases, and its run's report and copy of the bundle. Idempotent."""
    with open_client() as client:
        with suppress_errors(*NOT_FOUND_CODES):
            delete_run_artifacts(client.get_run(version.run_id), ("report.html", "bundle"))
        with suppress_errors("RESOURCE_DOES_NOT_EXIST"):
            client.delete_model_version(version.name, str(version.version))


def register_version(name: str, bundle: Location, run_id: str, description: str = "") -> ModelVersion:
    """Add a complete bundle as a version. Idempotent for each `run_id`."""
    from xmr.tracking.pyfunc import write_model_files  # imports pandas, which a search does not need

    with open_client() as client:
        for earlier in client.search_model_versions(f"run_id = '{run_id}'"):
            if earlier.name == name:
                return _convert_version(earlier)
        write_model_files(bundle, run_id)
        source = bundle.url
        if is_server() and not bundle.is_remote:  # a server accepts no path outside its own artifacts
            client.log_artifacts(run_id, bundle.path, "bundle")
            source = f"{client.get_run(run_id).info.artifact_uri}/bundle"
        with suppress_errors("RESOURCE_ALREADY_EXISTS"):
            client.create_registered_model(name)
        tags = {BUNDLE_TAG: bundle.name}
        return _convert_version(
            client.create_model_version(name, source, run_id, tags, description=description)
        )


def list_versions() -> list[dict[str, Any]]:
    """Every version that xmr registered, by name and number."""
    with open_client() as client:
        versions = [v for v in iterate_pages(client.search_model_versions) if BUNDLE_TAG in v.tags]
        aliases = {name: client.get_registered_model(name).aliases for name in {v.name for v in versions}}
    return [
        {
            "name": v.name,
            "version": int(v.version),
            "aliases": sorted(a for a, number in aliases[v.name].items() if int(number) == int(v.version)),
            "description": _get_summary(v),
            "promotion": v.tags.get(PROMOTION_TAG, ""),
            "bundle": v.tags[BUNDLE_TAG],
            "run_id": v.run_id,
        }
        for v in sorted(versions, key=lambda v: (v.name, int(v.version)))
    ]


def _find_version(name: str, alias: str, number: str | None) -> ModelVersion | None:
    with open_client() as client, suppress_errors(*NOT_FOUND_CODES):
        if number:
            return _convert_version(client.get_model_version(name, number))
        return _convert_version(client.get_model_version_by_alias(name, alias))
    return None


def _get_summary(version: MlflowVersion) -> str:
    return str(version.description or "").partition("\n")[0]


def _convert_version(found: MlflowVersion) -> ModelVersion:
    if BUNDLE_TAG not in found.tags:
        raise UserError(f"{found.name}/{found.version} is not an xmr model. Use another name.")
    bundle = workspace.get_bundle_directory(found.name, found.tags[BUNDLE_TAG])
    return ModelVersion(found.name, int(found.version), found.run_id or "", bundle)
