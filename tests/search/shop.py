"""A seeded catalogue in memory. Its encoders need no model: a text is the sum of random word vectors."""

import hashlib
import json
from types import SimpleNamespace

import numpy as np
import pyarrow as pa

from xmr.core.encoder_spec import EncoderPair, EncoderSpec
from xmr.data.item import ENCODED_ITEM_SCHEMA
from xmr.encoders.base import Encoder
from xmr.model.model import Model
from xmr.search.encoding import Encoders
from xmr.search.gallery import Gallery
from xmr.search.retriever import Retriever
from xmr.search.segment import Segment

DIMENSION = 256
SPEC = EncoderSpec(kind="stub", dimension=DIMENSION, model="words")
SPECS = EncoderPair(image=SPEC, text=SPEC, aligned=True)
MODEL = Model.build_zero_shot([])
COLOURS = ("red", "green", "blue", "black", "white")
KINDS = ("shirt", "watch", "sandals", "backpack", "jacket", "wallet")
BRANDS = ("Alder", "Birch", "Cedar", "Damson")
SYNONYMS = {"rucksack": "backpack", "crimson": "red"}


def encode_text(text):
    words = [SYNONYMS.get(word, word) for word in text.lower().split()]
    generators = (np.random.default_rng(list(hashlib.sha256(word.encode()).digest()[:4])) for word in words)
    return sum(generator.normal(size=DIMENSION) for generator in generators).astype(np.float32)


class WordEncoders(Encoders):
    def load_encoder(self, spec, modality, threads=None):
        return Encoder(DIMENSION, lambda text: {"x": encode_text(text)}, lambda batch: batch["x"])

    def is_dictionary_word(self, word):
        return word in (*SYNONYMS, "match")


def make_row(item_id, *texts, shows=(), labels=(), **fields):
    """`shows` describes each of the item's images."""
    return {
        "id": item_id,
        "texts": list(texts),
        "labels": list(labels),
        "metadata": json.dumps(fields),
        "image_keys": [],
        "thumbnail": b"jpeg" if shows else None,
        "image_features": [encode_text(description).tolist() for description in shows],
        "text_features": [encode_text(text).tolist() for text in texts],
        "retrieval_features": [],
    }


def make_products(count=240, seed=0):
    """A product's text names its brand and kind. Only its image shows its colour."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        colour, kind, brand = (str(rng.choice(values)) for values in (COLOURS, KINDS, BRANDS))
        rows.append(
            make_row(
                f"p{number}",
                f"{brand} {kind} style{number}",
                shows=[f"{colour} {kind} pose{number}"],
                labels=[kind],
                brand=brand,
                shade=COLOURS.index(colour),
                price=int(rng.integers(1, 50)),
            )
        )
    return rows


def build_table(rows):
    return pa.Table.from_pylist(rows, ENCODED_ITEM_SCHEMA)


def build_gallery(rows):
    return Gallery.from_segment(Segment.build(MODEL, build_table(rows)))


def open_retriever(gallery, model=MODEL):
    index = SimpleNamespace(
        gallery=gallery if isinstance(gallery, Gallery) else build_gallery(gallery),
        version=SimpleNamespace(name="shop", version=1),
        bundle=SimpleNamespace(model=model),
        refresh=lambda: None,
    )
    return Retriever(index, WordEncoders(SPECS))


def list_ids(response):
    return [result["id"] for result in response["results"]]
