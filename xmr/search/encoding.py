"""From a query's texts and images to encoder features."""

from __future__ import annotations

import io
import os
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from xmr.core.encoder_spec import EncoderPair, EncoderSpec, Modality
from xmr.core.errors import NotFound, UserError
from xmr.core.storage import Location
from xmr.encoders import images
from xmr.encoders.base import Encoder
from xmr.encoders.registry import load_encoder

ImageInput = bytes | str | os.PathLike[str] | Image.Image

CONCURRENCY_SECONDS = 0.25  # single-thread encoding continues this long after two requests overlap


def open_image(source: ImageInput) -> Image.Image:
    """`source` is a file's bytes, its path, or a Pillow image."""
    if isinstance(source, Image.Image):
        file = io.BytesIO()
        source.save(file, "TIFF", exif=source.getexif())  # holds every mode, losslessly
        return images.decode(file.getvalue())
    if isinstance(source, bytes):
        return images.decode(source)
    location = Location.of(source)
    if not location.get_info().is_file:
        raise NotFound(f"There is no image file {location}.")
    return images.decode(location.read_bytes())


class Encoders:
    """A model's encoders. Each loads when first needed."""

    def __init__(self, specs: EncoderPair, threads: int | None = None) -> None:
        self.specs = specs
        self._threads = threads
        self._loaded: dict[tuple[str, Modality, int | None], Encoder] = {}
        self._load_lock = threading.Lock()
        self._text_lock = threading.Lock()
        self._concurrent_until = 0.0

    def has_encoder(self, modality: Modality) -> bool:
        return self.specs[modality].kind != "ready"

    def load_encoder(self, spec: EncoderSpec, modality: Modality, threads: int | None = None) -> Encoder:
        key = f"{spec.kind} {spec.model} {spec.revision}", modality, threads or self._threads
        if key not in self._loaded:
            with self._load_lock:
                if key not in self._loaded:
                    self._loaded[key] = load_encoder(spec, modality, threads=key[2])
        return self._loaded[key]

    def get_encoder(self, modality: Modality) -> Encoder:
        return self.load_encoder(self.specs[modality], modality)

    def get_single_thread_encoder(self, spec: EncoderSpec) -> Encoder | None:
        """Only the int8 text encoders have a thread count of their own."""
        return (
            self.load_encoder(spec, "text", 1)
            if "int8" in self.load_encoder(spec, "text").precision
            else None
        )

    def encode(
        self, inputs: Sequence[Any], modality: Modality, spec: EncoderSpec | None = None
    ) -> np.ndarray:
        """Uses all threads for one request, and one thread each for concurrent requests."""
        spec = spec or self.specs[modality]
        if modality == "image":
            return self.load_encoder(spec, "image").encode(inputs)
        if self._text_lock.locked():
            self._concurrent_until = time.monotonic() + CONCURRENCY_SECONDS
        if time.monotonic() < self._concurrent_until and (encoder := self.get_single_thread_encoder(spec)):
            acquired = self._text_lock.acquire(blocking=False)  # so that other threads see the overlap
            try:
                return encoder.encode(inputs)
            finally:
                if acquired:
                    self._text_lock.release()
        with self._text_lock:
            return self.load_encoder(spec, "text").encode(inputs)

    def is_dictionary_word(self, word: str) -> bool:
        """Whether a text encoder's tokenizer has `word` as one token, as it has common words but no typos."""

        def count_tokens(encoder: Encoder, text: str) -> int:
            return len(np.unique(encoder.preprocess(text)["input_ids"]))

        specs = [spec for spec in (self.specs.text, self.specs.retrieval) if spec and spec.kind != "words"]
        encoders = [self.load_encoder(spec, "text") for spec in specs]
        return any(count_tokens(each, f"a {word}") <= count_tokens(each, "a the") for each in encoders)

    def validate_features(self, features: Sequence[Sequence[float]], modality: Modality) -> np.ndarray:
        width = self.specs[modality].dimension
        if wrong := {len(row) for row in features} - {width}:
            raise UserError(f"This model's {modality} features have {width} numbers, not {wrong.pop()}.")
        return np.array(features, dtype=np.float32)
