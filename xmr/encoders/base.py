"""The interface of every encoder."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from xmr.core.errors import UserError
from xmr.encoders import images

# Arrays with one row per item, by the names of the model's inputs.
Inputs = dict[str, np.ndarray]
Network = Callable[[Inputs], np.ndarray]

MAX_DECODED_IMAGES = 32  # held in memory by `Encoder.encode_files`


@dataclass(frozen=True)
class Corpus:
    """The input of encoders that are fitted to a dataset. Pretrained encoders ignore it."""

    training_texts: Callable[[], Iterable[str]] = tuple
    benchmark: str | None = None


def _get_default_thread_count() -> int:
    if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(limit):
        return int(limit)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _has_gpu_driver() -> bool:
    return any(Path("/dev", driver).exists() for driver in ("nvidiactl", "kfd", "dxg"))


def _is_ray_worker_without_gpu() -> bool:
    """Ray leaves the node's GPUs visible to a task or actor that reserved none."""
    ray = sys.modules.get("ray")  # a Ray worker has imported it; other processes need not
    if ray is None or not ray.is_initialized():
        return False
    return ray.get_runtime_context().worker.mode == ray.WORKER_MODE and not ray.get_gpu_ids()


def _select_default_device() -> str:
    # Importing torch takes seconds, so the cheap checks come first.
    if not _has_gpu_driver() or _is_ray_worker_without_gpu():
        return "cpu"
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class ComputeSettings:
    """Where an encoder runs. Every setting approximates the same float32 vectors."""

    device: str = field(default_factory=_select_default_device)
    threads: int = field(default_factory=_get_default_thread_count)
    # Whether optimized backends may be used.
    allow_optimized: bool = field(
        default_factory=lambda: os.environ.get("XMR_ENCODER_PRECISION") != "float32"
    )


class EncodedFile(NamedTuple):
    """The vector and thumbnail of an image file, or the reason why it cannot be decoded."""

    vector: np.ndarray | None
    thumbnail: bytes | None
    error: str = ""


@dataclass(frozen=True)
class Encoder:
    """Converts decoded images or texts to vectors. Thread-safe."""

    dimension: int
    preprocess: Callable[[Any], Inputs]  # of one item, without the batch axis
    network: Network
    batch_size: int = 16
    precision: str = "float32"

    def encode(self, items: Sequence[Any]) -> np.ndarray:
        """Return [items, dimension] float32.

        A batch holds inputs of one shape. Nothing is padded, so no vector depends on the rest of its batch.
        """
        vectors = np.empty((len(items), self.dimension), dtype=np.float32)
        batches_by_shape: dict[tuple[Any, ...], dict[int, Inputs]] = {}

        def run_batch(batch: dict[int, Inputs]) -> None:
            vectors[list(batch)] = self.network(stack_inputs(list(batch.values())))

        for index, item in enumerate(items):
            inputs = self.preprocess(item)
            shape = tuple(array.shape for array in inputs.values())
            batches_by_shape.setdefault(shape, {})[index] = inputs
            if len(batches_by_shape[shape]) == self.batch_size:
                run_batch(batches_by_shape.pop(shape))
        for batch in batches_by_shape.values():
            run_batch(batch)
        return vectors

    def encode_files(self, contents: Iterable[bytes]) -> Iterator[EncodedFile]:
        """Decode and encode image files. Yields one result for each, in order, with bounded memory."""
        for batch in itertools.batched(map(_decode_or_explain, contents), MAX_DECODED_IMAGES):
            vectors = iter(self.encode([image for image in batch if not isinstance(image, str)]))
            for image in batch:
                if isinstance(image, str):
                    yield EncodedFile(None, None, image)
                else:
                    yield EncodedFile(next(vectors), images.create_thumbnail(image))


def stack_inputs(rows: Sequence[Inputs]) -> Inputs:
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def _decode_or_explain(content: bytes) -> Any:
    """The decoded image, or the error message."""
    try:
        return images.decode(content)
    except UserError as error:
        return str(error)
