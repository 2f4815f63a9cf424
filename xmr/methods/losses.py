"""Loss terms that several methods share.

The workers' terms, weighted by their fractions of the rows, add up to the term of the global batch.
An unlabelled pair adds 0 to every term that needs labels.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

MAX_DENSE_LABELS = 256

Collective = Callable[[Tensor], Tensor]  # between workers: see `Batch`


def normalize_rows(rows: Tensor) -> Tensor:
    return functional.normalize(rows.float(), dim=1)


def get_label_mask(labels: Tensor) -> Tensor:
    """[rows] 1 where there is a label, else 0."""
    return labels.amax(dim=1)


def compute_distance(a: Tensor, b: Tensor) -> Tensor:
    """[rows] the Euclidean distance, with a zero gradient where it is zero."""
    return torch.linalg.vector_norm(a.float() - b, dim=1)


def compute_label_distance(predicted: Tensor, labels: Tensor) -> Tensor:
    """mean d(predicted, labels)"""
    return (compute_distance(predicted, labels) * get_label_mask(labels)).mean()


def compute_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Softmax cross-entropy in which an item's labels divide the target mass equally."""
    return functional.cross_entropy(logits.float(), labels / labels.sum(dim=1, keepdim=True).clamp(min=1))


def compute_binary_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Each label on its own, summed over the labels."""
    each = functional.binary_cross_entropy_with_logits(logits.float(), labels, reduction="none")
    return (each.sum(dim=1) * get_label_mask(labels)).mean()


def get_pair_mask(labels: Tensor, all_labels: Tensor) -> Tensor:
    """[rows, all rows] 1 where both items have a label, else 0."""
    return torch.outer(get_label_mask(labels), get_label_mask(all_labels))


def reverse_gradient(rows: Tensor, factor: float) -> Tensor:
    """The same values with the gradient times -`factor`, so one backward pass serves both adversaries."""
    return rows.detach() - factor * (rows - rows.detach())


def compute_modality_loss(logits: Tensor) -> Tensor:
    """A discriminator's cross-entropy, summed over both modalities. `logits` has images, then texts."""
    is_text = (torch.arange(len(logits), device=logits.device) >= len(logits) // 2).float()
    return 2 * functional.binary_cross_entropy_with_logits(logits.float().squeeze(1), is_text)


def compute_similarity_gap(image: Tensor, text: Tensor, labels: Tensor, all_average: Collective) -> Tensor:
    """DSCGCN's L4: the mean (cosine of two embeddings - cosine of their label sets) ** 2, summed over
    image-text, image-image and text-text pairs.

    With unit rows, each gap is the inner product of u = [a, -y] and z = [b, y]. So the mean squared gap
    is the inner product of the means of u u' and z z'. That needs no matrix of all pairs, and workers
    exchange those means in place of their rows.
    """
    mask = get_label_mask(labels)[:, None]
    if (
        labels.shape[1] > MAX_DENSE_LABELS
    ):  # the cost is quadratic in the labels: drop those absent from the batch
        labels = labels[:, all_average(labels.mean(dim=0)) > 0]
    sets = normalize_rows(labels)
    rows = torch.stack([torch.cat([normalize_rows(z), sets], dim=1) for z in (image, text)]) * mask
    signs = torch.cat([sets.new_ones(image.shape[1]), -sets.new_ones(sets.shape[1])])
    with torch.autocast(rows.device.type, enabled=False):  # the sum is a small difference of large terms
        images, texts = all_average(rows.mT @ (rows / len(labels)))
        return signs @ (images * (images + texts) + texts * texts) @ signs


def compute_pairwise_likelihood(
    image: Tensor, text: Tensor, labels: Tensor, all_gather: Collective
) -> Tensor:
    """The mean softplus(h) - s * h, for half the cosine h and the number of shared labels s, summed over
    the same three kinds of pair (DSCMR, ALGCN).
    """
    rows = torch.stack([normalize_rows(image), normalize_rows(text)], dim=1)
    columns, all_labels = all_gather(rows), all_gather(labels)
    shared = labels @ all_labels.T
    halves = ((rows[:, a] @ columns[:, b].T).float() / 2 for a, b in ((0, 1), (0, 0), (1, 1)))
    return (
        sum(functional.softplus(h) - shared * h for h in halves) * get_pair_mask(labels, all_labels)
    ).mean()
