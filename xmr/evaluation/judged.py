"""Scores a model's search on judged queries, beside three baselines on the same items and encoders."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import stdtrit

from xmr.core.errors import UserError
from xmr.data.sources.judged_queries import JudgedQuery
from xmr.evaluation.query_encoding import encode_query_images, encode_query_texts
from xmr.model.model import Model
from xmr.search.ann import SERVED_DEPTH
from xmr.search.fusion import PartScorer
from xmr.search.query import Query
from xmr.search.ranking import find_candidates
from xmr.search.results import run_query
from xmr.search.retriever import Retriever
from xmr.search.signals.base import QueryPart, SearchContext
from xmr.training.search.candidates import compute_dcg

METRICS = ("ndcg@10", "recall@1", "recall@10", "mrr")
BASELINES = ("keyword", "zero_shot", "hybrid")


def evaluate_queries(retriever: Retriever, queries: Sequence[JudgedQuery]) -> dict[str, Any]:
    """Judgements of items that the collection lacks are left out, and counted."""
    context, store = retriever.create_context(), retriever.index.encoder.feature_store
    gallery = context.gallery
    queries, unknown_count = drop_unknown_ids(queries, gallery.__contains__)
    corrected = {query.text: retriever.correct_text(query.text, gallery) for query in queries}
    texts = list(dict.fromkeys(filter(None, (*corrected, *corrected.values()))))
    files = list(dict.fromkeys(query.image for query in queries if query.image))
    parts: dict[Any, QueryPart] = dict(
        zip(texts, encode_query_texts(store, texts).project(context.model), strict=True)
    )
    parts.update(zip(files, encode_query_images(store, files).project(context.model), strict=True))
    rankings: dict[str, list[list[str]]] = {name: [] for name in ("xmr", *BASELINES)}
    has_match = []
    for query in queries:
        own_parts = [parts[key] for key in (query.image, corrected[query.text]) if key]
        response = run_query(
            Query(k=SERVED_DEPTH), own_parts, None, gallery.alive, context, retriever.settings
        )
        rankings["xmr"].append([result["id"] for result in response["results"]])
        has_match.append(response["has_match"])
        for name, ids in _rank_baselines(
            [parts[key] for key in (query.image, query.text) if key], context
        ).items():
            rankings[name].append(ids)

    def summarize(selected: list[int]) -> dict[str, Any]:
        scores = {
            name: _summarize_scores(
                [score_ranking(ids[i], queries[i].gains) for i in selected if queries[i].gains]
            )
            for name, ids in rankings.items()
        }
        fractions = {
            name: float(np.mean(values))
            if (values := [has_match[i] for i in selected if bool(queries[i].gains) == expected])
            else None
            for name, expected in (("answerable", True), ("unanswerable", False))
        }
        return {"count": len(selected), **scores.pop("xmr"), "has_match": fractions, "baselines": scores}

    types = dict.fromkeys(query.type for query in queries if query.type)
    by_type = {
        name: summarize([i for i, query in enumerate(queries) if query.type == name]) for name in types
    }
    context_fields = {"gallery": len(gallery), "unknown_id_count": unknown_count, "by_query_type": by_type}
    return summarize(list(range(len(queries)))) | context_fields


def drop_unknown_ids(
    queries: Sequence[JudgedQuery], is_known: Callable[[str], bool]
) -> tuple[list[JudgedQuery], int]:
    """Also drops a query that loses all its relevant items, since it is not one that nothing matches."""
    unknown = {item_id for item_id in {i for query in queries for i in query.gains} if not is_known(item_id)}
    kept = [
        replace(query, gains={i: gain for i, gain in query.gains.items() if i not in unknown})
        for query in queries
        if not query.gains or query.gains.keys() - unknown
    ]
    if not any(query.gains for query in kept):
        raise UserError(f"No id in the queries file is an item's id. One of them is {min(unknown)!r}.")
    return kept, len(unknown)


def _rank_baselines(parts: list[QueryPart], context: SearchContext) -> dict[str, list[str]]:
    """BM25 without spelling correction; the sum of the pretrained encoders' cosines with an item's images
    and texts; and the sum of the z-scores of all these.
    """
    gallery = context.gallery
    untrained = SearchContext(gallery, Model.build_zero_shot([]), context.aligned)
    scorers = [PartScorer(part, untrained, ("image", "text", "keywords")) for part in parts]
    signals = [signal for scorer in scorers for signal in scorer.scorers.values()]
    if not signals:
        return {name: [] for name in BASELINES}
    indexes = find_candidates(signals, gallery, gallery.alive, 10 * SERVED_DEPTH)
    columns = [scorer.compute_columns(indexes) for scorer in scorers]
    bm25 = [each["keywords.bm25"] for each in columns if "keywords.bm25" in each]
    cosines = [each[name] for each in columns for name in ("image.raw", "text.raw") if name in each]
    zeros = np.zeros(len(indexes))
    scores = {
        "keyword": sum(bm25, zeros),
        "zero_shot": sum(cosines, zeros),
        "hybrid": sum(((each - each.mean()) / (each.std() or 1) for each in bm25 + cosines), zeros),
    }

    def list_top_ids(values: np.ndarray) -> list[str]:
        top = np.argsort(-values, kind="stable")[:SERVED_DEPTH]
        located = map(gallery.locate_index, indexes[top[values[top] != 0]])  # 0: no keyword matched
        return [segment.read_item(position).id for segment, position in located]

    return {name: list_top_ids(values) for name, values in scores.items()}


def score_ranking(ids: Sequence[str], gains: Mapping[str, float]) -> list[float]:
    """The values of `METRICS`. `recall@k` is whether any relevant item is in the top k."""
    found = np.array([gains.get(item_id, 0.0) for item_id in ids])
    first_rank = 1 + int(np.argmax(found > 0)) if found.any() else np.inf
    ndcg = compute_dcg(found) / compute_dcg(np.sort(list(gains.values()))[::-1])
    return [ndcg, float(first_rank <= 1), float(first_rank <= 10), 1 / first_rank]


def _summarize_scores(rows: list[list[float]]) -> dict[str, Any]:
    """Each metric's mean, and its 95% Student-t interval over the queries."""
    if not rows:
        return dict.fromkeys((*METRICS, "intervals"))
    means, margins = np.mean(rows, axis=0), np.ones(len(METRICS))
    if len(rows) > 1:
        margins = stdtrit(len(rows) - 1, 0.975) * np.std(rows, axis=0, ddof=1) / np.sqrt(len(rows))
    intervals = np.stack([means - margins, means + margins], axis=1).clip(0, 1).tolist()
    return dict(zip(METRICS, means.tolist(), strict=True)) | {
        "intervals": dict(zip(METRICS, intervals, strict=True))
    }
