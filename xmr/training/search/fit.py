"""From encoded items and queries to a model's `SearchSettings`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xmr.core.encoder_spec import MODALITIES, EncoderPair, Modality
from xmr.model.model import Model
from xmr.search.fusion import PRIOR_WEIGHTS, Calibration, PartScorer, SearchSettings
from xmr.search.signals.base import FeatureColumns, QueryAdapter, SearchContext
from xmr.search.spaces import FEATURES
from xmr.training.search.adapter import AdapterFitter
from xmr.training.search.calibration import fit_calibration
from xmr.training.search.candidates import CandidateList, TrainingQuery
from xmr.training.search.data import SearchData
from xmr.training.search.listwise import fit_weights
from xmr.training.search.settings import SearchFitConfig

WORD_SIGNALS = ("keywords", "text", "retrieval")


@dataclass(frozen=True)
class SearchFit:
    model: Model  # with its `search`
    encoders: EncoderPair  # with the retrieval encoder only if it is used
    weights: dict[Modality, dict[str, float]]  # those that apply to these items
    judged_ndcg: float | None  # cross-validated, over the judged queries that have a relevant item
    judged_count: int
    generated_count: int


def fit_search(model: Model, data: SearchData, config: SearchFitConfig) -> SearchFit:
    context = data.create_context(model)
    fitters = {modality: _ModalityFitter(context, data, modality, config) for modality in MODALITIES}
    uses_retrieval = fitters["text"].choose_retrieval()
    weights, judged_scores = {}, []
    calibrations: dict[str, Calibration] = {}
    for modality, fitter in fitters.items():
        weights[modality], scores = fitter.fit_fusion()
        judged_scores += scores
        calibrations |= fitter.fit_calibrations(weights[modality])
    adapters = {m: f.adapter for m, f in fitters.items() if f.adapter and weights[m]["examples.score"]}
    settings = SearchSettings(weights=weights, calibrations=calibrations, adapters=adapters)
    return SearchFit(
        model.replace(search=settings.model_dump()),
        data.encoders if uses_retrieval else data.encoders.model_copy(update={"retrieval": None}),
        {m: {n: w for n, w in weights[m].items() if n in f.column_names} for m, f in fitters.items()},
        float(np.mean(judged_scores)) if judged_scores else None,
        len(judged_scores),
        sum(len(fitter.generated) for fitter in fitters.values()),
    )


class _ModalityFitter:
    """For queries of one modality."""

    def __init__(self, context: SearchContext, data: SearchData, modality: Modality, config: SearchFitConfig):
        self.context, self.modality, self.config = context, modality, config
        self.prior = PRIOR_WEIGHTS[modality]
        self.adapter: QueryAdapter | None = None
        self.judged = self._score_judged(data.build_queries(context.model, modality, "judged"))
        unrelated = data.build_queries(context.model, modality, "unrelated")
        self.unrelated = self._score_queries(unrelated, context)
        self.generated: list[CandidateList] = []
        self.without_keywords: list[CandidateList] = []
        self.without_words: list[CandidateList] = []
        for number, query in enumerate(data.build_queries(context.model, modality, "generated")):
            if not (columns := self._compute_columns(query, context)):
                continue
            self.generated.append(CandidateList.select(query, columns, self.prior, config.candidates))
            if unrelated and number % config.masking_period == 0:
                other = self._compute_columns(unrelated[number % len(unrelated)], context)
                self.without_keywords.append(self._mask_signals(query, columns, other, ("keywords",)))
                if "image" in columns:
                    self.without_words.append(self._mask_signals(query, columns, other, WORD_SIGNALS))

    def _mask_signals(
        self, query: TrainingQuery, columns: FeatureColumns, other: FeatureColumns, signals: Sequence[str]
    ) -> CandidateList:
        """A generated query has its item's own words, and a synonym or a translation does not. To stand
        for those, `signals` get the scores of an unrelated query, `other`.
        """
        masked = columns | {name: other[name] for name in other if name.partition(".")[0] in signals}
        return CandidateList.select(query, masked, self.prior, self.config.candidates)

    @property
    def column_names(self) -> set[str]:
        return {name for each in (*self.judged, *self.generated) for name in each.columns}

    def _compute_columns(self, query: TrainingQuery, context: SearchContext) -> FeatureColumns:
        return PartScorer(query.part, context).compute_columns(np.arange(context.gallery.size))

    def _score_queries(self, queries: Sequence[TrainingQuery], context: SearchContext) -> list[CandidateList]:
        return [
            CandidateList.select(query, columns, self.prior, self.config.candidates)
            for query in queries
            if (columns := self._compute_columns(query, context))
        ]

    def _score_judged(self, queries: Sequence[TrainingQuery]) -> list[CandidateList]:
        """Each query is scored by an adapter that was fitted without its fold."""
        space, segment = f"{self.modality}.{FEATURES}", self.context.gallery.views[0].segment
        answerable = [query for query in queries if len(query.relevant)]
        if len(answerable) < self.config.min_judged_queries or space not in segment.vectors:
            return self._score_queries(queries, self.context)
        fitter, folds = AdapterFitter(segment, space, self.config), self.config.folds
        lists = self._score_queries([query for query in queries if not len(query.relevant)], self.context)
        for fold in range(folds):
            adapter = fitter.fit([query for number, query in enumerate(answerable) if number % folds != fold])
            context = dataclasses.replace(self.context, adapters={self.modality: adapter})
            lists += self._score_queries(answerable[fold::folds], context)
        self.adapter = fitter.fit(answerable)
        return lists

    def choose_retrieval(self) -> bool:
        """Keeps the retrieval encoder's signal only if, alone, it ranks better than the text encoder's."""
        lists = [each for each in self.judged if each.ideal_dcg]
        lists = lists if len(lists) >= self.config.min_judged_queries else self.generated
        if "retrieval" in self.column_names and (
            sum(each.compute_ndcg({"retrieval": 1}) - each.compute_ndcg({"text": 1}) for each in lists) > 0
        ):
            return True
        for each in (
            *self.judged,
            *self.generated,
            *self.without_keywords,
            *self.without_words,
            *self.unrelated,
        ):
            each.columns.pop("retrieval", None)
            each.columns.pop("retrieval.raw", None)
        self.prior = self.prior | {"text": self.prior["text"] + self.prior["retrieval"], "retrieval": 0.0}
        return False

    def fit_fusion(self) -> tuple[dict[str, float], list[float]]:
        """The weights, and the cross-validated nDCG@10 of each judged query."""
        weights = self.prior
        if self.modality == "text":  # generated image queries are catalogue images, unlike users' photos
            generated = self.generated + self.without_words
            weights = fit_weights(generated, weights, self.config.generated_penalty * len(generated))
        lists = [each for each in self.judged if each.ideal_dcg]
        folds = self.config.folds

        def cross_validate(penalty: float) -> list[float]:
            scores = []
            for fold in range(min(folds, len(lists))):
                others = [each for number, each in enumerate(lists) if number % folds != fold]
                fitted = fit_weights(others, weights, penalty)
                scores += [each.compute_ndcg(fitted) for each in lists[fold::folds]]
            return scores

        scores = {penalty: cross_validate(penalty) for penalty in self.config.judged_penalties}
        penalty = max(scores, key=lambda penalty: sum(scores[penalty]))
        return fit_weights(lists, weights, penalty), scores[penalty]

    def fit_calibrations(self, weights: Mapping[str, float]) -> dict[str, Calibration]:
        is_judged = len(self.judged) >= self.config.min_judged_queries
        generated = [] if is_judged else self.generated + self.without_keywords + self.without_words
        lists = self.judged + generated + self.unrelated
        # The raw similarities of users' photos are lower than those among catalogue images.
        names = sorted(n for n in self.column_names if is_judged or self.unrelated or not n.endswith(".raw"))
        calibrations = {}
        for target in ("all", *MODALITIES):
            ranking: Mapping[str, float] = weights if target == "all" else {str(target): 1.0}
            signals = {name.partition(".")[0] for name, weight in ranking.items() if weight}
            inputs = [name for name in names if name.partition(".")[0] in signals]
            if inputs and (calibration := fit_calibration(lists, ranking, inputs, self.config)):
                calibrations[f"{self.modality}.{target}"] = calibration
        return calibrations
