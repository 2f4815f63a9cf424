"""Overlaps the decoding of later batches with inference on earlier ones."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from xmr.encoders.base import EncodedFile, Network
from xmr.encoders.gpu.decoder_pool import DecoderPool

FILES_PER_REQUEST = 16
MAX_BATCH_BYTES = 128 << 20  # of compressed files
# While one thread waits for its vectors, the other queues the next batch's kernels.
INFERENCE_THREADS = 2


def run_pipeline(
    contents: Iterable[bytes],
    decoders: DecoderPool,
    network: Network,
    batch_size: int,
    allocate_pixels: Callable[[int], np.ndarray],
) -> Iterator[EncodedFile]:
    """Yield one result for each of `contents`, in order. A bounded number of batches is in flight."""

    def run_inference(requests: list[Future[list[EncodedFile]]], pixels: np.ndarray) -> list[EncodedFile]:
        results = [result for request in requests for result in request.result()]
        return [
            result if result.error else EncodedFile(vector, result.thumbnail)
            for result, vector in zip(results, network({"pixels": pixels}), strict=True)
        ]

    max_pending = (
        INFERENCE_THREADS + 1 + math.ceil(2 * decoders.process_count * FILES_PER_REQUEST / batch_size)
    )
    pending: collections.deque[Future[list[EncodedFile]]] = collections.deque()
    with ThreadPoolExecutor(INFERENCE_THREADS, "xmr-inference") as inference_threads:
        for batch in _split_batches(contents, batch_size):
            pixels = allocate_pixels(len(batch))
            requests = [
                decoders.submit(batch[start:][:FILES_PER_REQUEST], pixels[start:][:FILES_PER_REQUEST])
                for start in range(0, len(batch), FILES_PER_REQUEST)
            ]
            pending.append(inference_threads.submit(run_inference, requests, pixels))
            if len(pending) == max_pending:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def _split_batches(contents: Iterable[bytes], batch_size: int) -> Iterator[list[bytes]]:
    batch, byte_count = [], 0
    for content in contents:
        batch.append(content)
        byte_count += len(content)
        if len(batch) == batch_size or byte_count >= MAX_BATCH_BYTES:
            yield batch
            batch, byte_count = [], 0
    if batch:
        yield batch
