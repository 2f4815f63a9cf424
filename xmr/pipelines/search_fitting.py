"""What a release does about search: it fits it, describes it, and compares it with the champion's."""

from __future__ import annotations

from xmr.core.storage import Location
from xmr.core.workspace import ModelVersion
from xmr.data.dataset import Dataset
from xmr.data.sources.judged_queries import read_judged_queries
from xmr.evaluation.judged import evaluate_queries
from xmr.model.bundle import Bundle
from xmr.model.model import Model
from xmr.pipelines.prepare import reencode
from xmr.pipelines.provenance import Provenance
from xmr.pipelines.search_data import build_search_data
from xmr.search.retriever import Retriever
from xmr.training.search.fit import SearchFit, fit_search
from xmr.training.search.settings import SearchFitConfig

CONFIG = SearchFitConfig()


def fit_model_search(model: Model, dataset: Dataset, queries: Location | None) -> SearchFit:
    return fit_search(model, build_search_data(dataset, queries, CONFIG), CONFIG)


def describe_search(fit: SearchFit) -> list[str]:
    """Lines for the command's summary and the report."""
    source = f"{fit.generated_count:,} queries generated from the items"
    if fit.judged_ndcg is not None:
        source = f"{fit.judged_count:,} judged queries: nDCG@10 {fit.judged_ndcg:.3f}, cross-validated"
    lines = [f"Search is fitted on {source}."]
    for modality, weights in fit.weights.items():
        shown = {name: weight for name, weight in weights.items() if not name.startswith("keywords.")}
        if "keywords.bm25" in weights:
            shown["keywords.bm25"] = weights["keywords.bm25"]
        if shown:
            lines.append(
                f"  {modality} query weights: " + ", ".join(f"{n} {w:.2f}" for n, w in shown.items())
            )
    return lines


def score_on_queries(version: ModelVersion, dataset: Dataset, queries: Location) -> float:
    """The nDCG@10 of an earlier version on judged queries, as comparable with a cross-validated one."""
    bundle = Bundle.open(version.bundle)
    if Provenance.of(bundle).judged_ndcg is None:
        return float(evaluate_queries(Retriever.open(version), read_judged_queries(queries))["ndcg@10"])
    # It may have been fitted on these very queries, so it is cross-validated again.
    encoded = reencode(dataset, bundle.manifest.encoders.model_copy(update={"retrieval": None}))
    return fit_model_search(bundle.model, encoded, queries).judged_ndcg or 0.0
