"""The methods by name. To add one, write `xmr/methods/NAME.py` with a `SPEC`, and list NAME below.

A method's file imports PyTorch only inside its `build` function, so that settings are checked without it.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from xmr.core.errors import UserError
from xmr.methods.configs import Config, Settings

METHODS = (
    "dscgcn",
    "smcr",
    "zeroshot",
    "untrained",
    "cca",
    "acmr",
    "ssacr",
    "dscmr",
    "algcn",
    "scm",
    "seph",
    "jfssl",
    "cmdn",
    "gch",
    "cpah",
    "ms2gah",
    "gcdh",
)


@dataclass(frozen=True)
class MethodSpec:
    config: type[Config]
    # `build(config, statistics)` returns a `Method` to train if `config` is a `NetworkConfig`,
    # and otherwise a list of fitted models, from which validation selects one.
    build: Callable[..., Any]
    recipes: dict[str, Settings]  # differences from the defaults; "benchmarks" holds those per benchmark
    search_space: Settings = field(default_factory=dict)  # a list of choices or a range for each setting
    ablations: dict[str, Settings] = field(default_factory=dict)
    sensitivity: dict[str, list[float]] = field(default_factory=dict)  # the key "a=b" varies both together
    study_metric: str = "map"


def get_method_spec(name: str) -> MethodSpec:
    if name not in METHODS:
        raise UserError(f"There is no method {name!r}. Choose from: {', '.join(METHODS)}.")
    spec: MethodSpec = importlib.import_module(f"xmr.methods.{name}").SPEC
    return spec
