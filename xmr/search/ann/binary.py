"""Exact Hamming search among hash codes."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import faiss
import numpy as np

from xmr.search.ann.common import BLOCK_ROWS, AnnSettings, limit_threads, untyped_faiss


@dataclass(frozen=True)
class BinaryIndex:
    codes: faiss.IndexBinary
    settings: AnnSettings

    @classmethod
    def build(cls, vectors: np.ndarray) -> BinaryIndex:
        """The sign of each value in `vectors` is one bit."""
        codes = untyped_faiss.IndexBinaryFlat(8 * -(-vectors.shape[1] // 8))
        for start in range(0, len(vectors), BLOCK_ROWS):
            codes.add(np.packbits(vectors[start : start + BLOCK_ROWS] > 0, axis=1))
        return cls(codes, AnnSettings(kind="binary", recall=1))

    def save(self, stem: Path) -> None:
        faiss.write_index_binary(self.codes, f"{stem}.faiss")

    @classmethod
    def load(cls, stem: Path, settings: AnnSettings) -> BinaryIndex:
        return cls(faiss.read_index_binary(f"{stem}.faiss"), settings)

    def find_candidates(self, query: np.ndarray, k: int, allowed: np.ndarray | None) -> np.ndarray:
        selector = None if allowed is None else untyped_faiss.IDSelectorBitmap(allowed)
        parameters = untyped_faiss.SearchParameters(sel=selector)
        with limit_threads(1):
            _, [rows] = untyped_faiss.IndexBinary.search(
                self.codes, np.packbits(query[None] > 0, axis=1), k, params=parameters
            )
        return np.asarray(rows[rows >= 0])
