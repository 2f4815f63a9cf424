"""The number format of a training step, and the routines that multiply in it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from xmr.methods.configs import NetworkConfig

CPU_BFLOAT16_BATCH = 256  # in smaller batches the conversions cost what the faster products save


def make_autocast(config: NetworkConfig, device: torch.device) -> torch.autocast:
    if device.type == "cuda":
        is_faster = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_large = (config.batch_size or 0) >= CPU_BFLOAT16_BATCH
        is_faster = is_large and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    enabled = config.precision == "bfloat16" or (config.precision == "auto" and is_faster)
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


@contextlib.contextmanager
def enable_fast_float32() -> Iterator[None]:
    """On AMD processors, multiply float32 matrices with oneDNN, which is twice as fast there as MKL.

    PyTorch dispatches to oneDNN only with `fp32_precision="bf16"`. On the few processors where oneDNN then
    does round to bfloat16, the setting is restored.
    """
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous = matmul.fp32_precision
    if "AMD" in str(torch.cpu.get_capabilities().get("cpu_name")):
        matmul.fp32_precision = "bf16"
        if _is_matmul_rounded():
            matmul.fp32_precision = previous
    try:
        yield
    finally:
        matmul.fp32_precision = previous


def _is_matmul_rounded() -> bool:
    matrix = torch.full((256, 256), 1 + 2**-20)
    return not torch.equal(matrix @ torch.eye(256), matrix)
