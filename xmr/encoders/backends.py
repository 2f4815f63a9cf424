"""Runs a backbone on the fastest backend that passes the parity check on this machine."""

from __future__ import annotations

import numpy as np

from xmr.core.errors import UserError
from xmr.encoders.backbone import Backbone
from xmr.encoders.base import ComputeSettings, Encoder
from xmr.encoders.model_cache import run_cached_check
from xmr.encoders.optimized.onnx_network import create_onnx_network
from xmr.encoders.optimized.selection import select_backend
from xmr.encoders.parity import is_equal_up_to_rounding, run_batches
from xmr.encoders.pretrained import translate_model_errors
from xmr.encoders.probes import create_check_inputs

TORCH_BATCH_SIZE = 16
ONNX_TEXT_BATCH_SIZE = 8


def validate_backbone(backbone: Backbone) -> int:
    """Return the dimension, or raise UserError if the backbone does not run or is not deterministic.

    On a CPU this also caches the optimized backend, before any worker needs it.
    """
    with translate_model_errors(backbone.files, backbone.modality):
        if (compute := ComputeSettings()).allow_optimized and compute.device == "cpu":
            selection = select_backend(backbone, compute.threads)
            if selection.runtime == "onnx":  # a deterministic graph that matched the original
                return selection.dimension
        dimension: int = run_cached_check(
            f"{backbone.modality}-determinism",
            backbone.files,
            backbone.options,
            ["torch"],
            lambda: _check_determinism(backbone),
        )
        return dimension


def _check_determinism(backbone: Backbone) -> int:
    """Two separate loads reveal both random layers and randomly initialized weights."""
    from xmr.encoders.torch_network import create_torch_network

    batches = [backbone.create_batch(item) for item in create_check_inputs(backbone.modality)[-2:]]
    first, second = (run_batches(create_torch_network(backbone.build_module()), batches) for _ in range(2))
    if first.ndim != 2 or len(first) != len(batches) or not np.isfinite(first).all():
        raise UserError(f"{backbone.files.model} does not return one finite vector for each input.")
    if not is_equal_up_to_rounding(first, second):
        raise UserError(
            f"{backbone.files.model} is not deterministic: one {backbone.modality} gives different vectors "
            "in two runs, as with random masking or missing weights. Name another encoder."
        )
    return int(first.shape[1])


def create_encoder(backbone: Backbone, dimension: int, compute: ComputeSettings) -> Encoder:
    if compute.device != "cpu":
        from xmr.encoders.gpu.encoder import create_gpu_encoder

        return create_gpu_encoder(backbone, dimension, compute)

    selection = select_backend(backbone, compute.threads) if compute.allow_optimized else None
    if selection and selection.runtime == "onnx":
        network = create_onnx_network(selection.graph, backbone.files, selection.table, compute.threads)
        # The activations of one image, or of several short texts, fill one core's cache.
        batch_size = compute.threads if backbone.modality == "image" else ONNX_TEXT_BATCH_SIZE
        return Encoder(dimension, backbone.preprocess, network, batch_size, selection.precision)

    from xmr.encoders.torch_network import create_torch_network, limit_threads

    limit_threads(compute.threads)
    precision = selection.precision if selection else "float32"
    # The bfloat16 kernels round differently for each batch size.
    batch_size = 1 if precision == "bfloat16" else TORCH_BATCH_SIZE
    network = create_torch_network(backbone.build_module(), "cpu", precision)
    return Encoder(dimension, backbone.preprocess, network, batch_size, precision)
