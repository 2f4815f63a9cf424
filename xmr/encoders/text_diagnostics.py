"""Warnings about texts that an encoder cannot distinguish: unknown scripts, and truncation."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

from xmr.core.encoder_spec import EncoderSpec
from xmr.encoders.files import ModelFiles
from xmr.encoders.kinds import open_clip, sentence_transformers, words
from xmr.encoders.presets import SIGLIP2
from xmr.encoders.tokenization import prepare_text

MAX_SAMPLE_SIZE = 1000
MIN_UNKNOWN_FRACTION = 0.5  # of a text's characters, for it to count as unreadable
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def diagnose_texts(spec: EncoderSpec, texts: Sequence[str]) -> list[str]:
    """Return warnings about a sample of at most `MAX_SAMPLE_SIZE` of `texts`. torch is not imported.

    A model without a `tokenizer.json` is not checked.
    """
    is_sampled = len(texts) > MAX_SAMPLE_SIZE
    sample = random.Random(0).sample(texts, MAX_SAMPLE_SIZE) if is_sampled else texts
    total = f"{len(sample):,} {'sampled ' if is_sampled else ''}texts"
    if spec.kind == "words":
        vocabulary = set(spec.options["vocabulary"])
        count = sum(vocabulary.isdisjoint(words.split_words(text)) for text in sample)
        warning = (
            f"The text encoder cannot read {count:,} of {total}: they have no word of its vocabulary. "
            "Enlarge it with --text-encoder words:SIZE."
        )
        return [warning] if count else []
    if not sample or spec.kind == "ready":
        return []
    if spec.kind == "open_clip":
        files = ModelFiles.from_spec(spec, open_clip.LAYOUT)
        options = {"max_tokens": open_clip.get_context_length(files)}
    elif spec.kind == sentence_transformers.KIND:
        files, options = ModelFiles.from_spec(spec, sentence_transformers.LAYOUT), spec.options
    else:
        files, options = ModelFiles.from_spec(spec), spec.options
    if not (tokenizer_file := files.path / "tokenizer.json").exists():
        return []

    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    prepared_texts = [prepare_text(text, options) for text in sample]
    encodings = [tokenizer.encode(text, add_special_tokens=False) for text in prepared_texts]
    warnings = []

    unknown_id = tokenizer.token_to_id(_get_unknown_token(files, tokenizer))
    if count := sum(_is_unreadable(encoding, unknown_id) for encoding in encodings):
        alternatives = " or ".join(name for name in (SIGLIP2, MULTILINGUAL_ENCODER) if name != spec.model)
        warnings.append(
            f"The text encoder {spec.model} cannot read {count:,} of {total}: most of their characters are "
            f"not in its vocabulary. Use a multilingual one, with --text-encoder {alternatives}."
        )

    limit = options["max_tokens"] - tokenizer.num_special_tokens_to_add(False)
    truncated = [
        (text, tuple(encoding.ids[:limit]))
        for text, encoding in zip(sample, encodings, strict=True)
        if len(encoding) > limit
    ]
    if truncated:
        warning = (
            f"{len(truncated):,} of {total} are cut at the encoder's limit of {options['max_tokens']} tokens"
        )
        distinct_text_counts = Counter(prefix for _, prefix in set(truncated))
        if count := sum(distinct_text_counts[prefix] > 1 for _, prefix in truncated):
            warning += (
                f", and {count:,} of them have become the same as another text, so they get the same vector. "
                "Remove their common beginning, or put the distinguishing words first"
            )
        warnings.append(f"{warning}.")
    return warnings


def _get_unknown_token(files: ModelFiles, tokenizer: Any) -> str:
    # A Unigram model does not expose its unknown token.
    token = getattr(tokenizer.model, "unk_token", None)
    token = token or files.read_config("tokenizer_config.json").get("unk_token") or "<unk>"
    return str(token["content"] if isinstance(token, dict) else token)


def _is_unreadable(encoding: Any, unknown_id: int | None) -> bool:
    lengths = [end - start for start, end in encoding.offsets]
    pairs = zip(lengths, encoding.ids, strict=True)
    unknown_length = sum(length for length, token_id in pairs if token_id == unknown_id)
    return unknown_length > 0 and unknown_length >= MIN_UNKNOWN_FRACTION * sum(lengths)
