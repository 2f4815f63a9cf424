"""What the deep hashing methods share: the pairwise likelihood of relaxed codes, and quantization."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from xmr.methods import losses
from xmr.methods.base import Batch, Method
from xmr.methods.configs import HashingConfig
from xmr.methods.statistics import TrainingStatistics


class HashingMethod(Method):
    """A relaxed code is a tower's output at unit norm. With `hash_bits`, its signs are the hash code."""

    def __init__(self, config: HashingConfig, statistics: TrainingStatistics) -> None:
        super().__init__(config, statistics)
        self.code_scale, self.final_quantization = config.code_scale, config.quantization
        self.is_offset_used = config.likelihood_offset
        self.weights |= {"pairwise": config.pairwise, "quantization": config.quantization}

    def start_epoch(self, progress: float) -> None:
        # At full weight from the start, quantization would freeze the signs of the random initial codes.
        self.weights["quantization"] = self.final_quantization * progress**2

    def compute_likelihood(self, batch: Batch, *pairs: tuple[Tensor, Tensor]) -> Tensor:
        """mean(softplus(h) - S * h), summed over `pairs` of codes, for h = code_scale * cosine / 2.

        S is 1 where two items share a label. `likelihood_offset` adds the logit of mean(S) to h. Without it,
        the codes spend dimensions on representing that constant.
        """
        all_labels = batch.all_gather(batch.labels)
        similar = (batch.labels @ all_labels.T > 0).float()
        offset = self.is_offset_used * (all_labels @ all_labels.T > 0).float().mean().logit(eps=0.01)
        mask = losses.get_pair_mask(batch.labels, all_labels)
        halves = ((a @ batch.all_gather(b).T).float() * (self.code_scale / 2) + offset for a, b in pairs)
        return torch.stack([((functional.softplus(h) - similar * h) * mask).mean() for h in halves]).sum()

    def compute_quantization(self, *codes: Tensor) -> dict[str, Tensor]:
        """mean |z - sign(z) / sqrt(bits)|^2, summed over `codes`. Empty without `hash_bits`."""
        if not self.code_bits:
            return {}
        gaps = torch.stack([rows - rows.detach().sign() / self.code_bits**0.5 for rows in codes])
        return {"quantization": gaps.square().sum(dim=(0, 2)).mean()}
