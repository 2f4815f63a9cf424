"""Tokenizers for transformers models, configured by the options of a spec."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from xmr.encoders.base import Inputs
from xmr.encoders.files import ModelFiles
from xmr.encoders.pretrained import silence_transformers

MAX_CHARACTERS_PER_TOKEN = 32  # a generous bound: characters beyond it would be tokenized only to be dropped


def clean_text(text: str, max_tokens: int) -> str:
    """Bound the length of `text`, and replace lone surrogates, which tokenizers reject."""
    return text[: max_tokens * MAX_CHARACTERS_PER_TOKEN].encode(errors="replace").decode()


def prepare_text(text: str, options: dict[str, Any]) -> str:
    """Return the string that the tokenizer gets."""
    text = options.get("prompt", "") + clean_text(text, options["max_tokens"])
    return text.lower() if options.get("lowercase") else text


def build_text_preprocess(files: ModelFiles, options: dict[str, Any]) -> Callable[[str], Inputs]:
    """With the option `tokenizer="library"`, transformers tokenizes. Otherwise it is not imported."""
    uses_library = options.get("tokenizer") == "library"
    tokenize = (_build_library_tokenizer if uses_library else _build_standalone_tokenizer)(files, options)
    return lambda text: {"input_ids": np.array(tokenize(prepare_text(text, options)) or [0], dtype=np.int64)}


def _build_standalone_tokenizer(files: ModelFiles, options: dict[str, Any]) -> Callable[[str], list[int]]:
    if (file := files.path / "tokenizer.json").exists():
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(file))
    else:
        tokenizer = _load_library_tokenizer(files).backend_tokenizer
    tokenizer.no_padding()
    tokenizer.enable_truncation(options["max_tokens"])
    if options["pad"]:
        token = files.read_config("tokenizer_config.json")["pad_token"]
        tokenizer.enable_padding(
            pad_id=tokenizer.token_to_id(token), pad_token=token, length=options["max_tokens"]
        )
    return lambda text: tokenizer.encode(text).ids


def _build_library_tokenizer(files: ModelFiles, options: dict[str, Any]) -> Callable[[str], list[int]]:
    tokenizer, lock = _load_library_tokenizer(files), threading.Lock()
    padding = "max_length" if options["pad"] else False

    def tokenize_text(text: str) -> list[int]:
        with lock:  # each call sets the tokenizer's truncation
            return list(
                tokenizer.encode(text, padding=padding, truncation=True, max_length=options["max_tokens"])
            )

    return tokenize_text


def _load_library_tokenizer(files: ModelFiles) -> Any:
    from transformers import AutoTokenizer

    silence_transformers()
    return AutoTokenizer.from_pretrained(files.path, trust_remote_code=False)
