"""Transforms from embedded ICC profiles to sRGB, the colour space that encoders are trained on."""

from __future__ import annotations

import functools
import io
import itertools

import numpy as np
from PIL import Image, ImageCms

MODES_BY_COLOR_SPACE = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
# The many variants of the sRGB profile differ by rounding. They are skipped, which keeps the pixels exact.
SRGB_TOLERANCE = 2


def find_srgb_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """None if the profile of `image` is absent, damaged, for another colour space, or equivalent to sRGB."""
    profile = image.info.get("icc_profile")
    if not profile or not isinstance(profile, bytes):
        return None
    is_gray = image.mode != "P" and Image.getmodebase(image.mode) == "L"
    return _build_transform(profile, "CMYK" if image.mode == "CMYK" else "L" if is_gray else "RGB")


@functools.lru_cache(maxsize=8)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        if MODES_BY_COLOR_SPACE.get(source.profile.xcolor_space) != mode:
            return None
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, ValueError):
        return None
    colors = np.array([list(itertools.product(range(0, 256, 51), repeat=3))], dtype=np.uint8)
    probe = Image.fromarray(colors).convert(mode)
    difference = np.asarray(transform.apply(probe), dtype=int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).max() > SRGB_TOLERANCE else None
