"""Compares two implementations of an encoder on the probe inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xmr.encoders.base import Inputs, Network

# Limits on an optimized vector's distance to the float32 one, as a fraction of the probe vectors' distance
# to their mean. Cosine similarity would be too lenient for models whose vectors are nearly parallel.
MEAN_ERROR_LIMIT = 0.09
MAX_ERROR_LIMIT = 0.18
ROUNDING_TOLERANCE = 1e-3  # as a fraction of a vector's norm


@dataclass(frozen=True)
class ParityResult:
    mean_error: float
    max_error: float

    @property
    def passed(self) -> bool:
        """False for non-finite errors too."""
        return self.mean_error <= MEAN_ERROR_LIMIT and self.max_error <= MAX_ERROR_LIMIT

    def __str__(self) -> str:
        return f"mean error {self.mean_error:.4f}, max {self.max_error:.4f}"


def run_batches(network: Network, batches: Sequence[Inputs]) -> np.ndarray:
    return np.vstack([network(inputs) for inputs in batches])


def measure_parity(actual: np.ndarray, expected: np.ndarray) -> ParityResult:
    spread = np.linalg.norm(expected - expected.mean(axis=0), axis=1).mean().clip(1e-30)
    errors = np.linalg.norm(actual - expected, axis=1) / spread
    return ParityResult(float(errors.mean()), float(errors.max()))


def is_equal_up_to_rounding(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.shape != expected.shape:
        return False
    distances = np.linalg.norm(actual - expected, axis=1)
    return bool((distances <= ROUNDING_TOLERANCE * np.linalg.norm(expected, axis=1)).all())
