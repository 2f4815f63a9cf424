"""Either tower of an open_clip model: a hub repository or a directory with `open_clip_config.json`."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from xmr.core.encoder_spec import EncoderSpec, Modality
from xmr.encoders.backbone import Backbone
from xmr.encoders.backends import create_encoder, validate_backbone
from xmr.encoders.base import ComputeSettings, Corpus, Encoder, Inputs
from xmr.encoders.files import ModelFiles, find_config
from xmr.encoders.hub import WeightLayout
from xmr.encoders.pixels import CROP_LIMIT_OPTION, PixelTransform
from xmr.encoders.tokenization import clean_text

CONFIG_FILE = "open_clip_config.json"
LAYOUT = WeightLayout(("open_clip*.safetensors", "open_clip*.bin"))
DEFAULT_CONTEXT_LENGTH = 77
TEXT_MODULES = ("text", "text_decoder", "transformer", "token_embedding")


def describe_encoder(name: str, modality: Modality, corpus: Corpus) -> EncoderSpec | None:
    if not (config := find_config(name, CONFIG_FILE)):
        return None
    files = ModelFiles.find(name, LAYOUT)
    has_crop = config.get("preprocess_cfg", {}).get("resize_mode", "shortest") == "shortest"
    options = CROP_LIMIT_OPTION if modality == "image" and has_crop else {}
    dimension = validate_backbone(_create_backbone(files, modality, options))
    return files.create_spec("open_clip", dimension, **options)


def load_encoder(spec: EncoderSpec, modality: Modality, compute: ComputeSettings) -> Encoder:
    backbone = _create_backbone(ModelFiles.from_spec(spec, LAYOUT), modality, spec.options)
    return create_encoder(backbone, spec.dimension, compute)


def get_context_length(files: ModelFiles) -> int:
    return int(_read_text_config(files).get("context_length", DEFAULT_CONTEXT_LENGTH))


def _read_text_config(files: ModelFiles) -> Any:
    return files.read_config(CONFIG_FILE).get("model_cfg", {}).get("text_cfg", {})


def _create_backbone(files: ModelFiles, modality: Modality, options: dict[str, Any]) -> Backbone:
    def build_preprocess() -> Callable[[Any], Inputs]:
        if modality == "image":
            return PixelTransform.from_torchvision(_load_model(files)[1], options)
        return _build_tokenizer(files)

    return Backbone(
        files, modality, lambda: _build_module(files, modality), build_preprocess, {"library": "open_clip"}
    )


def _load_model(files: ModelFiles) -> tuple[Any, Any]:
    """Return the model and its image transform."""
    import open_clip

    if text_model := _read_text_config(files).get("hf_model_name"):
        from transformers import AutoConfig

        # open_clip loads this config without the flag, and would ask whether to run the repository's code.
        AutoConfig.from_pretrained(text_model, trust_remote_code=False)
    model, transform = open_clip.create_model_from_pretrained(f"local-dir:{files.path}")
    return model, transform


def _build_module(files: ModelFiles, modality: Modality) -> Any:
    from xmr.encoders.torch_network import ModelAdapter

    model, _ = _load_model(files)
    for unused_module in TEXT_MODULES if modality == "image" else ("visual",):
        setattr(model, unused_module, None)
    if modality == "image":
        return ModelAdapter(model, lambda model, pixel_values: model.encode_image(pixel_values))
    return ModelAdapter(model, lambda model, input_ids: model.encode_text(input_ids))


def _build_tokenizer(files: ModelFiles) -> Callable[[str], Inputs]:
    import open_clip

    tokenizer, lock = open_clip.get_tokenizer(f"local-dir:{files.path}"), threading.Lock()

    def tokenize_text(text: str) -> Inputs:
        with lock:
            return {"input_ids": tokenizer([clean_text(text, tokenizer.context_length)])[0].numpy()}

    return tokenize_text
