"""A frozen pretrained network, independent of the backend that runs it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from xmr.core.encoder_spec import Modality
from xmr.encoders.base import Inputs, stack_inputs
from xmr.encoders.files import ModelFiles


@dataclass(frozen=True)
class Backbone:
    files: ModelFiles
    modality: Modality
    # These two are called only when needed, since they import torch or read large files.
    build_module: Callable[[], Any]  # a new float32 torch module from keyword tensors to [batch, dimension]
    build_preprocess: Callable[[], Callable[[Any], Inputs]]
    options: dict[str, Any] = field(default_factory=dict)  # with `files`, these determine the network

    @functools.cached_property
    def preprocess(self) -> Callable[[Any], Inputs]:
        return self.build_preprocess()

    def create_batch(self, item: Any) -> Inputs:
        return stack_inputs([self.preprocess(item)])
