"""What a dataset and a bundle record about their encoders: enough to rebuild exactly the same ones."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

Modality = Literal["image", "text"]
MODALITIES: tuple[Modality, Modality] = ("image", "text")


class EncoderSpec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: str  # a key of the encoder registry, or "ready" for features that came in as numbers
    dimension: int
    model: str = ""  # a hub name or a local path
    revision: str = ""  # a hub commit or a hash of local weights
    options: dict[str, Any] = {}  # whatever else fixes the output, such as a vocabulary


class EncoderPair(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    image: EncoderSpec
    text: EncoderSpec
    aligned: bool = False  # image and text features already share a space
    retrieval: EncoderSpec | None = None  # a second text encoder, to match texts with texts; only in models

    def __getitem__(self, modality: Modality) -> EncoderSpec:
        return self.image if modality == "image" else self.text
