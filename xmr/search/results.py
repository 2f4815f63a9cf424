"""Runs an encoded query, and writes its response."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

import numpy as np

from xmr.search.fusion import SearchSettings
from xmr.search.gallery import Gallery
from xmr.search.query import Query
from xmr.search.ranking import RankedItems, rank_tiers
from xmr.search.scoring import FusedScorer, ModalityScorer
from xmr.search.segment import Segment
from xmr.search.signals.base import QueryPart, SearchContext
from xmr.search.spaces import PROBABILITIES

QUERY_LABELS = 5

Response = dict[str, Any]


def run_query(
    query: Query,
    parts: Sequence[QueryPart],
    negative: QueryPart | None,
    mask: np.ndarray,
    context: SearchContext,
    settings: SearchSettings,
) -> Response:
    """`mask` holds the items that pass the query's filters."""
    gallery = context.gallery
    response: Response = {
        "results": [],
        "query_labels": _list_likely_labels(parts, context),
        "has_match": False,
    }
    if mask.any():
        scorer_type = FusedScorer if query.target == "all" else ModalityScorer
        scorer = scorer_type(query, parts, negative, context, settings)
        groups = gallery.get_field(query.group_by).group_codes if query.group_by else None
        ranked = _collect_tiers(query, rank_tiers(scorer, gallery, mask, groups), query.offset + query.k)
        response["has_match"] = bool(len(ranked.indexes) and ranked.relevances[0] >= scorer.threshold)
        page = ranked.take(slice(query.offset, query.offset + query.k))
        for index, score, relevance in zip(*(column.tolist() for column in page), strict=True):
            segment, position = gallery.locate_index(index)
            text_index = _find_best_text(segment, position, query, parts[-1], context)
            item = format_item(segment, position, text_index)
            response["results"].append({"id": item["id"], "score": score, "relevance": relevance} | item)
        if query.explain and len(page.indexes):
            contributions = scorer.explain_scores(page.indexes, page.scores)
            for number, result in enumerate(response["results"]):
                result["explanation"] = {
                    name: float(values[number]) for name, values in contributions.items()
                }
        if query.facets and query.min_relevance:
            relevant = _collect_tiers(query, rank_tiers(scorer, gallery, mask), gallery.size).indexes
            mask = np.bincount(relevant, minlength=gallery.size) > 0
    return response | count_facets(gallery, query.facets, mask)


def _collect_tiers(query: Query, tiers: Iterator[RankedItems], count: int) -> RankedItems:
    """At least `count` results if that many reach `min_relevance`."""
    collected: list[RankedItems] = []
    for tier in tiers:
        collected.append(tier.take(tier.relevances >= (query.min_relevance or 0)))
        count -= len(tier.indexes)
        if count <= 0 or len(collected[-1].indexes) < len(tier.indexes):
            break
    return RankedItems.concatenate(collected)


def count_facets(gallery: Gallery, names: Sequence[str], mask: np.ndarray) -> Response:
    return {"facets": {name: gallery.get_field(name).count_facet(mask) for name in names}} if names else {}


def _find_best_text(
    segment: Segment, position: int, query: Query, part: QueryPart, context: SearchContext
) -> int:
    """With `target` text, a result shows the text that matched. Otherwise it shows the item's first."""
    if query.target != "text":
        return 0
    start, end = segment.get_starts("text")[position : position + 2]
    space = context.choose_space(part.modality, "text")
    if end - start < 2 or space is None or len(segment.read_item(position).texts) != end - start:
        return 0
    return int((segment.vectors[f"text.{space}"][start:end] @ part.spaces[space]).argmax())


def _list_likely_labels(parts: Sequence[QueryPart], context: SearchContext) -> list[dict[str, Any]]:
    if PROBABILITIES not in parts[0].spaces:
        return []
    probabilities = np.mean([part.spaces[PROBABILITIES] for part in parts], axis=0)
    top = np.argsort(-probabilities, kind="stable")[:QUERY_LABELS].tolist()
    return [{"label": context.model.label_names[i], "probability": float(probabilities[i])} for i in top]


def format_item(segment: Segment, position: int, text_index: int = 0) -> dict[str, Any]:
    item = segment.read_item(position)
    return {
        "id": item.id,
        "text": item.texts[text_index] if item.texts else None,
        "labels": list(item.labels),
        "image_url": f"/items/{quote(item.id, safe='')}/image" if item.has_image else None,
        "metadata": json.loads(item.metadata),
    }
