"""The score of candidates for a whole query: against whole items, or against one modality."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from xmr.core.encoder_spec import Modality
from xmr.core.errors import UserError
from xmr.search.fusion import PartScorer, SearchSettings, apply_focus, compute_weighted_sum
from xmr.search.query import Query
from xmr.search.signals.base import FeatureColumns, QueryPart, Scorer, SearchContext
from xmr.search.signals.vectors import VectorScorer, list_rows, reduce_rows
from xmr.search.spaces import resolve_space

NEGATIVE_WEIGHT = 0.5


class QueryScorer:
    """What both kinds share: the relevance of results, by the mean over the query's parts."""

    oversampling = 1  # candidates from each signal, per result

    def __init__(self, parts: list[PartScorer], settings: SearchSettings, target: str) -> None:
        self.parts = parts
        self.calibrations = [settings.get_calibration(each.part.modality, target) for each in parts]
        self.threshold = float(np.mean([each.threshold for each in self.calibrations]))
        self.scorers: list[Scorer] = []  # those that propose candidates

    def score_items(self, indexes: np.ndarray) -> np.ndarray:
        """NaN for an item that cannot be a result."""
        raise NotImplementedError

    def explain_scores(self, indexes: np.ndarray, scores: np.ndarray) -> FeatureColumns:
        """The contribution of each signal. They add up to `scores`."""
        raise NotImplementedError

    def compute_relevance(self, indexes: np.ndarray) -> np.ndarray:
        pairs = zip(self.parts, self.calibrations, strict=True)
        each = [c.predict(part.compute_columns(indexes)) for part, c in pairs if part.scorers]
        return np.mean(each, axis=0) if each else np.zeros(len(indexes))


class FusedScorer(QueryScorer):
    """The mean of the parts' fused scores. An item loses for scoring above average for the negative text."""

    oversampling = 3  # an item can rank high by its sum, and by no single signal

    def __init__(
        self,
        query: Query,
        parts: Sequence[QueryPart],
        negative: QueryPart | None,
        context: SearchContext,
        settings: SearchSettings,
    ) -> None:
        super().__init__(
            [each for part in parts if (each := PartScorer(part, context)).scorers], settings, "all"
        )
        if not self.parts:
            raise UserError(f"This model cannot compare a query {parts[0].modality} with any item's content.")
        self.negative = negative and PartScorer(negative, context)
        self.scorers = [scorer for part in self.parts for scorer in part.scorers.values()]
        self.settings, self.focus = settings, query.focus

    def _get_weights(self, part: PartScorer) -> dict[str, float]:
        return apply_focus(self.settings.weights[part.part.modality], part.scorers, self.focus)

    def score_items(self, indexes: np.ndarray) -> np.ndarray:
        scores = [compute_weighted_sum(p.compute_columns(indexes), self._get_weights(p)) for p in self.parts]
        return np.asarray(sum(scores) / len(scores) + self._compute_penalty(indexes))

    def _compute_penalty(self, indexes: np.ndarray) -> np.ndarray | float:
        if not self.negative:
            return 0.0
        scores = compute_weighted_sum(self.negative.compute_columns(indexes), self.settings.weights["text"])
        return -NEGATIVE_WEIGHT * scores.clip(min=0)

    def explain_scores(self, indexes: np.ndarray, scores: np.ndarray) -> FeatureColumns:
        contributions: FeatureColumns = {}
        for part in self.parts:
            columns = part.compute_columns(indexes)
            for name, weight in self._get_weights(part).items():
                if name in columns:
                    signal = name.partition(".")[0]
                    contributions[signal] = contributions.get(signal, 0) + weight * columns[name] / len(
                        self.parts
                    )
        if self.negative:
            contributions["negative_text"] = np.asarray(self._compute_penalty(indexes))
        return contributions


class ModalityScorer(QueryScorer):
    """The model's own ranking of images or of texts, as `model.pair_metrics` evaluates it."""

    def __init__(
        self,
        query: Query,
        parts: Sequence[QueryPart],
        negative: QueryPart | None,
        context: SearchContext,
        settings: SearchSettings,
    ) -> None:
        assert query.target != "all"
        self.target: Modality = query.target
        super().__init__([PartScorer(part, context, (self.target,)) for part in parts], settings, self.target)
        self.gallery, self.ranker, self.focus = context.gallery, context.model.ranker, query.focus
        if not (context.model.text.tower or context.aligned) and any(
            p.modality != self.target for p in parts
        ):
            raise UserError("This model was trained on no pairs, so it cannot match images with texts.")
        self.vector_scorers: dict[str, VectorScorer] = {}
        for name in (query.ranking,) if query.ranking else self.ranker.get_spaces(query.focus):
            space = resolve_space(context.model, name)
            if space not in parts[0].spaces:
                raise UserError(f"This model has no {name!r} ranking. Train it with --set hash_bits=64.")
            vector = np.mean([part.spaces[space] for part in parts], axis=0)
            if negative and negative.spaces[space].shape == vector.shape:
                vector -= NEGATIVE_WEIGHT * negative.spaces[space]
            self.vector_scorers[name] = VectorScorer(f"{self.target}.{space}", vector)
        self.scorers = list(self.vector_scorers.values())

    def score_items(self, indexes: np.ndarray) -> np.ndarray:
        # The ranker sees the rows of all segments at once, since it needs the best `item` similarity.
        blocks: dict[str, list[np.ndarray]] = {name: [] for name in self.vector_scorers}
        layouts = []
        for segment, selected, positions in self.gallery.split_indexes(indexes):
            for name, scorer in self.vector_scorers.items():
                rows, counts = list_rows(segment, scorer.space, positions)
                blocks[name].append(scorer.score_rows(segment, rows))
            layouts.append((selected, counts, len(rows)))
        similarities = {name: np.concatenate(rows) for name, rows in blocks.items()}
        if len(similarities) == 1:
            [row_scores] = similarities.values()
        else:
            row_scores = self.ranker.score(similarities, self.focus)
        scores, start = np.empty(len(indexes), dtype=np.float32), 0
        for selected, counts, row_count in layouts:
            scores[selected] = reduce_rows(row_scores[start : start + row_count], counts)
            start += row_count
        return scores

    def explain_scores(self, indexes: np.ndarray, scores: np.ndarray) -> FeatureColumns:
        return {self.target: scores}
