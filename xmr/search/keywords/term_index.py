"""Term frequencies of one segment's items. IDF is applied at query time, over all live items."""

from __future__ import annotations

import bisect
import functools
import json
import sys
from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from xmr.data.fields import flatten_fields
from xmr.search.keywords import tokens

MAX_WORD_CHARACTERS = 40  # longer words are not offered as spelling corrections


@dataclass(frozen=True, eq=False)
class TermIndex:
    terms: np.ndarray  # [terms] int64, sorted hashes of words, bigrams, codes and ids
    starts: np.ndarray  # [terms + 1] where each term's postings begin
    items: np.ndarray  # [postings] int32, ascending within a term
    frequencies: np.ndarray  # [postings] uint16
    lengths: np.ndarray  # [items] float32, in words
    vocabulary: np.ndarray  # uint8: the sorted distinct words in UTF-8, separated by spaces

    @classmethod
    def build(cls, items: pa.Table) -> TermIndex:
        """Indexes the texts, labels, fields and id of each row."""
        hashes, counts, lengths, vocabulary = array("q"), [], [], set()
        for batch in items.select(["id", "texts", "labels", "metadata"]).to_batches(4096):
            for item in batch.to_pylist():
                start, length = len(hashes), 0
                for text in _list_strings(item):
                    words = tokens.split_words(text)
                    hashes.extend([*map(tokens.hash_word, words), *tokens.hash_bigrams(words)])
                    hashes.extend(map(tokens.hash_code, tokens.find_codes(text)))
                    vocabulary.update(words)
                    length += len(words)
                hashes.append(tokens.hash_id(item["id"]))
                counts.append(len(hashes) - start)
                lengths.append(length)
        words = sorted(word for word in vocabulary if len(word) <= MAX_WORD_CHARACTERS and word[0].isalpha())
        owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        return cls(
            *_invert(np.array(hashes, dtype=np.int64), owners),
            lengths=np.array(lengths, dtype=np.float32),
            vocabulary=np.frombuffer(" ".join(words).encode(), dtype=np.uint8),
        )

    @functools.cached_property
    def words(self) -> list[str]:
        return self.vocabulary.tobytes().decode().split()

    def find_completions(self, prefix: str) -> list[str]:
        start, end = (bisect.bisect_right(self.words, key) for key in (prefix, prefix + chr(sys.maxunicode)))
        return self.words[start:end]

    def get_postings(self, term: int) -> tuple[np.ndarray, np.ndarray]:
        """The items that have `term`, and how often each has it."""
        index = int(self.terms.searchsorted(term))
        found = index < len(self.terms) and self.terms[index] == term
        span = slice(self.starts[index], self.starts[index + 1]) if found else slice(0)
        return self.items[span], self.frequencies[span]

    def get_frequencies(self, term: int, positions: np.ndarray) -> np.ndarray:
        """[positions] float32"""
        items, frequencies = self.get_postings(term)
        if not len(items):
            return np.zeros(len(positions), dtype=np.float32)
        if 8 * len(positions) > len(self.lengths):  # scattering beats a binary search per position
            dense = np.zeros(len(self.lengths), dtype=np.float32)
            dense[items] = frequencies
            return dense[positions]
        nearest = items.searchsorted(positions.astype(np.int32)).clip(max=len(items) - 1)
        return (frequencies[nearest] * (items[nearest] == positions)).astype(np.float32)


def _list_strings(item: dict[str, Any]) -> list[str]:
    fields = flatten_fields(json.loads(item["metadata"]))
    # With several label columns, a label is `column:value`, and every item would match the column's name.
    labels = [label.partition(":")[2] or label for label in item["labels"]]
    values = [str(value) for _, value in fields if not isinstance(value, bool)]
    return [*item["texts"], *labels, *values]


def _invert(hashes: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    order = np.argsort(hashes, kind="stable")
    hashes, owners = hashes[order], owners[order]
    is_first = np.ones(len(hashes), dtype=bool)
    is_first[1:] = (hashes[1:] != hashes[:-1]) | (owners[1:] != owners[:-1])
    firsts = np.flatnonzero(is_first)
    frequencies = np.diff(firsts, append=len(hashes)).clip(max=2**16 - 1).astype(np.uint16)
    terms, starts = np.unique(hashes[firsts], return_index=True)
    return terms, np.append(starts, len(firsts)), owners[firsts], frequencies
