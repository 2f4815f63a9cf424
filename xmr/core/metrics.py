"""Retrieval metrics for a block of queries.

Each metric is the exact mean over every order of tied scores, so neither the file's order nor the
position of a query's partner can help (McSherry and Najork, ECIR 2008, extended here to AP@k and recall).
"""

from __future__ import annotations

import functools

import numpy as np
from scipy.special import gammaln


class SortedScores:
    """The gallery in order for each query. `scores` and `relevant` are [queries, gallery].

    Sorting values is many times faster than sorting indices, so each score becomes an integer key whose
    last bit says "not relevant". Scores that differ only in float32's last bit therefore tie.
    """

    def __init__(self, scores: np.ndarray, relevant: np.ndarray) -> None:
        keys = np.subtract(0, scores, dtype=np.float32).view(np.int32)  # unlike negation, gives no -0.0
        keys ^= (keys >> 31) & 0x7FFFFFFF  # now the integers sort as the floats do
        keys |= 1
        keys ^= relevant
        self._keys = keys
        self._sorted = np.sort(keys, axis=1)
        self._rows = np.arange(len(keys))

    def compute_average_precision(self, k: int | None = None) -> np.ndarray:
        """[queries] the mean precision at the hits in the top `k`, or 0 without a hit."""
        if k is None or k >= self._sorted.shape[1]:
            sums, hits = _sum_precisions(self._sorted)
            return sums / np.maximum(hits, 1)
        # The tie that holds rank k may run past it, so any number of its hits may fall inside.
        last = self._sorted[:, k - 1]
        start, tied_hits, size = (column[:, None] for column in _locate_tie(self._sorted, self._rows, last))
        sums, before = _sum_precisions(self._sorted[:, :k] | (np.arange(k) >= start))
        inside = np.arange(min(k, tied_hits.max()) + 1)
        sums = sums[:, None] + _sum_tie_precisions(start, k - start, inside, before[:, None], k)
        probabilities = _compute_hypergeometric_pmf(inside, tied_hits, size, k - start)
        return (probabilities * sums / np.maximum(before[:, None] + inside, 1)).sum(axis=1)

    def compute_dcg(self, gains: np.ndarray, k: int) -> np.ndarray:
        """[queries] the sum of gain / log2(rank + 1) over the top `k`."""
        k = min(k, gains.shape[1])
        rows, columns = _find_nonzero(self._keys <= self._sorted[:, k - 1 : k] | 1)
        start, _, size = _locate_tie(self._sorted, rows, self._keys[rows, columns])
        cumulative = np.concatenate([[0], np.cumsum(_compute_discounts(k))])
        discount = (cumulative[np.minimum(start + size, k)] - cumulative[start]) / size
        return np.bincount(rows, gains[rows, columns] * discount, len(gains))

    def compute_recall(self, partners: tuple[np.ndarray, ...], k: int) -> np.ndarray:
        """[queries] the probability of a partner in the top `k`. `partners` has (query, item) indices."""
        rows, levels = partners[0], self._keys[partners] | 1
        best = np.full(len(self._rows), np.iinfo(np.int32).max, dtype=np.int32)
        np.minimum.at(best, rows, levels)
        tied = np.bincount(rows, levels == best[rows], len(best))
        start, _, size = _locate_tie(self._sorted, self._rows, best)
        return 1 - _compute_hypergeometric_pmf(np.zeros_like(size), tied, size, np.clip(k - start, 0, size))


def compute_ideal_dcg(gains: np.ndarray, k: int) -> np.ndarray:
    """[queries] the DCG of the best order."""
    best = np.sort(gains, axis=1)[:, : -k - 1 : -1]
    return best @ _compute_discounts(best.shape[1])


def compute_random_average_precision(relevant_counts: np.ndarray, gallery_size: int) -> np.ndarray:
    """[queries] the expected AP of a uniformly random order, which is one tie of `gallery_size` ranks."""
    zeros = np.zeros(len(relevant_counts), dtype=int)
    sums = _sum_tie_precisions(zeros, zeros + gallery_size, relevant_counts, zeros, gallery_size)
    return sums / np.maximum(relevant_counts, 1)


def _compute_discounts(k: int) -> np.ndarray:
    return 1 / np.log2(np.arange(k) + 2)


def _find_nonzero(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.divmod(np.flatnonzero(mask), mask.shape[1])  # several times faster than np.nonzero


def _sum_precisions(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row of sorted keys, the sum of the precisions at its hits, and the number of hits."""
    width = keys.shape[1]
    hit = ~keys & 1
    found = np.cumsum(hit, axis=1, dtype=np.int32)
    hit *= found
    sums = (hit.astype(np.float32) @ (1 / np.arange(1, width + 1, dtype=np.float32))).astype(np.float64)
    # Sorting put the hits of each tie first. Where misses follow them, use the mean over all orders.
    rows, last_hits = _find_nonzero(keys[:, 1:] ^ keys[:, :-1] == 1)
    start, hits, size = _locate_tie(keys, rows, keys[rows, last_hits])
    before = found[rows, last_hits] - hits
    expected, first = (_sum_tie_precisions(start, span, hits, before, width) for span in (size, hits))
    return sums + np.bincount(rows, expected - first, len(keys)), found[:, -1]


def _sum_tie_precisions(
    start: np.ndarray, size: np.ndarray, hits: np.ndarray, before: np.ndarray, width: int
) -> np.ndarray:
    """The expected sum of precisions at `hits` hits shuffled among `size` ranks.

    `start` ranks come first and hold `before` hits. Given a hit at one rank of the tie, each earlier rank
    of the tie is a hit with probability (hits - 1) / (size - 1).
    """
    slope = (hits - 1) / np.maximum(size - 1, 1)
    reciprocal_ranks = (
        _compute_harmonic_numbers(width)[start + size] - _compute_harmonic_numbers(width)[start]
    )
    return hits / size * ((before + 1 - slope * (start + 1)) * reciprocal_ranks + slope * size)


@functools.lru_cache(maxsize=8)
def _compute_harmonic_numbers(count: int) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(1 / np.arange(1, count + 1))])


def _locate_tie(
    keys: np.ndarray, rows: np.ndarray, key: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where the tie that holds `key` starts in each of these rows of sorted keys, its hits and its size."""
    limits = (key.astype(np.int64) & ~1) + np.arange(3)[:, None]
    width = keys.shape[1]
    below = np.zeros(limits.shape, dtype=np.int64)
    for bit in reversed(range(width.bit_length())):  # NumPy cannot bisect many rows at once
        trial = np.minimum(below + (1 << bit), width)
        below = np.where(keys[rows, trial - 1] < limits, trial, below)
    return below[0], below[1] - below[0], below[2] - below[0]


def _compute_hypergeometric_pmf(
    drawn: np.ndarray, marked: np.ndarray, size: np.ndarray, draws: np.ndarray
) -> np.ndarray:
    """The hypergeometric probability. SciPy's own takes longer to import than most evaluations take."""

    def compute_log_binomial(n: np.ndarray, k: np.ndarray) -> np.ndarray:
        return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)  # -inf where k is out of range

    return np.exp(
        compute_log_binomial(marked, drawn)
        + compute_log_binomial(size - marked, draws - drawn)
        - compute_log_binomial(size, draws)
    )
