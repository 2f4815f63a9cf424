"""Scores the towers on the validation items after each epoch. The work is split across workers."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from xmr.data.pairs import Pairs
from xmr.methods.base import Method
from xmr.methods.losses import normalize_rows
from xmr.model import pair_metrics
from xmr.model.model import BLOCK_ROWS, Vectors
from xmr.model.ranking import Ranker
from xmr.training import workers
from xmr.training.result import EpochMetrics


class EpochValidator:
    def __init__(self, pairs: Pairs, device: torch.device) -> None:
        self.pairs = pairs
        self.metric = pair_metrics.get_selection_metric(pairs.labels)
        self._features = [
            torch.tensor(rows[workers.get_rank_slice(len(rows))], device=device)
            for rows in (pairs.image, pairs.text)
        ]

    @torch.no_grad()
    def __call__(self, method: Method) -> EpochMetrics:
        """The selection metric of each ranking that training changes, and their mean as "val/score"."""
        method.eval()
        vectors = (
            self._project_features(method, 0, len(self.pairs.image)),
            self._project_features(method, 1, len(self.pairs.text)),
        )
        searches = pair_metrics.build_searches(self.pairs, vectors)
        record = {
            f"val/{ranking}": sum(self._compute_mean(search, ranking) for search in searches.values()) / 2
            for ranking in vectors[0].spaces
        }
        return record | {"val/score": sum(record.values()) / len(record)}

    def _compute_mean(self, search: pair_metrics.PairSearch, ranking: str) -> float:
        total = np.zeros(2)  # of the queries' values, and of the queries that have one
        for block in search.iterate_blocks(workers.get_rank(), workers.get_world_size()):
            values = block.compute_metrics(
                search.compute_scores(Ranker(), ranking, block.rows), [self.metric]
            )[self.metric]
            total += np.nansum(values), np.isfinite(values).sum()
        value, count = workers.all_reduce(torch.tensor(total, device=self._features[0].device)).tolist()
        return value / max(count, 1)

    def _project_features(self, method: Method, modality_index: int, total: int) -> Vectors:
        tower = (method.image, method.text)[modality_index]
        parts: dict[str, list[Tensor]] = {}
        for features in self._features[modality_index].split(BLOCK_ROWS):
            _, hidden, output = tower(features)
            parts.setdefault("embedding", []).append(normalize_rows(tower.apply_gate(output)))
            if method.heads:
                logits = method.heads[modality_index](hidden)
                parts.setdefault("labels", []).append(
                    logits.softmax(1) if method.exclusive else logits.sigmoid()
                )
        return Vectors(
            {name: workers.all_gather(torch.cat(rows), total).cpu().numpy() for name, rows in parts.items()}
        )
