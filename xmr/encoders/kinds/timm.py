"""The pooled features of a timm model: `timm/resnet50.a1_in1k`, or a directory saved in the hub's layout."""

from __future__ import annotations

from typing import Any

from xmr.core.encoder_spec import EncoderSpec, Modality
from xmr.encoders.backbone import Backbone
from xmr.encoders.backends import create_encoder, validate_backbone
from xmr.encoders.base import ComputeSettings, Corpus, Encoder
from xmr.encoders.files import ModelFiles, find_config
from xmr.encoders.pixels import CROP_LIMIT_OPTION, PixelTransform


def describe_encoder(name: str, modality: Modality, corpus: Corpus) -> EncoderSpec | None:
    if "pretrained_cfg" not in (config := find_config(name, "config.json")):
        return None
    files = ModelFiles.find(name)
    options = CROP_LIMIT_OPTION if config["pretrained_cfg"].get("crop_mode") != "squash" else {}
    return files.create_spec("timm", validate_backbone(_create_backbone(files, options)), **options)


def load_encoder(spec: EncoderSpec, modality: Modality, compute: ComputeSettings) -> Encoder:
    return create_encoder(_create_backbone(ModelFiles.from_spec(spec), spec.options), spec.dimension, compute)


def _create_backbone(files: ModelFiles, options: dict[str, Any]) -> Backbone:
    def build_module() -> Any:
        import timm

        from xmr.encoders.torch_network import ModelAdapter

        model = timm.create_model(f"local-dir:{files.path}", pretrained=True, num_classes=0)
        return ModelAdapter(model, lambda model, pixel_values: model(pixel_values))

    def build_transform() -> PixelTransform:
        from timm.data import create_transform, resolve_data_config

        config = resolve_data_config(pretrained_cfg=files.read_config("config.json")["pretrained_cfg"])
        return PixelTransform.from_torchvision(create_transform(**config), options)

    return Backbone(files, "image", build_module, build_transform)
