"""Fills the feature cache with what it lacks: in threads for small amounts, and otherwise on Ray."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from xmr.core import environment, progress
from xmr.core.encoder_spec import EncoderPair
from xmr.core.errors import RunError
from xmr.data.feature_cache import compute_text_key
from xmr.encoders.base import ComputeSettings
from xmr.encoders.features import IMAGE_CHANGED, EncoderRole, FeatureStore, get_encoder_specs
from xmr.pipelines.prepare.worker import WORKERS_PER_NODE, BatchEncoder, EncodingConfig, WorkerDied

MAX_LOCAL_IMAGES = 1000  # up to this much work, starting a local Ray would take a large part of the time
TEXTS_PER_IMAGE = 4  # of equal cost
# Small batches lose little in a kill and keep all workers busy; large ones make fewer files.
BATCH_SIZE_RANGE = (32, 256)
TARGET_BATCH_COUNT = 200

# Yields a result for each batch, in any order.
BatchRunner = Callable[[EncodingConfig, list[pa.Table]], Iterator[pa.Table]]
MissingInputs = dict[EncoderRole, dict[str, str]]  # a text or an image URI by key
ErrorCallback = Callable[[dict[str, str]], None]


def fill_feature_cache(
    encoders: EncoderPair | FeatureStore,
    images: Iterable[tuple[str, str]],
    texts: Iterable[str],
    on_errors: ErrorCallback = lambda _: None,
) -> dict[str, str]:
    """Encode the uncached ones of `images` (key and URI) and `texts`. Returns the failures' causes by key.

    A `FeatureStore` in place of `encoders` counts them in its `encoded_count`. `on_errors` receives the
    failures as they become known, and may raise to end the run.
    """
    store = encoders if isinstance(encoders, FeatureStore) else FeatureStore(encoders)
    missing: MissingInputs = {role: {} for role in store.caches}
    cached_errors: dict[str, str] = {}
    for cache in store.caches.values():
        cache.refresh()
        cached_errors |= cache.get_errors()
    errors = {}
    text_inputs = ((compute_text_key(text), text) for text in texts)
    for is_image, inputs in ((True, images), (False, text_inputs)):
        caches = {role: cache for role, cache in store.caches.items() if (role == "image") == is_image}
        for key, content in inputs:
            if key in cached_errors:
                errors[key] = cached_errors[key]
            for role, cache in caches.items():
                if key not in cache:
                    missing[role][key] = content
    on_errors(errors)
    if any(missing.values()):
        remaining = _encode_missing(store, missing, on_errors)
        for role, cache in store.caches.items():
            errors |= {key: cause for key, cause in cache.get_errors().items() if key in missing[role]}
            errors |= dict.fromkeys(remaining[role], IMAGE_CHANGED)
            store.encoded_count += len(missing[role]) - len(remaining[role])
    return errors


def _encode_missing(store: FeatureStore, missing: MissingInputs, on_errors: ErrorCallback) -> MissingInputs:
    """Returns the inputs that still have no entry."""
    total = remaining_count = sum(map(len, missing.values()))
    image_count = len(missing["image"])
    directories = {role: cache.directory for role, cache in store.caches.items()}
    config = EncodingConfig(get_encoder_specs(store.encoders), directories)
    title = f"Encoding {image_count:,} images and {total - image_count:,} texts"
    with (
        progress.show_progress(title, total) as update,
        _open_runner(image_count + (total - image_count) / TEXTS_PER_IMAGE) as run_batches,
    ):
        has_stalled = False
        while remaining_count:
            done_count, failure = total - remaining_count, None
            try:
                for result in run_batches(config, list(_build_batches(missing))):
                    update(done_count := done_count + len(result))
                    on_errors({row["key"]: row["problem"] for row in result.to_pylist() if row["problem"]})
            except WorkerDied as error:  # as when a node is lost: a new pool takes the remaining inputs
                failure = error
            for cache in store.caches.values():
                cache.refresh()
            missing = {
                role: {key: content for key, content in missing[role].items() if key not in cache}
                for role, cache in store.caches.items()
            }
            if failure is None:
                break
            previous_count, remaining_count = remaining_count, sum(map(len, missing.values()))
            if has_stalled and remaining_count == previous_count:
                raise RunError(
                    f"An encoding worker keeps dying, perhaps for lack of memory: {failure}\n"
                    "What was encoded is kept, so the same command continues."
                ) from failure
            has_stalled = remaining_count == previous_count
    return missing


def _build_batches(missing: MissingInputs) -> Iterator[pa.Table]:
    min_size, max_size = BATCH_SIZE_RANGE
    for role, inputs in missing.items():
        size = min(max(len(inputs) // TARGET_BATCH_COUNT // min_size * min_size, min_size), max_size)
        for batch in itertools.batched(inputs.items(), size if role == "image" else size * TEXTS_PER_IMAGE):
            keys, contents = zip(*batch, strict=True)
            yield pa.table({"role": [role] * len(batch), "key": keys, "content": contents})


def _open_runner(image_count: float) -> contextlib.AbstractContextManager[BatchRunner]:
    if image_count <= MAX_LOCAL_IMAGES and environment.uses_local_ray():
        return _open_thread_pool()
    from xmr.pipelines.prepare.pool import open_actor_pool  # importing Ray takes a second

    return open_actor_pool()


@contextlib.contextmanager
def _open_thread_pool() -> Iterator[BatchRunner]:
    core_count = ComputeSettings("cpu").threads
    worker_count = min(core_count, WORKERS_PER_NODE)
    pool = ThreadPoolExecutor(worker_count)
    try:
        yield lambda config, batches: pool.map(
            BatchEncoder(config, threads=core_count // worker_count), batches
        )
    finally:
        pool.shutdown(cancel_futures=True)
