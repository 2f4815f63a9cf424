"""The result of training: a model, its history and its validation scores."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import safetensors.numpy

from xmr.core.storage import Location
from xmr.model.model import Model

EpochMetrics = dict[str, float]  # one epoch's metrics
_PLAIN_FIELDS = ("history", "best_epoch", "seconds", "score", "recall")


@dataclass(frozen=True)
class TrainingResult:
    model: Model
    history: list[EpochMetrics]
    best_epoch: int  # from 1; 0 for a method in closed form
    seconds: float
    score: float | None  # of the `default` ranking on validation, like `recall`; None without validation
    recall: float | None
    diagnostics: dict[str, np.ndarray] = field(default_factory=dict)

    def save(self, directory: Location) -> None:
        self.model.save(directory)
        self.save_record(directory)

    def save_record(self, directory: Location) -> None:
        """All but the model. `training.json` is written last."""
        (directory / "diagnostics.safetensors").write_bytes(safetensors.numpy.save(self.diagnostics))
        (directory / "training.json").write_json({name: getattr(self, name) for name in _PLAIN_FIELDS})

    @classmethod
    def load(cls, directory: Location, model: Model | None = None) -> TrainingResult:
        """Pass the model if the directory holds only the record."""
        diagnostics = safetensors.numpy.load((directory / "diagnostics.safetensors").read_bytes())
        return cls(
            model or Model.load(directory),
            **(directory / "training.json").read_json(),
            diagnostics=diagnostics,
        )
