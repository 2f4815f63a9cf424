"""A model's files, from the Hugging Face hub or a local path, at an exact revision."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xmr.core.encoder_spec import EncoderSpec
from xmr.core.errors import UserError
from xmr.encoders.hub import CONFIG_PATTERNS, WeightLayout, download_snapshot

LOCAL_PREFIX = "sha256:"
TRANSFORMERS_LAYOUT = WeightLayout(("model*.safetensors", "pytorch_model*.bin"))  # timm's too
# A directory without one of these is not a model.
MAIN_CONFIGS = ("config.json", "modules.json", "open_clip_config.json")


@dataclass(frozen=True)
class ModelFiles:
    model: str  # a hub name or an absolute path
    revision: str
    path: Path

    @classmethod
    def find(cls, name: str, layout: WeightLayout = TRANSFORMERS_LAYOUT) -> ModelFiles:
        """`name` is a local path, a hub name, or a hub name with `@revision`."""
        if path := _find_local_path(name):
            return cls(str(path), _compute_digest(path, layout), path)
        model, revision = _parse_hub_name(name)
        directory = download_snapshot(model, revision, layout)
        return cls(model, directory.name, directory)

    @classmethod
    def from_spec(cls, spec: EncoderSpec, layout: WeightLayout = TRANSFORMERS_LAYOUT) -> ModelFiles:
        """Exactly the files that `spec` was created from."""
        if not spec.revision.startswith(LOCAL_PREFIX):
            directory = download_snapshot(spec.model, spec.revision, layout, allow_unverified=True)
            return cls(spec.model, spec.revision, directory)
        path = Path(spec.model)
        if not path.exists():
            raise UserError(f"The encoder {path} is missing on this machine. Copy it to that path.")
        if _compute_digest(path, layout) != spec.revision:
            raise UserError(
                f"The encoder {path} has changed since the dataset was prepared, so its vectors would not "
                "match. Restore it, or prepare and train again."
            )
        return cls(spec.model, spec.revision, path)

    def read_config(self, file_name: str) -> Any:
        return read_config(self.path / file_name)

    def create_spec(self, kind: str, dimension: int, **options: Any) -> EncoderSpec:
        return EncoderSpec(
            kind=kind, dimension=dimension, model=self.model, revision=self.revision, options=options
        )


def find_config(name: str, file_name: str) -> Any:
    """Read a JSON file of the model `name`, without downloading or hashing its weights."""
    directory = _find_local_path(name) or download_snapshot(*_parse_hub_name(name))
    return read_config(directory / file_name)


def read_config(file: Path) -> Any:
    """The contents of a JSON file; empty if it does not exist."""
    try:
        return json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}") from error


def _find_local_path(name: str) -> Path | None:
    path = Path(name).expanduser().absolute()
    if path.exists():
        return path
    if name.startswith(("/", ".", "~")):
        raise UserError(f"The encoder {path} does not exist.")
    return None


def _parse_hub_name(name: str) -> tuple[str, str | None]:
    model, _, revision = name.removeprefix("hf-hub:").partition("@")  # open_clip's prefix
    return model, revision or None


def _compute_digest(path: Path, layout: WeightLayout) -> str:
    files = [path]
    if path.is_dir():
        if not any((path / name).is_file() for name in MAIN_CONFIGS):
            raise UserError(f"{path} is not a model directory: it has no {' or '.join(MAIN_CONFIGS)}.")
        patterns = [*CONFIG_PATTERNS, *layout.patterns]
        if layout.has_subdirectories:
            # Only the listed modules: a training run's output directory also holds its checkpoints.
            modules = {module["path"] for module in read_config(path / "modules.json")} - {""}
            patterns += [f"{module}/**/{pattern}" for module in modules for pattern in patterns]
        else:
            patterns.append("1_Pooling/*.json")
        files = sorted(file for pattern in patterns for file in path.glob(pattern))
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return LOCAL_PREFIX + digest.hexdigest()
