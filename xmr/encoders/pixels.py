"""Image preprocessing in two steps: resizing to uint8, and normalization, which a GPU can take over."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from xmr.encoders.base import Inputs

# New specs of models that centre-crop get this option. The crop keeps under half of a longer image, so
# that is resized whole instead.
CROP_LIMIT_OPTION = {"max_crop_aspect_ratio": 2}
SUPPORTED_PROCESSORS = (
    "SiglipImageProcessor",
    "BitImageProcessor",
    "CLIPImageProcessor",
    "ViTImageProcessor",
)


def exceeds_crop_limit(image: Image.Image, options: dict[str, Any]) -> bool:
    return bool(max(image.size) > options.get("max_crop_aspect_ratio", np.inf) * min(image.size))


def remove_excess_aspect_ratio(image: Image.Image, options: dict[str, Any]) -> Image.Image:
    """For preprocessing that a library does in one step: a square loses only its margin to the crop."""
    return image.resize((min(image.size),) * 2) if exceeds_crop_limit(image, options) else image


@dataclass(frozen=True)
class PixelTransform:
    """Picklable, so that decoder processes can run `resize_to_array`."""

    resize: Callable[[Image.Image], Image.Image]  # the model's own resizing and cropping
    size: tuple[int, int]  # the width and height of its result
    mean: Sequence[float]
    std: Sequence[float]
    options: dict[str, Any]  # of the spec

    @classmethod
    def from_processor_config(cls, config: dict[str, Any], options: dict[str, Any]) -> PixelTransform | None:
        """The equivalent of a transformers image processor, without importing it; None if unsupported."""
        is_supported = (
            config.get("image_processor_type", "").removesuffix("Fast") in SUPPORTED_PROCESSORS
            and all(config.get(key) for key in ("do_resize", "do_rescale", "do_normalize", "resample"))
            and np.isclose(config.get("rescale_factor", 0), 1 / 255)
            and isinstance(config.get("size"), dict)
        )
        if not is_supported:
            return None
        has_crop, short_edge = bool(config.get("do_center_crop")), config["size"].get("shortest_edge")
        size = config["crop_size"] if has_crop else config["size"]
        if has_crop != bool(short_edge) or not isinstance(size, dict) or size["height"] != size["width"]:
            return None
        resize = SquareResize(size["height"], short_edge, config["resample"])
        return cls(
            resize, (size["width"], size["height"]), config["image_mean"], config["image_std"], options
        )

    @classmethod
    def from_torchvision(cls, pipeline: Any, options: dict[str, Any]) -> PixelTransform:
        """Split a `Compose` that ends with a conversion to a tensor and `Normalize`."""
        *resize_steps, _, normalize = pipeline.transforms
        resize = type(pipeline)(resize_steps)
        mean, std = (np.asarray(values).tolist() for values in (normalize.mean, normalize.std))
        return cls(resize, resize(Image.new("RGB", (64, 64))).size, mean, std, options)

    def resize_to_array(self, image: Image.Image) -> np.ndarray:
        """Return [height, width, 3] uint8."""
        if exceeds_crop_limit(image, self.options):
            return np.asarray(image.resize(self.size, Image.Resampling.BICUBIC))
        return np.asarray(self.resize(image))

    def __call__(self, image: Image.Image) -> Inputs:
        values = self.resize_to_array(image).transpose(2, 0, 1).astype(np.float32, order="C")
        values -= 255 * np.array(self.mean, np.float32)[:, None, None]
        values /= 255 * np.array(self.std, np.float32)[:, None, None]
        return {"pixel_values": values}


@dataclass(frozen=True)
class SquareResize:
    length: int  # of the output
    short_edge: int | None  # the image is scaled to this before a centre crop; None stretches it instead
    resample: int

    def __call__(self, image: Image.Image) -> Image.Image:
        box = (0.0, 0.0, float(image.width), float(image.height))
        if self.short_edge:
            # Only the region that the crop keeps is resized.
            scaled = [int(self.short_edge * length / min(image.size)) for length in image.size]
            left, top = ((length - self.length) // 2 for length in scaled)
            x_scale, y_scale = image.width / scaled[0], image.height / scaled[1]
            right, bottom = (left + self.length) * x_scale, (top + self.length) * y_scale
            box = (left * x_scale, top * y_scale, min(right, box[2]), min(bottom, box[3]))
        return image.resize((self.length, self.length), self.resample, box)
