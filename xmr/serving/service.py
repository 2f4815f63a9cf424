"""The operations behind the routes. Blocking work runs in threads, off the event loop."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from xmr.core.encoder_spec import Modality
from xmr.core.errors import NotFound, RunError, UserError
from xmr.data.item import MAX_IMAGES, MAX_METADATA_BYTES, MAX_TEXTS, Item
from xmr.encoders import images
from xmr.search.live_index import LiveIndex
from xmr.search.query import MAX_K, MAX_OFFSET, MAX_TEXT_CHARACTERS, Query, Selection
from xmr.search.retriever import Retriever
from xmr.serving.access import ApiKeys
from xmr.serving.admission import MAX_CONCURRENT_REQUESTS
from xmr.serving.batching import MAX_BATCH_SIZE, DynamicBatcher
from xmr.serving.live_model import LiveModel
from xmr.serving.metrics import ReplicaMetrics
from xmr.serving.parsing import decode_base64, ensure_list
from xmr.serving.schemas import MAX_EMBEDDING_INPUTS, EmbeddingsRequest, EmbeddingTexts, InfoResponse
from xmr.serving.uploads import MAX_BODY_BYTES

REFRESH_TIMEOUT_SECONDS = 1.0
HEALTH_CACHE_SECONDS = 2.0
HEALTH_TIMEOUT_SECONDS = 60.0
MAX_CONCURRENT_WRITES = 32  # the index commits concurrent writes together
LIMITS = {
    "body_bytes": MAX_BODY_BYTES,
    "pixels": images.MAX_PIXELS,
    "image_length": images.MAX_LENGTH,
    "text_characters": MAX_TEXT_CHARACTERS,
    "k": MAX_K,
    "offset": MAX_OFFSET,
    "embedding_inputs": MAX_EMBEDDING_INPUTS,
    "queued_requests": MAX_CONCURRENT_REQUESTS,
    "item_images": MAX_IMAGES,
    "item_texts": MAX_TEXTS,
    "metadata_bytes": MAX_METADATA_BYTES,
}


@dataclass(frozen=True)
class EmbeddingFunction:
    """Compares equal for requests that may share a batch."""

    retriever: Retriever
    modality: Modality
    space: str

    def __call__(self, groups: list[Sequence[Any]]) -> list[np.ndarray]:
        vectors = self.retriever.embed([one for group in groups for one in group], self.modality, self.space)
        return np.split(vectors, np.cumsum([len(group) for group in groups[:-1]], dtype=int))


def _refresh_indexes(retrievers: list[Retriever]) -> list[Retriever]:
    for retriever in set(retrievers):
        retriever.index.refresh()
    return retrievers


def _build_health_query(retriever: Retriever) -> Query:
    if retriever.encoders.has_encoder("text"):
        return Query(text="health check")
    return Query(features=[1.0] * retriever.encoders.specs.text.dimension, modality="text")


class SearchService:
    def __init__(
        self, model: LiveModel, keys: ApiKeys, metrics: ReplicaMetrics, replica_id: str = "only"
    ) -> None:
        self.model = model
        self.keys = keys
        self.metrics = metrics
        self._replica_id = replica_id
        # Separate queues, since an image takes far longer to encode than a text.
        self._batchers = {
            "text": DynamicBatcher(metrics.batch_size.observe, model.thread_count),
            "image": DynamicBatcher(metrics.batch_size.observe),
        }
        self._refresh_batcher = DynamicBatcher(max_batch_size=MAX_CONCURRENT_REQUESTS)
        # Bounds the images that are being decoded or await encoding. `images.decode` has a memory budget.
        self._image_slots = asyncio.Semaphore(MAX_BATCH_SIZE)
        self._decode_pool = ThreadPoolExecutor(MAX_BATCH_SIZE, "xmr-decode")
        self._write_pool = ThreadPoolExecutor(MAX_CONCURRENT_WRITES, "xmr-write")
        self._health_result: asyncio.Future[Any] | None = None
        self._health_expiry = 0.0
        metrics.add_gauge("xmr_model_version", "The served version.", lambda: model.index.version.version)
        metrics.add_gauge("xmr_items", "The item count.", lambda: len(model.index.gallery))
        metrics.add_gauge("xmr_problems", "The number of problems in /info.", lambda: len(model.problems))

    async def search(self, query: Query, image: bytes | None = None) -> dict[str, Any]:
        retriever = self.model.retriever if query.id is None else await self._get_refreshed_retriever()
        if image is None:
            response = await self._batchers["text"].submit(
                retriever.search_batch, retriever.validate_query(query)
            )
        else:
            async with self._image_slots:
                validated = retriever.validate_query(query, await self._decode_image(image))
                response = await self._batchers["image"].submit(retriever.search_batch, validated)
        return self._sign_results(response)

    async def _decode_image(self, content: bytes) -> Image.Image:
        return await asyncio.wrap_future(self._decode_pool.submit(images.decode, content))

    async def sample_items(self, selection: Selection) -> dict[str, Any]:
        return self._sign_results(await asyncio.to_thread(self.model.retriever.sample_items, selection))

    def _sign_results(self, response: dict[str, Any]) -> dict[str, Any]:
        for result in response["results"]:
            self._sign_image_url(result)
        return response

    def _sign_image_url(self, item: dict[str, Any]) -> dict[str, Any]:
        if self.keys.read_digest and item["image_url"]:
            item["image_url"] += f"?signature={self.keys.sign_item_id(item['id'])}"
        return item

    async def create_embeddings(self, request: EmbeddingsRequest) -> dict[str, Any]:
        retriever = self.model.retriever
        retriever.check_embedding(request.modality, request.space)
        function = EmbeddingFunction(retriever, request.modality, request.space)
        batcher = self._batchers[request.modality]
        vectors: list[np.ndarray] = []
        if request.modality == "text":
            texts = EmbeddingTexts(input=ensure_list(request.input)).input
            # In chunks, so that a long list does not delay searches.
            for start in range(0, len(texts), MAX_BATCH_SIZE):
                vectors.extend(await batcher.submit(function, texts[start : start + MAX_BATCH_SIZE]))
        else:
            for encoded in ensure_list(request.input):
                async with self._image_slots:
                    image = await self._decode_image(decode_base64(encoded))
                    vectors.extend(await batcher.submit(function, [image]))
        if request.dimensions not in (None, len(vectors[0])):
            raise UserError(f"These embeddings have {len(vectors[0])} dimensions, not {request.dimensions}.")
        rows = (
            base64.b64encode(row.astype("<f4").tobytes()).decode()
            if request.encoding_format == "base64"
            else row.tolist()
            for row in vectors
        )
        return {
            "object": "list",
            "data": [{"object": "embedding", "index": i, "embedding": row} for i, row in enumerate(rows)],
            "model": str(retriever.index.version),
            "usage": {"prompt_tokens": 0, "total_tokens": 0},
        }

    async def _get_refreshed_retriever(self) -> Retriever:
        """Refresh first, so that a request by id sees a write that another replica acknowledged."""
        retriever = self.model.retriever
        with contextlib.suppress(OSError, RunError):  # reads continue during a storage outage
            async with asyncio.timeout(REFRESH_TIMEOUT_SECONDS):  # TimeoutError is an OSError
                await self._refresh_batcher.submit(_refresh_indexes, retriever)
        return retriever

    async def get_item(self, item_id: str) -> dict[str, Any]:
        return self._sign_image_url((await self._get_refreshed_retriever()).get_item(item_id))

    async def get_thumbnail(self, item_id: str) -> bytes:
        try:
            return self.model.retriever.get_thumbnail(item_id)
        except NotFound:
            return (await self._get_refreshed_retriever()).get_thumbnail(item_id)

    async def put_item(self, item: Item) -> dict[str, Any]:
        return await self._write_item(item.id, lambda index: index.put([item]))

    async def delete_item(self, item_id: str) -> dict[str, Any]:
        return await self._write_item(item_id, lambda index: index.remove([item_id]))

    async def _write_item(self, item_id: str, write: Callable[[LiveIndex], object]) -> dict[str, Any]:
        await asyncio.wrap_future(self._write_pool.submit(self.model.apply_write, write))
        return {"id": item_id, "items": len(self.model.index.gallery)}

    async def check_health(self) -> None:
        """Search through the real queue. The result is cached briefly, since /health needs no key."""
        if self._health_result is None or (
            self._health_result.done() and time.monotonic() > self._health_expiry
        ):
            retriever = self.model.retriever
            validated = retriever.validate_query(_build_health_query(retriever))
            self._health_result = self._batchers["text"].submit(retriever.search_batch, validated)
            self._health_expiry = time.monotonic() + HEALTH_CACHE_SECONDS
        try:
            await asyncio.wait_for(asyncio.shield(self._health_result), HEALTH_TIMEOUT_SECONDS)
        except Exception as error:
            raise RunError(f"The health check's search failed with {type(error).__name__}.") from error

    def get_info(self) -> InfoResponse:
        retriever = self.model.retriever
        version = retriever.index.version
        return InfoResponse.model_validate(
            retriever.describe()
            | {
                "model": version.name,
                "version": version.version,
                "run_id": version.run_id,
                "reference": self.model.reference,
                "problems": self.model.problems,
                "replica": self._replica_id,
                "edits": retriever.index.collection_version,
                "limits": LIMITS,
            }
        )
