"""The instruction sets of this machine's CPU."""

from __future__ import annotations

import functools
import platform
from pathlib import Path

RELEVANT_FLAGS = (
    "avx2",
    "avx512f",
    "avx512_vnni",
    "avx_vnni",
    "avx512_bf16",
    "amx_int8",
    "amx_bf16",
    "i8mm",
    "bf16",
)


@functools.cache
def get_features() -> tuple[str, ...]:
    cpuinfo = Path("/proc/cpuinfo")
    flags = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
    return (platform.machine(), *(flag for flag in RELEVANT_FLAGS if flag in flags))


def has_bfloat16() -> bool:
    return any(flag.endswith("bf16") for flag in get_features())


def get_max_weight_value() -> int:
    """x86 without VNNI adds pairs of products in 16 bits, which full-range weights would overflow."""
    overflows = get_features()[0] == "x86_64" and not any(flag.endswith("vnni") for flag in get_features())
    return 63 if overflows else 127
