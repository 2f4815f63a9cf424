"""Quantization of a linear layer to int8.

A few input channels of a transformer are far larger than the rest, and plain int8 spends its whole range
on them. The largest stay in float32, as in LLM.int8 (Dettmers et al. 2022), and the others trade range with
their weights, as in SmoothQuant (Xiao et al. 2023).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

CHANNELS_PER_OUTLIER = 48


@dataclass(frozen=True)
class QuantizedWeights:
    """x @ weight ~ x[:, outliers] @ weight[outliers] + (x * smoothing) @ (values * scales)"""

    outliers: np.ndarray  # indices of the input channels
    smoothing: np.ndarray  # [in], zero at the outliers
    values: np.ndarray  # [in, out] int8
    scales: np.ndarray  # [out]


def quantize_weights(weight: np.ndarray, samples: np.ndarray, max_value: int) -> QuantizedWeights:
    """`weight` is [in, out], and `samples` is [tokens, in] of the layer's inputs."""
    magnitudes = np.abs(samples)
    magnitudes /= magnitudes.mean(axis=1, keepdims=True).clip(1e-9)  # each token gets its own scale later
    weight_magnitudes = _compute_column_rms(weight.T, floor=0.01)
    outlier_count = max(1, len(weight) // CHANNELS_PER_OUTLIER)
    outliers = np.sort(np.argsort(-magnitudes.max(axis=0) * weight_magnitudes)[:outlier_count])
    # A channel that is small in `samples` may be large for other inputs, so the median is the floor.
    smoothing = np.sqrt(weight_magnitudes / _compute_column_rms(magnitudes, floor=1))
    scaled = weight / smoothing[:, None]
    scaled[outliers] = smoothing[outliers] = 0
    scales = np.abs(scaled).max(axis=0).clip(1e-12) / max_value
    return QuantizedWeights(outliers, smoothing, np.rint(scaled / scales).astype(np.int8), scales)


def _compute_column_rms(matrix: np.ndarray, floor: float) -> np.ndarray:
    """Of each column, and at least `floor` times the median column's."""
    magnitudes = np.sqrt(np.square(matrix).mean(axis=0))
    return np.maximum(magnitudes, floor * np.median(magnitudes) + 1e-9)
