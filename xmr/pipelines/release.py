"""From a finished training to a registered version. Each step can be repeated after a failure."""

from __future__ import annotations

from typing import Any

from xmr import tracking
from xmr.core import workspace
from xmr.core.progress import print_status
from xmr.core.storage import Location
from xmr.data.dataset import Dataset
from xmr.methods.configs import Config
from xmr.model.bundle import MANIFEST, Bundle, write_bundle
from xmr.pipelines import search_fitting
from xmr.pipelines.champion import promote_if_better
from xmr.pipelines.provenance import Provenance
from xmr.pipelines.sync import sync_from_dataset
from xmr.pipelines.testing import evaluate_bundle, write_report
from xmr.training.result import TrainingResult


def release_model(
    name: str,
    dataset: Dataset,
    config: Config,
    result: TrainingResult,
    run: tracking.Run,
    queries: Location | None = None,
) -> dict[str, Any]:
    """`queries` is a file of judged queries or clicks, for fitting the search."""
    print_status("Fitting the search, testing, indexing and registering")
    bundle = _create_bundle(name, dataset, config, result, run, queries)
    run.log_epochs(result.history)
    run.log_metrics({"score": result.score, "best_epoch": result.best_epoch, "fit_seconds": result.seconds})
    evaluation = evaluate_bundle(bundle, dataset, run)
    sync = sync_from_dataset(name, dataset, tracking.find_champion(name))
    description = ", ".join(
        filter(None, (f"{config.method} on {dataset.manifest.name}", evaluation.description))
    )
    version = tracking.register_version(name, bundle.directory, run.id, description)
    run.rename(f"{version} {config.method}")
    is_champion, verdict = promote_if_better(version, queries)
    search_summary = Provenance.of(bundle).search_summary
    report = write_report(version, bundle, result, evaluation, run, notes=[*search_summary, verdict])
    return {
        "model": name,
        "version": version.version,
        "run_id": run.id,
        "seconds": {"fit": result.seconds},
        **evaluation.summary,
        "validation": {"score": result.score, "recall@10": result.recall, "best_epoch": result.best_epoch},
        "search_summary": search_summary,
        "champion": is_champion,
        "verdict": verdict,
        "sync": sync,
        "report": report and str(report),
    }


def _create_bundle(
    name: str,
    dataset: Dataset,
    config: Config,
    result: TrainingResult,
    run: tracking.Run,
    queries: Location | None,
) -> Bundle:
    directory = workspace.get_bundle_directory(name, run.id)
    if (directory / MANIFEST).exists():
        return Bundle.open(directory)
    search = search_fitting.fit_model_search(result.model, dataset, queries)
    run.log_params({"search": search_fitting.CONFIG.model_dump()})
    run.log_metrics({"search": {"judged_ndcg@10": search.judged_ndcg, "weights": search.weights}})
    provenance = Provenance(
        dataset=dataset.manifest.name,
        dataset_fingerprint=dataset.manifest.fingerprint,
        dataset_folder=dataset.directory.name,
        validated=result.score is not None,
        config=config.model_dump(mode="json"),
        judged_ndcg=search.judged_ndcg,
        search_summary=search_fitting.describe_search(search),
    )
    result.save_record(directory)
    return write_bundle(directory, search.model, search.encoders, provenance.model_dump())
