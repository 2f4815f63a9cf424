"""The mean of each loss term over an epoch, with a check for non-finite values."""

from __future__ import annotations

import torch
from torch import Tensor

from xmr.core.errors import RunError
from xmr.training import workers

CHECK_INTERVAL_STEPS = 100  # each check synchronizes the GPU and all workers


class LossLog:
    def __init__(self, epoch: int, pair_count: int, lr: float) -> None:
        self._epoch, self._pair_count, self._lr = epoch, pair_count, lr
        self._names: list[str] = []
        self._pending: list[Tensor] = []
        self._means: dict[str, float] = {}

    def add(self, terms: dict[str, Tensor], rows: int) -> None:
        self._names = list(terms)
        self._pending.append(torch.stack(list(terms.values())).detach() * (rows / self._pair_count))
        if len(self._pending) == CHECK_INTERVAL_STEPS:
            self.compute_means()

    def compute_means(self) -> dict[str, float]:
        if self._pending:
            steps = workers.all_reduce(torch.stack(self._pending)).cpu()
            self._pending = []
            # One non-finite term propagates to all others, so report the first such step.
            for finite in steps.isfinite().tolist():
                if non_finite := [name for name, ok in zip(self._names, finite, strict=True) if not ok]:
                    raise RunError(
                        f"The loss {', '.join(non_finite)} became non-finite in epoch {self._epoch + 1} "
                        f"with lr={self._lr}. Reduce it with --set lr=VALUE."
                    )
            for name, total in zip(self._names, steps.sum(dim=0).tolist(), strict=True):
                self._means[name] = self._means.get(name, 0) + total
        return self._means
