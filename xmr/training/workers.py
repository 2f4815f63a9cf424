"""Collective operations. Without a process group, each is the identity."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, distributed


def get_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def get_rank_slice(total: int) -> slice:
    """This worker's slice of `total` rows."""
    return slice(total * get_rank() // get_world_size(), total * (get_rank() + 1) // get_world_size())


def all_reduce(tensor: Tensor) -> Tensor:
    """The sum over workers, in place."""
    if get_world_size() > 1:
        distributed.all_reduce(tensor)
    return tensor


def all_average(mean: Tensor, total: int) -> Tensor:
    """The mean over all `total` rows, from the `mean` over this worker's slice.

    The backward pass needs no communication, provided that the loss term is the same on all workers.
    """
    if get_world_size() == 1:
        return mean
    rows = get_rank_slice(total)
    return all_reduce(mean.detach() * ((rows.stop - rows.start) / total)) + (mean - mean.detach())


def all_gather(rows: Tensor, total: int) -> Tensor:
    """All workers' slices of `total` rows. Each row's gradient returns to the worker that computed it."""
    return rows if get_world_size() == 1 else _AllGather.apply(rows, total)


class _AllGather(torch.autograd.Function):
    """A sum of zero-padded slices, since `distributed.all_gather` needs slices of equal size."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, total: int) -> Tensor:
        padded = rows.new_zeros(total, *rows.shape[1:])
        padded[get_rank_slice(total)] = rows
        return all_reduce(padded)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        gradient = all_reduce(gradient.clone(memory_format=torch.contiguous_format))
        return gradient[get_rank_slice(len(gradient))], None
