"""The pooled output of a transformers vision model, or the image tower of a dual encoder.

The spec's option `preprocessing` is "library" for transformers' own image processor. Otherwise it names the
file from which `PixelTransform` reads the settings, by default `preprocessor_config.json`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from xmr.core.encoder_spec import EncoderSpec, Modality
from xmr.core.errors import UserError
from xmr.encoders.backbone import Backbone
from xmr.encoders.backends import create_encoder, validate_backbone
from xmr.encoders.base import ComputeSettings, Corpus, Encoder, Inputs
from xmr.encoders.files import ModelFiles
from xmr.encoders.model_cache import run_cached_check
from xmr.encoders.pixels import CROP_LIMIT_OPTION, PixelTransform, remove_excess_aspect_ratio
from xmr.encoders.pretrained import silence_transformers, translate_model_errors
from xmr.encoders.probes import create_check_inputs

CONFIG_FILE = "preprocessor_config.json"
NESTED_CONFIG_FILE = "processor_config.json"  # transformers 5 saves a dual encoder's settings here
MAX_MEAN_PIXEL_ERROR = 0.5  # of 255: Pillow and torchvision round differently


def describe_encoder(name: str, modality: Modality, corpus: Corpus) -> EncoderSpec:
    files = ModelFiles.find(name)
    if not (files.read_config(CONFIG_FILE) or files.read_config(NESTED_CONFIG_FILE)):
        raise UserError(f"{files.model} is not an image model: it has no {CONFIG_FILE}.")
    with translate_model_errors(files, modality):
        options = run_cached_check("processor", files, None, ["transformers"], lambda: _infer_options(files))
    return files.create_spec("transformers", validate_backbone(create_backbone(files, options)), **options)


def load_encoder(spec: EncoderSpec, modality: Modality, compute: ComputeSettings) -> Encoder:
    return create_encoder(create_backbone(ModelFiles.from_spec(spec), spec.options), spec.dimension, compute)


def create_backbone(files: ModelFiles, options: dict[str, Any]) -> Backbone:
    def build_module() -> Any:
        from xmr.encoders.pooling import PooledImageModel

        return PooledImageModel(files)

    if transform := _create_transform(files, options):
        # "side" is the image size. The name is part of the converted-model cache's key.
        return Backbone(files, "image", build_module, lambda: transform, {"side": transform.size[0]})
    return Backbone(files, "image", build_module, lambda: _build_library_preprocess(files, options))


def _infer_options(files: ModelFiles) -> dict[str, Any]:
    """Select `PixelTransform` only if it reproduces the library's pixels."""
    options: dict[str, Any] = {}
    if "image_processor" in files.read_config(NESTED_CONFIG_FILE):
        options["preprocessing"] = NESTED_CONFIG_FILE
    processor = _load_processor(files)
    if (transform := _create_transform(files, options)) and not _matches_processor(transform, processor):
        options["preprocessing"] = "library"
    has_crop = getattr(processor, "do_center_crop", None) or getattr(processor, "crop_pct", None)
    return options | CROP_LIMIT_OPTION if has_crop else options


def _matches_processor(transform: PixelTransform, processor: Any) -> bool:
    for image in create_check_inputs("image"):
        expected = processor(image, return_tensors="pt")["pixel_values"][0].numpy()
        try:
            error = np.abs(transform(image)["pixel_values"] - expected).mean() * 255 * np.mean(transform.std)
        except (ValueError, IndexError):  # another shape, or a crop that needs padding
            return False
        if error > MAX_MEAN_PIXEL_ERROR:
            return False
    return True


def _create_transform(files: ModelFiles, options: dict[str, Any]) -> PixelTransform | None:
    if (source := options.get("preprocessing", CONFIG_FILE)) == "library":
        return None
    config = files.read_config(source)
    return PixelTransform.from_processor_config(config.get("image_processor", config), options)


def _load_processor(files: ModelFiles) -> Any:
    from transformers import AutoImageProcessor

    silence_transformers()
    return AutoImageProcessor.from_pretrained(files.path, trust_remote_code=False)


def _build_library_preprocess(files: ModelFiles, options: dict[str, Any]) -> Callable[[Image.Image], Inputs]:
    processor = _load_processor(files)

    def preprocess_image(image: Image.Image) -> Inputs:
        batch = processor(remove_excess_aspect_ratio(image, options), return_tensors="pt")
        return {name: rows[0].numpy() for name, rows in batch.items()}

    return preprocess_image
