"""An encoder on a GPU: float16 if it passes the parity check, with normalization on the device."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch

from xmr.core.errors import UserError
from xmr.encoders.backbone import Backbone
from xmr.encoders.base import ComputeSettings, EncodedFile, Encoder, Inputs, Network, stack_inputs
from xmr.encoders.gpu.decoder_pool import DecoderPool
from xmr.encoders.gpu.pipeline import run_pipeline
from xmr.encoders.parity import measure_parity, run_batches
from xmr.encoders.pixels import PixelTransform
from xmr.encoders.probes import create_check_inputs
from xmr.encoders.torch_network import create_torch_network

BATCH_SIZE = 256
MIN_POOLED_FILES = 32  # fewer files do not justify starting the decoder processes


class NormalizingModule(torch.nn.Module):
    """Takes [batch, height, width, 3] uint8, a quarter of the bytes that float32 would transfer."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, module: torch.nn.Module, transform: PixelTransform) -> None:
        super().__init__()
        self.module = module
        self.register_buffer("mean", 255 * torch.tensor(transform.mean))
        self.register_buffer("std", 255 * torch.tensor(transform.std))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.module(pixel_values=((pixels - self.mean) / self.std).permute(0, 3, 1, 2))


@dataclass(frozen=True, kw_only=True)
class PipelinedEncoder(Encoder):
    """`encode_files` decodes in other processes while the network runs."""

    decoders: DecoderPool
    pin_memory: bool

    def encode_files(self, contents: Iterable[bytes]) -> Iterator[EncodedFile]:
        contents = iter(contents)
        first_files = list(itertools.islice(contents, MIN_POOLED_FILES))
        if len(first_files) < MIN_POOLED_FILES:
            yield from super().encode_files(first_files)
            return
        contents = itertools.chain(first_files, contents)
        yield from run_pipeline(contents, self.decoders, self.network, self.batch_size, self.allocate_pixels)

    def allocate_pixels(self, row_count: int) -> np.ndarray:
        width, height = self.decoders.transform.size
        return torch.empty(row_count, height, width, 3, dtype=torch.uint8, pin_memory=self.pin_memory).numpy()


def create_gpu_encoder(backbone: Backbone, dimension: int, compute: ComputeSettings) -> Encoder:
    transform = backbone.preprocess if isinstance(backbone.preprocess, PixelTransform) else None

    def preprocess(item: Any) -> Inputs:
        if transform:
            return {"pixels": transform.resize_to_array(item)}
        return backbone.preprocess(item)

    def create_network(precision: str) -> Network:
        module = backbone.build_module()
        module = NormalizingModule(module, transform) if transform else module
        return create_torch_network(module, compute.device, precision)

    network, precision = create_network("float32"), "float32"
    if compute.allow_optimized:
        rows = map(preprocess, create_check_inputs(backbone.modality))
        batches = [stack_inputs([row]) for row in rows]
        float16_network = create_network("float16")
        if _passes_parity_check(float16_network, network, batches):
            network, precision = _add_overflow_fallback(float16_network, network), "float16"
    if transform is None:
        return Encoder(dimension, preprocess, network, BATCH_SIZE, precision)
    decoders = DecoderPool(transform, _count_decoder_processes())
    pin_memory = torch.device(compute.device).type == "cuda"
    return PipelinedEncoder(
        dimension, preprocess, network, BATCH_SIZE, precision, decoders=decoders, pin_memory=pin_memory
    )


def _count_decoder_processes() -> int:
    """XMR_DECODER_PROCESSES, or by default the node's cores divided among its GPUs."""
    if setting := os.environ.get("XMR_DECODER_PROCESSES"):
        if not setting.isdecimal() or not int(setting):
            raise UserError(f"XMR_DECODER_PROCESSES must be a positive integer, not {setting!r}.")
        return int(setting)
    # Ray hides the other workers' GPUs from CUDA, but not their device files.
    gpu_count = max(1, len(list(Path("/dev").glob("nvidia[0-9]*"))))
    return max(1, joblib.cpu_count() // gpu_count)  # unlike `os.cpu_count`, it honours a container's quota


def _passes_parity_check(candidate: Network, reference: Network, batches: Sequence[Inputs]) -> bool:
    expected = run_batches(reference, batches)
    try:
        return measure_parity(run_batches(candidate, batches), expected).passed
    except RuntimeError:  # an operator without a float16 kernel
        return False


def _add_overflow_fallback(float16_network: Network, float32_network: Network) -> Network:
    """An input unlike the probes may overflow float16. Its row is then computed again in float32."""

    def run_network(inputs: Inputs) -> np.ndarray:
        vectors = float16_network(inputs)
        if (overflowed := ~np.isfinite(vectors).all(axis=1)).any():
            vectors[overflowed] = float32_network({name: array[overflowed] for name, array in inputs.items()})
        return vectors

    return run_network
