"""From a method, a recipe and the user's settings to one resolved config. Imports no PyTorch."""

from __future__ import annotations

import difflib
import hashlib
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pydantic
import yaml

from xmr.core.errors import TooLarge, UserError
from xmr.methods.configs import Config, LabelGraphConfig, NetworkConfig, Settings
from xmr.methods.registry import METHODS, get_method_spec

if TYPE_CHECKING:
    from xmr.data.dataset import DatasetManifest

MAX_RECIPE_BYTES = 100_000


def resolve_config(
    method: str, recipe: str, overrides: Mapping[str, Any], manifest: DatasetManifest | None = None
) -> Config:
    """`recipe` is a name or a file. An override may be the text of a value, as typed after `--set`.

    Without a manifest the settings are only checked: those that depend on the dataset stay open.
    """
    parsed = {
        key: _parse_yaml(value, key) if isinstance(value, str) else value for key, value in overrides.items()
    }
    settings = (
        {"method": method} | _load_recipe(method, recipe, manifest.benchmark if manifest else None) | parsed
    )
    if settings["method"] != method:
        raise UserError(f"These settings are for {settings['method']!r}. Pass --method {settings['method']}.")
    config = load_config(settings)
    if manifest is None:
        return config
    if method == "zeroshot" and not manifest.encoders.aligned:
        raise UserError(
            f"zeroshot needs encoders that share a space, and those of {manifest.name!r} do not. "
            "Prepare it with --encoders siglip2, or choose another method."
        )
    if isinstance(config, NetworkConfig):
        config = _scale_to_dataset(config, manifest.pair_counts["train"])
    if isinstance(config, LabelGraphConfig) and config.label_vectors:
        config = _resolve_label_vectors(config, config.label_vectors, manifest)
    return config


def load_config(settings: Mapping[str, Any]) -> Config:
    """The inverse of `config.model_dump(mode="json")`."""
    method = settings["method"]
    config_class = get_method_spec(method).config
    try:
        return config_class.model_validate(settings)
    except pydantic.ValidationError as error:
        detail = error.errors()[0]
        if not detail["loc"]:
            raise UserError(f"These settings conflict: {detail['ctx']['error']}.") from None
        key = str(detail["loc"][0])
        if detail["type"] not in ("extra_forbidden", "invalid_key"):
            raise UserError(f"{key} cannot be {settings[key]!r}: {detail['msg'].lower()}.") from None
        known = [name for name in config_class.model_fields if name != "method"]
        matches = difflib.get_close_matches(key, known, n=1)
        hint = f"Did you mean {matches[0]}?" if matches else f"It has: {', '.join(known)}."
        raise UserError(f"{method} has no setting {key!r}. {hint}") from None


def get_search_space(method: str) -> Settings:
    """For each setting, a list of choices or a range: {"low", "high", "log"}."""
    return _get_study(method, "search_space")


def get_ablations(method: str) -> dict[str, Settings]:
    """The paper's ablations by name, each as overrides."""
    return _get_study(method, "ablations")


def get_sensitivity_variants(method: str) -> dict[str, dict[str, Settings]]:
    """For each parameter that the paper varies, overrides by value."""
    return {
        name: {str(value): dict.fromkeys(name.split("="), value) for value in values}
        for name, values in _get_study(method, "sensitivity").items()
    }


def _get_study(method: str, kind: str) -> Settings:
    if not (study := getattr(get_method_spec(method), kind)):
        supported = ", ".join(name for name in METHODS if getattr(get_method_spec(name), kind))
        raise UserError(f"{method} has no built-in {kind.replace('_', ' ')}. These methods do: {supported}.")
    return dict(study)


def _load_recipe(method: str, recipe: str, benchmark: str | None) -> Settings:
    recipes = get_method_spec(method).recipes
    if recipe in recipes:
        settings = dict(recipes[recipe])
        by_benchmark = settings.pop("benchmarks", {})
        return settings | by_benchmark.get(benchmark, {})

    from xmr.core.storage import Location

    file = Location.of(recipe)
    if not file.get_info().is_file:
        raise UserError(f"{recipe!r} is neither a file nor a recipe of {method}: {', '.join(recipes)}.")
    if file.get_info().size > MAX_RECIPE_BYTES:
        raise TooLarge(f"{recipe} is too large for a recipe: the limit is {MAX_RECIPE_BYTES:,} bytes.")
    settings = _parse_yaml(file.read_bytes(), recipe)
    if not isinstance(settings, dict):
        raise UserError(f"{recipe} must hold one setting a line, such as `epochs: 20`.")
    return settings


def _parse_yaml(text: str | bytes, source_name: str) -> Any:
    try:
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            raise yaml.YAMLError("aliases are not allowed")  # a few can expand to gigabytes
        return yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"Cannot read {source_name}: {' '.join(str(error).split())}") from None


def _scale_to_dataset(config: NetworkConfig, pair_count: int) -> NetworkConfig:
    """More items get larger batches and fewer epochs."""
    pair_count = max(pair_count, 1)
    batch_size = min(max(2 ** round(math.log2(pair_count / 64)), 128), 4096)
    epochs = min(max(round(1200 / math.sqrt(pair_count)), 10), 100)
    return config.model_copy(
        update={"batch_size": config.batch_size or batch_size, "epochs": config.epochs or epochs}
    )


def _resolve_label_vectors(config: Config, path: str, manifest: DatasetManifest) -> Config:
    from xmr.core.storage import Location
    from xmr.training.label_vectors import read_label_vectors

    file = Location.of(path)
    digest = hashlib.sha256(read_label_vectors(file, manifest.label_names).tobytes()).hexdigest()[:16]
    return config.model_copy(update={"label_vectors": file.uri, "label_vectors_hash": digest})
