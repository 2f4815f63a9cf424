"""A bag of words: counts over the training split's most common words. Named `words` or `words:SIZE`."""

from __future__ import annotations

import heapq
import re
import unicodedata
from collections import Counter

import numpy as np
import regex

from xmr.core.encoder_spec import EncoderSpec, Modality
from xmr.core.errors import UserError
from xmr.encoders.base import ComputeSettings, Corpus, Encoder, Inputs

BENCHMARK_SIZES = {"nuswide": 1000, "mirflickr": 1386, "coco": 2000}
DEFAULT_SIZE = 1000
# Chinese is written without spaces, so each character counts as a word.
WORD_PATTERN = regex.compile(r"\p{Han}|[^\W\p{Han}]+")


def split_words(text: str) -> list[str]:
    return list(WORD_PATTERN.findall(unicodedata.normalize("NFKC", text).casefold()))


def describe_encoder(name: str, modality: Modality, corpus: Corpus) -> EncoderSpec | None:
    if not (match := re.fullmatch(r"words(?::([1-9]\d*))?", name)):
        return None
    size = int(match[1] or BENCHMARK_SIZES.get(corpus.benchmark or "", DEFAULT_SIZE))
    counts = Counter(word for text in corpus.training_texts() for word in set(split_words(text)))
    if not counts:
        raise UserError("The training split has no words to build a bag of words from.")
    vocabulary = heapq.nsmallest(size, counts, key=lambda word: (-counts[word], word))
    return EncoderSpec(kind="words", dimension=len(vocabulary), options={"vocabulary": vocabulary})


def load_encoder(spec: EncoderSpec, modality: Modality, compute: ComputeSettings) -> Encoder:
    columns = {word: column for column, word in enumerate(spec.options["vocabulary"])}

    def count_words(text: str) -> Inputs:
        indices = np.array([columns[word] for word in split_words(text) if word in columns], dtype=np.int64)
        return {"counts": np.bincount(indices, minlength=spec.dimension)}

    return Encoder(spec.dimension, count_words, lambda inputs: inputs["counts"], batch_size=256)
