"""What a sweep searches. Checked in full before Ray starts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import yaml
from pydantic import BaseModel, ConfigDict, Field, JsonValue, TypeAdapter, ValidationError, model_validator

from xmr.core.errors import TooLarge, UserError
from xmr.core.storage import Location
from xmr.data.dataset import DatasetManifest
from xmr.methods.configs import Config
from xmr.training.config import get_search_space, resolve_config

MAX_SPACE_BYTES = 16_384


class ValueRange(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.low > self.high or (self.log and self.low <= 0):
            raise ValueError("low must not exceed high, and must be positive if log is set")
        return self


Scalar = bool | int | float | str | None
Choices = Annotated[list[Scalar | list[Scalar]], Field(min_length=1)]
Space = dict[str, ValueRange | Choices]


@dataclass(frozen=True)
class SweepConfig:
    manifest: DatasetManifest
    recipe: str
    fixed: Mapping[str, Any]
    spaces: dict[str, Space]  # by method

    def resolve_trial(self, method: str, values: Mapping[str, JsonValue]) -> Config:
        return resolve_config(method, self.recipe, {**self.fixed, **values}, self.manifest)

    def get_identity(self) -> dict[str, Any]:
        return {
            method: [
                self.resolve_trial(method, {}).model_dump(mode="json"),
                TypeAdapter(Space).dump_python(space),
            ]
            for method, space in self.spaces.items()
        }


def build_sweep_config(
    manifest: DatasetManifest,
    methods: Sequence[str],
    recipe: str,
    fixed: Mapping[str, Any],
    space_file: str | None,
) -> SweepConfig:
    """Settings that the user fixed are not searched. Of a file's, each method gets those that it has."""
    sweep_config = SweepConfig(manifest, recipe, fixed, {})
    user_space = read_space(space_file) if space_file else None
    recipes = {method: sweep_config.resolve_trial(method, {}) for method in methods}
    known = {key for config in recipes.values() for key in type(config).model_fields}
    for method, config in recipes.items():
        if config.keep == "last" and not manifest.splits["val"]:
            raise UserError(
                "This recipe keeps no validation items to choose a trial on. Use the default one."
            )
        skipped = {*fixed, *(known - type(config).model_fields.keys())}
        space = user_space or _parse_space(get_search_space(method), method)
        sweep_config.spaces[method] = {
            key: _validate_domain(sweep_config, method, key, space[key])
            for key in space
            if key not in skipped
        }
    if not any(sweep_config.spaces.values()):
        raise UserError("No setting is left to search. Name some in a file with --space.")
    return sweep_config


def _validate_domain(
    sweep_config: SweepConfig, method: str, key: str, domain: ValueRange | Choices
) -> ValueRange | Choices:
    """Convert `domain` to the setting's type, so that a float in [0, 1] is not searched as an integer."""

    def convert_value(value: Any) -> Any:
        return sweep_config.resolve_trial(method, {key: value}).model_dump(mode="json")[key]

    if isinstance(domain, ValueRange):
        return ValueRange(low=convert_value(domain.low), high=convert_value(domain.high), log=domain.log)
    return [convert_value(choice) for choice in domain]


def read_space(path: str) -> Space:
    file = Location.of(path)
    if not file.exists() or file.is_directory():
        raise UserError(f"There is no search space file {file}.")
    if file.get_info().size > MAX_SPACE_BYTES:
        raise TooLarge(f"{file} is larger than {MAX_SPACE_BYTES} bytes, the limit for a search space.")
    try:
        return _parse_space(yaml.safe_load(file.read_bytes()), str(file))
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())[:200]}") from error


def _parse_space(fields: Any, source: str) -> Space:
    if not isinstance(fields, dict) or not fields:
        raise UserError(f"{source} must map each setting to a list of choices or to {{low, high, log}}.")
    space: Space = {}
    for key, domain in fields.items():
        try:
            space[str(key)] = TypeAdapter(
                ValueRange if isinstance(domain, dict) else Choices
            ).validate_python(domain)
        except ValidationError as error:
            cause = error.errors()[0]["msg"]
            raise UserError(
                f"In {source}, {key!r} must be a list of choices or {{low, high, log}}: {cause}."
            ) from error
    return space
