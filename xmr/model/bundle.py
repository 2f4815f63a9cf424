"""The stored form of one model version. It is immutable, and holds no item's id, text or image.

manifest.json                            encoders, provenance and checksums; written last
model.json, model.safetensors            see `xmr.model.model`
training.json, diagnostics.safetensors   see `xmr.training.result`
"""

from __future__ import annotations

import uuid
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from safetensors import SafetensorError

from xmr.core import workspace
from xmr.core.checksums import FileChecksum, compute_checksums, verify_checksums
from xmr.core.encoder_spec import EncoderPair
from xmr.core.errors import NotFound, UserError
from xmr.core.storage import Location
from xmr.model.model import Model

MANIFEST = "manifest.json"
# A format 1 bundle also holds items and their vectors, which only `xmr.model.migration` reads.
FORMAT_1_MODEL_FILES = ("model.json", "model.safetensors", "training.json", "diagnostics.safetensors")


class BundleManifest(BaseModel):
    format_version: int = workspace.FORMAT_VERSION
    key: str  # unique to this bundle
    encoders: EncoderPair
    files: dict[str, FileChecksum]  # all but the manifest
    info: dict[str, Any]  # see `xmr.pipelines.provenance`


@dataclass(frozen=True)
class Bundle:
    directory: Location
    manifest: BundleManifest
    model: Model

    @classmethod
    def open(cls, directory: Location) -> Bundle:
        """Verifies every file against its checksum."""
        manifest = read_manifest(directory)
        try:
            verify_checksums(directory, manifest.files)
            return cls(directory, manifest, Model.load(directory))
        except (ValueError, KeyError, TypeError, SafetensorError) as error:
            raise _build_damage_error(directory, error) from error


def read_manifest(directory: Location) -> BundleManifest:
    if not (directory / MANIFEST).exists():
        raise NotFound(f"There is no complete model bundle in {directory}. Train the model again.")
    try:
        fields = (directory / MANIFEST).read_json()
        workspace.check_format(fields["format_version"], f"The bundle in {directory}")
        manifest = BundleManifest.model_validate(fields)
    except (ValueError, KeyError, TypeError) as error:
        raise _build_damage_error(directory, error) from error
    if manifest.format_version == 1:
        manifest.files = {name: file for name, file in manifest.files.items() if name in FORMAT_1_MODEL_FILES}
    return manifest


def write_bundle(directory: Location, model: Model, encoders: EncoderPair, info: dict[str, Any]) -> Bundle:
    """Files that `directory` already holds become part of the bundle. A complete bundle is never replaced."""
    if (directory / MANIFEST).exists():
        raise FileExistsError(f"{directory} already holds a bundle.")
    model.save(directory)
    files = compute_checksums(directory)
    manifest = BundleManifest(key=uuid.uuid4().hex, encoders=encoders, files=files, info=info)
    (directory / MANIFEST).write_json(manifest.model_dump(mode="json"))
    return Bundle(directory, manifest, model)


def _build_damage_error(directory: Location, error: Exception) -> UserError:
    cause = str(error).partition("\n")[0]
    return UserError(
        f"The bundle in {directory} is damaged: {cause}. Promote another version, or train again."
    )
