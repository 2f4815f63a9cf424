"""`xmr evaluate`: a registered model on a dataset's test pairs, and on judged queries."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING, Any, Literal

from xmr.core import environment, locks
from xmr.core.errors import NotFound, UserError
from xmr.core.storage import Location
from xmr.data.dataset import Dataset
from xmr.data.sources.judged_queries import read_judged_queries

if TYPE_CHECKING:
    from xmr.core.workspace import ModelVersion


def evaluate_model(
    model: str,
    dataset: str | None = None,
    *,
    gallery: Literal["test", "train"] = "test",
    report: str | os.PathLike[str] | None = None,
    queries: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Returns what `xmr evaluate --json` prints. `dataset` defaults to the training dataset."""
    environment.configure()
    if gallery not in ("test", "train"):
        raise UserError(f"gallery={gallery!r} is invalid: it must be 'test' or 'train'.")
    start_time = time.monotonic()
    judged = read_judged_queries(Location.of(queries)) if queries else []
    from xmr import tracking
    from xmr.evaluation.judged import evaluate_queries
    from xmr.search.retriever import Retriever

    version = tracking.resolve_version(model)
    scores = evaluate_queries(Retriever.open(version), judged) if judged else None
    result = _evaluate_pairs(version, dataset, gallery, Location.of(report) if report else None, scores)
    result["seconds"]["total"] = time.monotonic() - start_time
    return result | ({"queries": scores} if scores else {})


def _evaluate_pairs(
    version: ModelVersion,
    name: str | None,
    gallery: str,
    report: Location | None,
    scores: dict[str, Any] | None,
) -> dict[str, Any]:
    """`scores` are those of the judged queries, to log in the same run."""
    from xmr import tracking
    from xmr.model.bundle import Bundle
    from xmr.pipelines.prepare import reencode
    from xmr.pipelines.provenance import Provenance
    from xmr.pipelines.resumable_run import record_run_status
    from xmr.pipelines.testing import evaluate_bundle, write_report
    from xmr.training.result import TrainingResult

    bundle = Bundle.open(version.bundle)
    provenance, training = Provenance.of(bundle), TrainingResult.load(bundle.directory, bundle.model)
    result = {"model": version.name, "version": version.version, "seconds": {"fit": training.seconds}}
    with locks.protect_from_prune(name or provenance.dataset):
        dataset = Dataset.open(name) if name else provenance.open_dataset()
        if dataset is None and scores:
            return result | {"run_id": None, "dataset": provenance.dataset, "test": None, "report": None}
        if dataset is None:
            raise NotFound(
                f"The dataset that {version} was trained on is gone. Name another after the model."
            )
        splits = sorted({dataset.evaluation_split, *([] if gallery == "test" else [gallery])})
        dataset.require(*([] if scores else splits))
        dataset = reencode(dataset, bundle.manifest.encoders.model_copy(update={"retrieval": None}), splits)
        with record_run_status(
            run := tracking.Run.start(f"evaluate {version}", dataset.manifest, "evaluate")
        ):
            run.log_params({"model": str(version), "gallery": gallery})
            if scores:  # query types are users' text, which MLflow may refuse in a metric's name
                run.log_metrics({"queries": {k: v for k, v in scores.items() if k != "by_query_type"}})
            evaluation = evaluate_bundle(bundle, dataset, run, gallery)
            file = write_report(version, bundle, training, evaluation, run, report, provenance.search_summary)
    return result | {"run_id": run.id, **evaluation.summary, "report": file and str(file)}
