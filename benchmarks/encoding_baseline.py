"""Batched float32 transformers and sentence-transformers on all cores, with each distinct text encoded once.

`python -m benchmarks.encoding_baseline PRESET CATALOGUE OUTPUT.npz`
"""

from __future__ import annotations

import csv
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

from xmr.encoders.files import ModelFiles
from xmr.encoders.presets import PRESETS

BATCH_SIZE = 32
Encode = Callable[[list[Any]], Any]


def load_encoders(preset: str) -> tuple[Encode, Encode]:
    image_directory, text_directory = (ModelFiles.find(name).path for name in PRESETS[preset].values())
    model = AutoModel.from_pretrained(image_directory).eval()
    processor = AutoImageProcessor.from_pretrained(image_directory)

    def encode_images(files: list[Path]) -> Any:
        pixels = processor([Image.open(file).convert("RGB") for file in files], return_tensors="pt")
        return getattr(model, "get_image_features", model)(**pixels).pooler_output

    if preset == "light":
        from sentence_transformers import SentenceTransformer

        return encode_images, SentenceTransformer(str(text_directory), device="cpu").encode
    tokenizer = AutoTokenizer.from_pretrained(text_directory)

    def encode_texts(batch: list[str]) -> Any:
        lowered = [text.lower() for text in batch]
        tokens = tokenizer(lowered, padding="max_length", truncation=True, max_length=64, return_tensors="pt")
        return model.get_text_features(input_ids=tokens.input_ids).pooler_output

    return encode_images, encode_texts


@torch.inference_mode()
def encode_in_batches(encode: Encode, items: list[Any]) -> np.ndarray:
    return np.vstack([encode(list(batch)) for batch in itertools.batched(items, BATCH_SIZE)])


def main(preset: str, catalogue: str, output: str) -> None:
    with Path(catalogue).open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    encode_images, encode_texts = load_encoders(preset)
    distinct, indices = np.unique([row["text"] for row in rows], return_inverse=True)
    image = encode_in_batches(encode_images, [Path(row["image"]) for row in rows])
    text = encode_in_batches(encode_texts, distinct.tolist())
    np.savez(output, image=image, text=text[indices])


if __name__ == "__main__":
    main(*sys.argv[1:])
