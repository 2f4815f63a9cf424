"""The top ten results of the best and the worst queries."""

from __future__ import annotations

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from xmr.core.metrics import SortedScores
from xmr.data.dataset import Dataset
from xmr.evaluation.report.figures import build_data_uri
from xmr.evaluation.report.sample import ReportSample

RESULT_COUNT = 10
QUERY_COUNT = 3  # of each kind
THUMBNAIL_SIZE = 144


@dataclass(frozen=True)
class ExampleResult:
    item: int  # a position in the sample
    text: int  # which of the item's texts scored best
    relevant: bool
    own: bool


@dataclass(frozen=True)
class ExampleQuery:
    item: int
    text: int  # which of the item's texts
    precision: float | None  # average precision; None without labels
    results: list[ExampleResult]


@dataclass(frozen=True)
class ItemCard:
    id: str
    labels: list[str]
    texts: list[str]
    image_uri: str | None  # a data URI


def select_example_queries(sample: ReportSample, direction: str) -> dict[str, list[ExampleQuery]]:
    """`direction` is "t2i", "i2t", or "i2i" for the papers' search among images by `embedding`."""
    pairs = sample.pairs
    owners = pairs.text_owners if direction == "t2i" else np.arange(len(pairs))
    if direction == "i2i":
        images = sample.vectors[0].spaces["embedding"]
        scores, relevant = images @ images.T, sample.compute_relevance("i2t")
        np.fill_diagonal(scores, -2)  # below every cosine: an image is not its own result
        np.fill_diagonal(relevant, False)
    else:
        scores, relevant = sample.compute_scores(direction), sample.compute_relevance(direction)
    precisions = SortedScores(scores, relevant).compute_average_precision()

    def build_query(row: int) -> ExampleQuery:
        owner = int(owners[row])
        top = np.argsort(-scores[row], kind="stable")[: min(RESULT_COUNT, len(pairs) - (direction == "i2i"))]
        texts = _find_best_texts(sample, row, top) if direction == "i2t" else [0] * len(top)
        results = [
            ExampleResult(int(item), text, bool(relevant[row, item]), bool(item == owner))
            for item, text in zip(top, texts, strict=True)
        ]
        text = row - int(pairs.text_starts[owner]) if direction == "t2i" else 0
        return ExampleQuery(owner, text, float(precisions[row]) if relevant[row].any() else None, results)

    judged = np.flatnonzero(relevant.any(axis=1))
    if not len(judged):
        return {"Some": [build_query(row) for row in range(min(QUERY_COUNT, len(scores)))]}
    # Among equals, the query with most to find is the better example: one with a single hit shows little.
    order = judged[
        np.lexsort((-relevant[judged].sum(axis=1).clip(0, RESULT_COUNT), -precisions[judged].round(3)))
    ]
    quarter = max(len(order) // 4, 1)
    ends = {"Best": order[:quarter], "Worst": order[quarter:][::-1][:quarter]}
    topics = (pairs.labels * pairs.labels.sum(axis=0)).argmax(axis=1)[owners]  # each one's commonest label
    return {
        name: [build_query(row) for row in _select_diverse_rows(rows, topics)] for name, rows in ends.items()
    }


def _select_diverse_rows(rows: np.ndarray, topics: np.ndarray) -> list[int]:
    """The first few rows, on different topics as far as there are any."""
    repeats = np.ones(len(rows), dtype=bool)
    repeats[np.unique(topics[rows], return_index=True)[1]] = False
    return list(rows[np.sort(np.argsort(repeats, kind="stable")[:QUERY_COUNT])].tolist())


def _find_best_texts(sample: ReportSample, image: int, items: np.ndarray) -> list[int]:
    ranker = sample.model.ranker
    [scores] = ranker.score(
        sample.searches["i2t"].compute_similarities(ranker.get_spaces(), np.array([image]))
    )
    by_item = np.split(scores, sample.pairs.text_starts[1:])
    return [int(by_item[item].argmax()) for item in items]


def read_cards(
    dataset: Dataset, sample: ReportSample, groups: Iterable[Mapping[str, Sequence[ExampleQuery]]]
) -> dict[int, ItemCard]:
    """What to show of each item that the galleries name, by its position in the sample."""
    queries = [query for group in groups for queries in group.values() for query in queries]
    shown = {query.item for query in queries} | {result.item for query in queries for result in query.results}
    indices_by_id = {str(sample.pairs.ids[item]): item for item in shown}
    ids, cards = pa.array(indices_by_id, pa.string()), {}
    for batch in dataset.iter_batches(["id", "labels", "text", "thumbnail"]):
        for row in batch.filter(pc.is_in(batch["id"], ids)).to_pylist():
            cards[indices_by_id[row["id"]]] = ItemCard(
                row["id"], row["labels"], row["text"], _encode_thumbnail(row["thumbnail"])
            )
        if len(cards) == len(indices_by_id):
            break
    return cards


def _encode_thumbnail(thumbnail: bytes | None) -> str | None:
    if not thumbnail:
        return None
    image, buffer = Image.open(io.BytesIO(thumbnail)), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    image.save(buffer, "JPEG", quality=72)
    return build_data_uri("image/jpeg", buffer.getvalue())
