"""Encodes batches of images or texts into the cache, in a Ray actor or in a thread of the command."""

from __future__ import annotations

import threading
from dataclasses import dataclass

import pyarrow as pa

from xmr.core.encoder_spec import EncoderSpec
from xmr.core.storage import Location
from xmr.data.feature_cache import write_entries
from xmr.encoders.base import Encoder
from xmr.encoders.features import EncoderRole, encode_entries, get_modality
from xmr.encoders.registry import load_encoder

WORKERS_PER_NODE = 8  # each may hold a model, so on a larger node each gets several threads


class WorkerDied(Exception):
    """A worker's process or node ended."""


@dataclass(frozen=True)
class EncodingConfig:
    specs: dict[EncoderRole, EncoderSpec]
    cache_directories: dict[EncoderRole, Location]


class BatchEncoder:
    """A batch is a table of `role`, `key` and `content`: a text, or the URI of an image."""

    def __init__(self, config: EncodingConfig, device: str | None = None, threads: int | None = None) -> None:
        self._config, self._device, self._threads = config, device, threads
        self._loaded: dict[EncoderRole, Encoder] = {}
        self._lock = threading.Lock()

    def __call__(self, batch: pa.Table) -> pa.Table:
        """Returns the `problem` of each key, which is empty if it has a vector."""
        role: EncoderRole = batch["role"][0].as_py()
        dimension = self._config.specs[role].dimension
        entries = encode_entries(
            role, batch["content"].to_pylist(), dimension, lambda: self._get_encoder(role)
        )
        write_entries(self._config.cache_directories[role], entries)
        errors = dict(zip(entries["key"].to_pylist(), entries["problem"].to_pylist(), strict=True))
        keys = batch["key"].to_pylist()
        return pa.table({"key": keys, "problem": [errors.get(key, "") for key in keys]})

    def _get_encoder(self, role: EncoderRole) -> Encoder:
        with self._lock:
            if role not in self._loaded:
                self._loaded.clear()  # batches arrive grouped by role, and a model is large
                spec = self._config.specs[role]
                self._loaded[role] = load_encoder(spec, get_modality(role), self._device, self._threads)
            return self._loaded[role]
