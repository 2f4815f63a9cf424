"""torchvision's VGG-19 up to fc7, after its ReLU. Named `vgg19`, or `vgg19:FILE` for local weights."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any

from xmr.core.encoder_spec import EncoderSpec, Modality
from xmr.core.errors import RunError, UserError
from xmr.encoders.backbone import Backbone
from xmr.encoders.backends import create_encoder, validate_backbone
from xmr.encoders.base import ComputeSettings, Corpus, Encoder
from xmr.encoders.files import ModelFiles
from xmr.encoders.pixels import CROP_LIMIT_OPTION, PixelTransform

PUBLISHED = ModelFiles("vgg19", "IMAGENET1K_V1", Path("vgg19"))  # torchvision keeps the file


def describe_encoder(name: str, modality: Modality, corpus: Corpus) -> EncoderSpec | None:
    kind, _, file = name.partition(":")
    if kind != "vgg19":
        return None
    if file and not Path(file).expanduser().is_file():
        raise UserError(f"The VGG-19 weights file {file} does not exist.")
    files = ModelFiles.find(file) if file else PUBLISHED
    return files.create_spec(
        "vgg19", validate_backbone(_create_backbone(files, CROP_LIMIT_OPTION)), **CROP_LIMIT_OPTION
    )


def load_encoder(spec: EncoderSpec, modality: Modality, compute: ComputeSettings) -> Encoder:
    files = PUBLISHED if spec.revision == PUBLISHED.revision else ModelFiles.from_spec(spec)
    return create_encoder(_create_backbone(files, spec.options), spec.dimension, compute)


def _create_backbone(files: ModelFiles, options: dict[str, Any]) -> Backbone:
    return Backbone(files, "image", lambda: _build_module(files), lambda: _build_transform(options))


def _build_transform(options: dict[str, Any]) -> PixelTransform:
    from torchvision import transforms
    from torchvision.models import VGG19_Weights

    preset = VGG19_Weights[PUBLISHED.revision].transforms()
    steps = [
        transforms.Resize(preset.resize_size, preset.interpolation),
        transforms.CenterCrop(preset.crop_size),
    ]
    size = (preset.crop_size[0], preset.crop_size[0])
    return PixelTransform(transforms.Compose(steps), size, preset.mean, preset.std, options)


def _build_module(files: ModelFiles) -> Any:
    import torch
    from torchvision.models import vgg19

    from xmr.encoders.torch_network import ModelAdapter

    with torch.device("meta"):  # random weights would take seconds to initialize
        model = vgg19()
    model.classifier = model.classifier[:5]  # fc6, ReLU, dropout, fc7, ReLU
    try:
        weights = (
            _download_weights() if files is PUBLISHED else torch.load(files.path, "cpu", weights_only=True)
        )
        model.load_state_dict({key: weights[key].float() for key in model.state_dict()}, assign=True)
    except (LookupError, TypeError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"{files.model} is not the state dict of torchvision's VGG-19.") from error
    return ModelAdapter(model, lambda model, pixel_values: model(pixel_values))


def _download_weights() -> Any:
    from torchvision.models import VGG19_Weights

    published = VGG19_Weights[PUBLISHED.revision]
    try:
        return published.get_state_dict(check_hash=True, weights_only=True)
    except Exception as error:  # also a truncated response, or a wrong hash
        raise RunError(
            f"VGG-19's weights could not be downloaded ({error}). "
            f"Fetch {published.url} elsewhere and pass `--image-encoder vgg19:FILE`."
        ) from error
