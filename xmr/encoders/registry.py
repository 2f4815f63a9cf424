"""Chooses encoders by name, and rebuilds them from what a dataset or a bundle records."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from types import ModuleType

from xmr.core.encoder_spec import EncoderPair, EncoderSpec, Modality
from xmr.core.errors import UserError
from xmr.encoders.base import ComputeSettings, Corpus, Encoder
from xmr.encoders.kinds import (
    open_clip,
    sentence_transformers,
    timm,
    transformers_image,
    transformers_text,
    vgg19,
    words,
)
from xmr.encoders.presets import DEFAULT_PRESET, PRESETS

# The first kind whose `describe_encoder` returns a spec for a name is used.
KINDS: dict[Modality, dict[str, ModuleType]] = {
    "image": {
        "vgg19": vgg19,
        "open_clip": open_clip,
        "sentence-transformers": sentence_transformers,
        "timm": timm,
        "transformers": transformers_image,
    },
    "text": {
        "words": words,
        "open_clip": open_clip,
        "sentence-transformers": sentence_transformers,
        "transformers": transformers_text,
    },
}


def choose_encoders(
    preset: str = DEFAULT_PRESET,
    image: str | None = None,
    text: str | None = None,
    training_texts: Callable[[], Iterable[str]] = tuple,
    benchmark: str | None = None,
) -> EncoderPair:
    """Return a preset's encoders, or the models that `image` and `text` name. Downloads uncached files."""
    if preset not in PRESETS:
        raise UserError(f"There are no encoders {preset!r}. Choose from {', '.join(PRESETS)}.")
    corpus = Corpus(training_texts, benchmark)
    image_spec = _describe_encoder(image or PRESETS[preset]["image"], "image", corpus)
    text_spec = _describe_encoder(text or PRESETS[preset]["text"], "text", corpus)
    is_same_model = image_spec.revision == text_spec.revision != ""
    aligned = is_same_model and image_spec.dimension == text_spec.dimension
    return EncoderPair(image=image_spec, text=text_spec, aligned=aligned)


def describe_text_encoder(name: str) -> EncoderSpec:
    """Return the spec of one text encoder, such as a retrieval encoder. Downloads what is not cached."""
    return _describe_encoder(name, "text", Corpus())


def load_encoder(
    spec: EncoderSpec, modality: Modality, device: str | None = None, threads: int | None = None
) -> Encoder:
    """`device` defaults to a GPU if one is visible, except in a Ray worker that reserved none.

    `threads` defaults to all the cores that this process may use.
    """
    if spec.kind == "ready":
        raise UserError(
            f"This model was trained on ready features, so it has no {modality} encoder. "
            "Query it by id or by features."
        )
    if spec.kind not in KINDS[modality]:
        raise UserError(f"This xmr has no {modality} encoder of the kind {spec.kind!r}. Upgrade xmr.")
    compute = ComputeSettings(device) if device else ComputeSettings()
    encoder: Encoder = KINDS[modality][spec.kind].load_encoder(
        spec, modality, replace(compute, threads=threads or compute.threads)
    )
    return encoder


def _describe_encoder(name: str, modality: Modality, corpus: Corpus) -> EncoderSpec:
    return next(
        spec for kind in KINDS[modality].values() if (spec := kind.describe_encoder(name, modality, corpus))
    )
