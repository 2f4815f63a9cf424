"""A sentence-transformers model, run by that library with all its modules and its default prompt.

A model whose vectors the `transformers` kind reproduces is left to that kind, which has optimized backends.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from xmr.core.encoder_spec import EncoderSpec, Modality
from xmr.core.errors import UserError
from xmr.encoders.backbone import Backbone
from xmr.encoders.backends import create_encoder, validate_backbone
from xmr.encoders.base import ComputeSettings, Corpus, Encoder, Inputs
from xmr.encoders.files import TRANSFORMERS_LAYOUT, ModelFiles, find_config
from xmr.encoders.hub import WeightLayout
from xmr.encoders.kinds import transformers_text
from xmr.encoders.model_cache import run_cached_check
from xmr.encoders.parity import is_equal_up_to_rounding, run_batches
from xmr.encoders.pixels import CROP_LIMIT_OPTION, remove_excess_aspect_ratio
from xmr.encoders.pretrained import is_dual_encoder, silence_transformers, translate_model_errors
from xmr.encoders.probes import create_check_inputs
from xmr.encoders.tokenization import clean_text

KIND = "sentence-transformers"
LAYOUT = WeightLayout(TRANSFORMERS_LAYOUT.patterns, has_subdirectories=True)
MAX_TOKENS = 32_768  # for models without a limit of their own, such as static embeddings


def describe_encoder(name: str, modality: Modality, corpus: Corpus) -> EncoderSpec | None:
    if not find_config(name, "modules.json"):
        return None
    files = ModelFiles.find(name, LAYOUT)
    model_type = files.read_config("config_sentence_transformers.json").get("model_type")
    if model_type not in (None, "SentenceTransformer"):
        raise UserError(
            f"{files.model} is a {model_type}, which gives no dense vector. Name another encoder."
        )
    options: dict[str, Any] = CROP_LIMIT_OPTION
    if modality == "text":
        with translate_model_errors(files, modality):
            libraries = [KIND, "transformers"]
            check = run_cached_check(KIND, files, None, libraries, lambda: _inspect_text_model(files))
        if check["matches_transformers"]:
            return None
        options = {"max_tokens": check["max_tokens"]}
    return files.create_spec(KIND, validate_backbone(_create_backbone(files, modality, options)), **options)


def load_encoder(spec: EncoderSpec, modality: Modality, compute: ComputeSettings) -> Encoder:
    backbone = _create_backbone(ModelFiles.from_spec(spec, LAYOUT), modality, spec.options)
    return create_encoder(backbone, spec.dimension, compute)


def _inspect_text_model(files: ModelFiles) -> dict[str, Any]:
    """Return the model's token limit, and whether the `transformers` kind gives the library's vectors."""
    from xmr.encoders.torch_network import create_torch_network

    model, texts = _load_model(files), create_check_inputs("text")
    max_tokens = int(min(model.max_seq_length or MAX_TOKENS, MAX_TOKENS))
    expected = model.encode(texts, batch_size=1, show_progress_bar=False)
    try:
        backbone = transformers_text.create_backbone(files, transformers_text.infer_options(files))
        batches = [backbone.create_batch(text) for text in texts]
        matches = (
            not is_dual_encoder(files)  # both towers must be of one kind
            and backbone.options["max_tokens"] == max_tokens
            and is_equal_up_to_rounding(
                run_batches(create_torch_network(backbone.build_module()), batches), expected
            )
        )
    except MemoryError:
        raise  # independent of the model, so it must not be cached
    except Exception:  # the repository's root is not a transformers model
        matches = False
    return {"max_tokens": max_tokens, "matches_transformers": matches}


def _load_model(files: ModelFiles) -> Any:
    from sentence_transformers import SentenceTransformer

    silence_transformers()
    # transformers would keep a checkpoint's own dtype, and a later cast would not restore rounded buffers.
    return SentenceTransformer(
        str(files.path), device="cpu", local_files_only=True, model_kwargs={"dtype": "float32"}
    ).float()


def _create_backbone(files: ModelFiles, modality: Modality, options: dict[str, Any]) -> Backbone:
    def build_preprocess() -> Callable[[Any], Inputs]:
        if modality == "image":
            return lambda image: {"items": _wrap_object(remove_excess_aspect_ratio(image, options))}
        return _build_text_preprocess(files, options["max_tokens"])

    return Backbone(files, modality, lambda: _build_module(files), build_preprocess, {"library": KIND})


def _build_module(files: ModelFiles) -> Any:
    from xmr.encoders.torch_network import ModelAdapter

    lock = threading.Lock()  # the library's tokenizer is not thread-safe

    def encode_items(model: Any, items: list[Any], **_: Any) -> Any:
        with lock:
            return model.encode(items, batch_size=len(items), convert_to_tensor=True, show_progress_bar=False)

    return ModelAdapter(_load_model(files), encode_items)


def _build_text_preprocess(files: ModelFiles, max_tokens: int) -> Callable[[str], Inputs]:
    model, lock = _load_model(files).to("meta"), threading.Lock()  # only its tokenizer is used
    prompt = model.prompts.get(model.default_prompt_name)

    def preprocess_text(text: str) -> Inputs:
        text = clean_text(text, max_tokens)
        with lock:
            token_ids = model.preprocess([text], prompt=prompt).get("input_ids", [])
        # The shape of `input_ids` batches texts of equal length, so that the library pads none.
        return {"items": _wrap_object(text), "input_ids": np.ravel(token_ids)}

    return preprocess_text


def _wrap_object(item: Any) -> np.ndarray:
    array = np.empty((), dtype=object)
    array[()] = item
    return array
