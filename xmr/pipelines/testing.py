"""A model's metrics on held-out pairs, and its HTML report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xmr.core import workspace
from xmr.core.storage import Location
from xmr.core.workspace import ModelVersion
from xmr.data.dataset import Dataset
from xmr.data.pairs import Pairs
from xmr.model import pair_metrics
from xmr.model.bundle import Bundle
from xmr.model.model import Model
from xmr.pipelines.provenance import Provenance
from xmr.tracking import Run
from xmr.training.dataset_scan import hash_ids
from xmr.training.result import TrainingResult

MAX_TEST_ITEMS = 10_000  # every item searches all the others, so the time is quadratic
MAX_CONTROL_ITEMS = 50_000  # the control loads the training pairs in this process


@dataclass(frozen=True)
class EvaluationResult:
    dataset: Dataset
    pairs: Pairs | None  # None if the dataset has no held-out pairs
    gallery: Pairs | None
    summary: dict[str, Any]

    @property
    def description(self) -> str:
        """The main metric as a phrase, or "" without one."""
        value = self.summary["test"] and self.summary["test"]["default"]["map"]
        return "" if value is None else f"{self.summary['test_split']} mAP {value:.3f}"


def read_test_pairs(dataset: Dataset, split: str = "test") -> Pairs:
    """The pairs of `split`, or a deterministic sample of `MAX_TEST_ITEMS` of them."""
    sample: list[Pairs] = []
    for chunk in dataset.iter_pairs(split):
        pairs = Pairs.join([*sample, chunk])
        sample = [pairs.take(np.sort(np.argsort(hash_ids(pairs.ids))[:MAX_TEST_ITEMS]))]
    return sample[0] if sample else dataset.read(split)


def evaluate_bundle(
    bundle: Bundle, dataset: Dataset, run: Run, gallery_split: str = "test"
) -> EvaluationResult:
    """Evaluate on the test split, or on the validation split of a dataset that has no test items."""
    split = dataset.evaluation_split
    summary: dict[str, Any] = {"dataset": dataset.manifest.name, "test_split": split, "zero_shot": None}
    if not len(pairs := read_test_pairs(dataset, split)):
        return EvaluationResult(dataset, None, None, summary | {"test": None, "test_split": None})
    gallery = None if gallery_split == "test" else dataset.read(gallery_split)
    metrics = pair_metrics.evaluate_rankings(bundle.model, pairs, gallery)
    context = pair_metrics.describe_gallery(pairs, gallery)
    if dataset.manifest.encoders.aligned:
        model = Model.build_zero_shot(dataset.manifest.label_names)
        summary["zero_shot"] = pair_metrics.evaluate_ranking(model, pairs, "embedding", gallery)
    run.log_metrics({split: metrics | context | {"zero_shot": summary["zero_shot"]}})
    return EvaluationResult(dataset, pairs, gallery, summary | {"test": metrics, **context})


def write_report(
    version: ModelVersion,
    bundle: Bundle,
    fitted: TrainingResult,
    tested: EvaluationResult,
    run: Run,
    file: Location | None = None,
    notes: Sequence[str] = (),
) -> Location | None:
    """Write the HTML report to `file` or the workspace, and log it. Without pairs there is no report."""
    if tested.pairs is None:
        return None
    from xmr.evaluation.report.page import render_report  # Matplotlib and scikit-learn take a second

    provenance = Provenance.of(bundle)
    page = render_report(
        str(version),
        bundle.model,
        tested.dataset,
        tested.pairs,
        tested.summary["test"],
        gallery=tested.gallery,
        baselines={
            "untrained": _evaluate_control(provenance, tested) if fitted.history else None,
            "zero-shot": tested.summary["zero_shot"],
        },
        notes=notes,
        facts={
            "method": provenance.config["method"],
            "trained on": provenance.dataset,
            "run": version.run_id,
        },
        config=provenance.config,
        history=fitted.history,
        best_epoch=fitted.best_epoch,
        diagnostics=fitted.diagnostics,
    )
    name = f"{version.version}-{tested.dataset.manifest.name}{'-train' if tested.gallery else ''}.html"
    file = file or workspace.get_model_directory(version.name) / "reports" / name
    file.write_bytes(page.encode())
    run.log_file("report.html", page)
    return file


def _evaluate_control(provenance: Provenance, tested: EvaluationResult) -> pair_metrics.Metrics | None:
    """The `untrained` method on the model's own dataset, which shows what training the towers gained."""
    manifest = tested.dataset.manifest
    is_training_dataset = manifest.fingerprint == provenance.dataset_fingerprint
    if not tested.pairs or not is_training_dataset or manifest.pair_counts["train"] > MAX_CONTROL_ITEMS:
        return None
    from xmr.training.config import resolve_config
    from xmr.training.data import TrainingData
    from xmr.training.loop import fit

    config = resolve_config("untrained", "default", {}, manifest)
    model = fit(config, TrainingData.load(tested.dataset, config)).model
    return pair_metrics.evaluate_ranking(model, tested.pairs, "default", tested.gallery)
