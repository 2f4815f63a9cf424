"""A pooled transformers text model, or the text tower of a dual encoder."""

from __future__ import annotations

from typing import Any

import numpy as np

from xmr.core.encoder_spec import EncoderSpec, Modality
from xmr.core.errors import UserError
from xmr.encoders.backbone import Backbone
from xmr.encoders.backends import create_encoder, validate_backbone
from xmr.encoders.base import ComputeSettings, Corpus, Encoder
from xmr.encoders.files import ModelFiles
from xmr.encoders.model_cache import run_cached_check
from xmr.encoders.pretrained import is_dual_encoder, translate_model_errors
from xmr.encoders.probes import create_calibration_inputs, create_check_inputs
from xmr.encoders.tokenization import build_text_preprocess

MAX_TOKENS = 512
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")


def describe_encoder(name: str, modality: Modality, corpus: Corpus) -> EncoderSpec:
    files = ModelFiles.find(name)
    if not any((files.path / file).exists() for file in TOKENIZER_FILES):
        raise UserError(f"{files.model} is not a text model: it has no tokenizer.")
    with translate_model_errors(files, modality):
        options = infer_options(files)
    return files.create_spec("transformers", validate_backbone(create_backbone(files, options)), **options)


def load_encoder(spec: EncoderSpec, modality: Modality, compute: ComputeSettings) -> Encoder:
    return create_encoder(create_backbone(ModelFiles.from_spec(spec), spec.options), spec.dimension, compute)


def create_backbone(files: ModelFiles, options: dict[str, Any]) -> Backbone:
    def build_module() -> Any:
        from xmr.encoders.pooling import PooledTextModel

        return PooledTextModel(files, options["pooling"], options["normalize"])

    return Backbone(files, "text", build_module, lambda: build_text_preprocess(files, options), options)


def infer_options(files: ModelFiles) -> dict[str, Any]:
    """Return the tokenization and pooling that the model was trained with."""
    config, sentence_config = files.read_config("config.json"), files.read_config("sentence_bert_config.json")
    # SigLIP was trained on lower-case text padded to its full length, and pools the last position.
    is_siglip = config.get("model_type", "").startswith("siglip")
    limits = (
        config.get("text_config", config).get("max_position_embeddings", 64 if is_siglip else None),
        config.get("n_positions"),
        files.read_config("tokenizer_config.json").get("model_max_length"),
        sentence_config.get("max_seq_length"),
        MAX_TOKENS,
    )
    options = {
        "max_tokens": int(min(limit for limit in limits if limit and limit > 0)),
        "pad": is_siglip,
        "lowercase": is_siglip or bool(sentence_config.get("do_lower_case")),
        "pooling": _infer_pooling(files),
        "normalize": any(
            module["type"].endswith("Normalize") for module in files.read_config("modules.json")
        ),
    }
    model_config = files.read_config("config_sentence_transformers.json")
    if prompt := (model_config.get("prompts") or {}).get(model_config.get("default_prompt_name")):
        options["prompt"] = prompt
    if not run_cached_check(
        "tokenizer", files, options, ["transformers"], lambda: _matches_library_tokenizer(files, options)
    ):
        options["tokenizer"] = "library"
    return options


def _infer_pooling(files: ModelFiles) -> str:
    if is_dual_encoder(files):
        return "model"
    config = files.read_config("1_Pooling/config.json")
    if config.get("pooling_mode_cls_token") or config.get("pooling_mode") == "cls":
        return "first"
    if config.get("pooling_mode_lasttoken") or config.get("pooling_mode") == "lasttoken":
        return "last"
    return "mean"


def _matches_library_tokenizer(files: ModelFiles, options: dict[str, Any]) -> bool:
    """transformers applies settings, such as the truncation side, that `tokenizer.json` does not hold."""
    reference = build_text_preprocess(files, options | {"tokenizer": "library"})
    try:
        candidate = build_text_preprocess(files, options)
    except (AttributeError, KeyError, TypeError):  # no Rust tokenizer, or no plain `pad_token`
        return False
    texts = create_calibration_inputs("text") + create_check_inputs("text")
    return all(np.array_equal(candidate(text)["input_ids"], reference(text)["input_ids"]) for text in texts)
