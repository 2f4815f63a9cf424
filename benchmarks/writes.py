"""Search and a replica's start after many single writes, against a fresh index of the same items."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.harness import Row
from benchmarks.search_models import train_on_features
from xmr.core import workspace
from xmr.data.collection.rows import CONTENT_SCHEMA, spool_rows
from xmr.data.collection.store import Collection
from xmr.data.collection.transaction import Change
from xmr.data.item import Item
from xmr.model.bundle import write_bundle
from xmr.search import index_store
from xmr.search.live_index import LiveIndex
from xmr.search.retriever import Retriever

WRITER_COUNT = 64
COMPACTION_INTERVAL_WRITES = 5000
QUERY_COUNT = 100
REPEAT_COUNT = 7


def measure_cpu_seconds(*functions: Callable[[], object]) -> list[float]:
    """Each function's minimum. They alternate, so that load on the machine affects all alike."""
    seconds = np.empty((REPEAT_COUNT, len(functions)))
    for repeat, index in np.ndindex(seconds.shape):
        start = time.process_time()
        functions[index]()
        seconds[repeat, index] = time.process_time() - start
    return list(seconds.min(axis=0))


def run(quick: bool) -> Iterator[Row]:
    item_count, write_count = (10_000, 5000) if quick else (20_000, 100_000)
    dataset, model = train_on_features("ucm", epochs=2)
    pairs = dataset.read("train")

    def make_item(item_number: int, seed: int) -> Item:
        """The mean of two real pairs."""
        rows = [seed % len(pairs), seed // len(pairs) % len(pairs)]
        image, text = pairs.image[rows].mean(axis=0), pairs.text[pairs.text_starts[rows]].mean(axis=0)
        return Item(id=str(item_number), image_features=[image.tolist()], text_features=[text.tolist()])

    def create_index(name: str, change: Change) -> LiveIndex:
        directory = workspace.get_bundle_directory(name, "benchmark")
        write_bundle(directory, model, dataset.manifest.encoders, {})
        collection = Collection(name)
        collection.write_head(collection.create_table())
        collection.write(change)
        return LiveIndex.open(workspace.ModelVersion(name, 1, "", directory))

    index = create_index("written", Change())
    for numbers in itertools.batched(range(item_count), 2000):
        index.put(make_item(number, number) for number in numbers)
    index.compact_if_needed()

    def write_item(number: int) -> None:
        """Of five writes, three replace an item, one adds an item, and one deletes an older one."""
        if number % 5 == 0:
            index.remove([str(number // 5)])
        else:
            is_new = number % 5 == 1
            offset = item_count if is_new else 1000 + number * 7919 % (item_count - 2000)
            index.put([make_item(number // 5 + offset, item_count + number)])

    start, first_version = time.process_time(), index.collection_version
    with ThreadPoolExecutor(WRITER_COUNT) as pool:
        for numbers in itertools.batched(range(write_count), COMPACTION_INTERVAL_WRITES):
            list(pool.map(write_item, numbers))
            index.compact_if_needed()
    yield Row(
        f"CPU time per write, of {write_count:,} from {WRITER_COUNT} threads",
        "ms",
        1000 * (time.process_time() - start) / write_count,
        lower_is_better=True,
        note=f"{index.collection_version - first_version:,} commits; includes compaction",
    )

    # The worst state that compaction leaves alone: just under its threshold, one commit per write.
    pending_count = int(index_store.MAX_CHANGED_FRACTION * len(index.gallery)) - 1
    start = time.process_time()
    for number in range(write_count, write_count + pending_count):
        write_item(number)
    milliseconds = 1000 * (time.process_time() - start) / pending_count
    yield Row("CPU time per write, from one thread", "ms", milliseconds, lower_is_better=True)
    assert not index.compact_if_needed()
    [seconds] = measure_cpu_seconds(lambda: [index.refresh() for _ in range(100)])
    yield Row("CPU time of a poll that finds no change", "ms", 10 * seconds, lower_is_better=True)

    rows = spool_rows(index.collection.read_snapshot().read_items(), CONTENT_SCHEMA)
    indexes = index, create_index("fresh", Change(rows))

    def search(retriever: Retriever) -> None:
        for features in pairs.text[:QUERY_COUNT]:
            retriever.search(features=features, modality="text")

    context = f"{len(rows):,} items after {write_count + pending_count:,} writes"
    searches = measure_cpu_seconds(*(lambda each=Retriever(i): search(each) for i in indexes))  # noqa: B008
    starts = measure_cpu_seconds(*(lambda each=i: Retriever.open(each.version).warm_up() for i in indexes))
    for name, (value, baseline), scale in (("search", searches, 1000 / QUERY_COUNT), ("start", starts, 1000)):
        yield Row(
            f"CPU time of a {name}, {context}",
            "ms",
            scale * value,
            scale * baseline,
            "a fresh index",
            lower_is_better=True,
            target=1 / 1.5,
        )
