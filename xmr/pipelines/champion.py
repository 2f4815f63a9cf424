"""Promotion, and the rule by which `champion` moves by itself."""

from __future__ import annotations

import contextlib
import dataclasses

import numpy as np

from xmr import tracking
from xmr.core import locks
from xmr.core.errors import UserError
from xmr.core.progress import print_status
from xmr.core.storage import Location
from xmr.core.workspace import ModelVersion
from xmr.data.dataset import Dataset
from xmr.data.pairs import Pairs
from xmr.model import pair_metrics
from xmr.model.bundle import Bundle
from xmr.pipelines.indexing import update_index
from xmr.pipelines.provenance import Provenance

MIN_COMMON_FRACTION = 0.5  # of the smaller validation set


def promote_version(reference: str) -> ModelVersion:
    """`xmr promote`. The alias moves only once the version can serve the current items."""
    version = tracking.resolve_version(reference)
    with hold_champion_lock(version.name):
        update_index(version)
        return tracking.set_champion(str(version), "Promoted with `xmr promote`.")


def promote_if_better(version: ModelVersion, queries: Location | None = None) -> tuple[bool, str]:
    """Returns whether `version` is the champion now, and the reason. Judged `queries` decide, if given."""
    with hold_champion_lock(version.name):  # of two concurrent releases, the better must win
        champion = tracking.find_champion(version.name)
        if champion is None or champion == version:
            wins, reason = True, "it is the first" if champion is None else "it was promoted"
        elif queries:
            wins, reason = _compare_on_queries(version, champion, queries)
        else:
            wins, reason = _compare_versions(version, champion)
        if wins:
            update_index(version)
            verdict = f"{version} is the champion: {reason}."
            if champion != version:
                tracking.set_champion(str(version), verdict)
            return True, verdict
    verdict = f"{champion} stays the champion: {reason}."
    tracking.describe_version(version, verdict)
    try:
        update_index(champion or version)  # the release may have synced many items
    except UserError as error:
        print_status(f"Cannot update the index of {champion}: {error}")
    return False, f"{verdict} To change that: xmr promote {version}"


def hold_champion_lock(name: str) -> contextlib.AbstractContextManager[None]:
    return locks.hold_lock(f"champions/{name}")


def _compare_on_queries(
    challenger: ModelVersion, champion: ModelVersion, queries: Location
) -> tuple[bool, str]:
    """The challenger wins a tie, since its search has learned from the latest queries."""
    from xmr.pipelines.search_fitting import score_on_queries

    provenance = Provenance.of(Bundle.open(challenger.bundle))
    score, dataset = provenance.judged_ndcg or 0.0, provenance.open_dataset()
    assert dataset, "a release protects its dataset from prune"
    try:
        champion_score = score_on_queries(champion, dataset, queries)
    except UserError as error:
        return False, f"the two cannot be compared ({str(error).rstrip('.')})"
    reason = f"on the judged queries, {challenger} has nDCG@10 {score:.4f}, against {champion_score:.4f}"
    return score >= champion_score, reason


def _compare_versions(challenger: ModelVersion, champion: ModelVersion) -> tuple[bool, str]:
    from xmr.training.dataset_scan import read_validation_pairs

    try:
        new, old = Bundle.open(challenger.bundle), Bundle.open(champion.bundle)
        if Provenance.of(old).judged_ndcg is not None:
            raise UserError(f"{champion} has learned from judged queries, so train with --queries too")
        datasets = _open_validation_dataset(challenger, new), _open_validation_dataset(champion, old)
        new_pairs = read_validation_pairs(datasets[0])
        old_pairs = new_pairs if datasets[0] == datasets[1] else read_validation_pairs(datasets[1])
        new_pairs, old_pairs = _select_common_pairs(new_pairs, old_pairs)
    except UserError as error:
        return False, f"the two cannot be compared ({str(error).rstrip('.')})"
    score, recall = pair_metrics.compute_selection_score(new.model, new_pairs)
    champion_score, champion_recall = pair_metrics.compute_selection_score(old.model, old_pairs)
    metric = pair_metrics.get_selection_metric(new_pairs.labels)
    return score > champion_score and recall >= champion_recall, (
        f"on {len(new_pairs)} validation items, {challenger} has {metric} "
        f"{score:.4f} and recall@10 {recall:.3f}, against {champion_score:.4f} and {champion_recall:.3f}"
    )


def _open_validation_dataset(version: ModelVersion, bundle: Bundle) -> Dataset:
    """It holds the model's validation items, in the features of its own encoders."""
    provenance = Provenance.of(bundle)
    if not provenance.validated:
        raise UserError(f"{version} was trained with no validation items")
    if (dataset := provenance.open_dataset()) is None:
        raise UserError(f"the dataset of {version} is gone")
    return dataset


def _select_common_pairs(new: Pairs, old: Pairs) -> tuple[Pairs, Pairs]:
    """The items that both hold, with the same id and first text, judged by the newer labels."""
    _, new_indexes, old_indexes = np.intersect1d(new.ids, old.ids, return_indices=True)
    is_same = new.text_keys[new.text_starts[new_indexes]] == old.text_keys[old.text_starts[old_indexes]]
    if is_same.sum() < max(1, MIN_COMMON_FRACTION * min(len(new), len(old))):
        raise UserError(f"they have {is_same.sum()} validation items in common")
    new = new.take(new_indexes[is_same])
    return new, dataclasses.replace(old.take(old_indexes[is_same]), labels=new.labels)
