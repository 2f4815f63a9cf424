"""Encoders that need no model: a vector is a function of its input's bytes."""

import hashlib

import numpy as np

from xmr.core.encoder_spec import EncoderPair, EncoderSpec
from xmr.encoders.base import Encoder

DIMENSION = 8
STUB_ENCODERS = EncoderPair(
    image=EncoderSpec(kind="stub", dimension=DIMENSION, model="image"),
    text=EncoderSpec(kind="stub", dimension=DIMENSION, model="text"),
)


def compute_vector(content, model="text"):
    data = content.encode() if isinstance(content, str) else content.tobytes()
    digest = hashlib.sha256(model.encode() + data).digest()
    return np.frombuffer(digest[:DIMENSION], dtype=np.int8).astype(np.float32)


def load_stub_encoder(spec, modality, device=None, threads=None):
    return Encoder(
        spec.dimension, lambda content: {"x": compute_vector(content, spec.model)}, lambda x: x["x"]
    )
