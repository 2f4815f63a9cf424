"""BM25 over an item's texts, labels and fields, and the fractions of the query's terms that it has."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from xmr.search.gallery import Gallery
from xmr.search.keywords import tokens
from xmr.search.keywords.term_index import MAX_WORD_CHARACTERS
from xmr.search.segment import Segment
from xmr.search.signals.base import FeatureColumns, QueryPart, Scorer, SearchContext, select_top

K1 = 1.2
B = 0.75
MAX_QUERY_WORDS = 64
MIN_PREFIX_CHARACTERS = 4
MAX_COMPLETIONS = 4  # of one word, the shortest first
STOP_WORDS = frozenset(("a", "an", "and", "by", "for", "of", "on", "the", "to", "with"))


class KeywordScorer:
    def __init__(self, text: str, gallery: Gallery) -> None:
        self.gallery = gallery
        all_words = tokens.split_words(text)[:MAX_QUERY_WORDS]
        words = [word for word in all_words if word not in STOP_WORDS] or all_words
        by_term = {tokens.hash_word(word): word for word in words}
        self.words = self._compute_idf(by_term)
        self.is_number = np.array([word[0].isdigit() for word in by_term.values()], dtype=bool)
        self.bigrams = list(dict.fromkeys(tokens.hash_bigrams(all_words)))
        # Terms that stand for a word: its compound with a neighbour and, if no item has it, its completions
        # and its prefixes.
        self.variants = {term: self._list_variants(word) for term, word in by_term.items()}
        for pair, bigram in zip(itertools.pairwise(all_words), tokens.hash_bigrams(all_words), strict=True):
            for term in self.variants.keys() & map(tokens.hash_word, pair):
                self.variants[term].append(bigram)
        codes = tokens.find_codes(text)[:MAX_QUERY_WORDS]
        self.codes = self._compute_idf(map(tokens.hash_code, codes))
        # A number among other words is a size or a quantity, not an id.
        self.ids = set(map(tokens.hash_id, (text, *(code for code in codes if not code.isdigit()))))

    def _list_variants(self, word: str) -> list[int]:
        if (
            len(word) < MIN_PREFIX_CHARACTERS
            or word[0].isdigit()
            or self.gallery.count_term(tokens.hash_word(word))
        ):
            return []
        completions = {
            each for view in self.gallery.views for each in view.segment.terms.find_completions(word)
        }
        prefixes = [word[:end] for end in range(MIN_PREFIX_CHARACTERS, min(len(word), MAX_WORD_CHARACTERS))]

        def iter_live_terms(words: Iterable[str]) -> Iterator[int]:
            return filter(self.gallery.count_term, map(tokens.hash_word, words))

        shortest = iter_live_terms(sorted(completions, key=lambda each: (len(each), each)))
        return [*itertools.islice(shortest, MAX_COMPLETIONS), *iter_live_terms(prefixes)]

    def _compute_idf(self, terms: Iterable[int]) -> dict[int, float]:
        counts = {term: self.gallery.count_term(term) for term in terms}
        item_count = len(self.gallery)
        return {term: math.log(1 + (item_count - n + 0.5) / (n + 0.5)) for term, n in counts.items()}

    def _saturate(self, frequencies: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return frequencies / (frequencies + (K1 * (1 - B) + K1 * B / self.gallery.mean_length * lengths))

    def find_candidates(self, segment: Segment, mask: np.ndarray, depth: int) -> np.ndarray:
        scores = np.zeros(len(segment), dtype=np.float32)
        weights = {variant: self.words[term] / 4 for term, each in self.variants.items() for variant in each}
        weights |= self.words | self.codes | dict.fromkeys(self.ids, sum(self.words.values()) + 1)
        for term, weight in weights.items():
            items, frequencies = segment.terms.get_postings(term)
            scores[items] += weight * self._saturate(frequencies, segment.terms.lengths[items])
        positions = np.flatnonzero((scores > 0) & mask)
        return np.asarray(positions[select_top(scores[positions], 2 * depth)])

    def score_items(self, segment: Segment, positions: np.ndarray) -> FeatureColumns:
        """All columns but `idf_sum` lie between 0 and 1. `bm25` is divided by the query's total IDF."""

        def count_terms(terms: Iterable[int]) -> np.ndarray:
            rows = [segment.terms.get_frequencies(term, positions) for term in terms]
            return np.array(rows, dtype=np.float32).reshape(len(rows), len(positions))

        def compute_fraction(counts: np.ndarray) -> np.ndarray:
            return np.asarray(np.minimum(counts, 1).sum(axis=0) / np.float32(max(len(counts), 1)))

        frequencies = count_terms(self.words)
        matches = np.minimum(frequencies, 1)
        loose_matches = matches.copy()
        for row, variants in zip(loose_matches, self.variants.values(), strict=True):
            row += count_terms(variants).sum(axis=0)
        loose_matches = np.minimum(loose_matches, 1)
        idf = np.array(list(self.words.values()), dtype=np.float32)
        code_idf = np.array(list(self.codes.values()), dtype=np.float32)
        max_idf = math.log(2 + 2 * len(self.gallery))
        return {
            "bm25": idf @ self._saturate(frequencies, segment.terms.lengths[positions]) / (idf.sum() or 1),
            "words": compute_fraction(matches),
            "variants": compute_fraction(loose_matches),
            "all_words": (compute_fraction(loose_matches) == 1).astype(np.float32),
            "idf_sum": idf @ loose_matches / max_idf,
            "numbers": compute_fraction(matches[self.is_number]),
            "bigrams": compute_fraction(count_terms(self.bigrams)),
            "code": (code_idf[:, None] * (count_terms(self.codes) > 0)).max(axis=0, initial=0) / max_idf,
            "id": np.minimum(count_terms(self.ids).sum(axis=0), 1),
        }


def create_scorer(part: QueryPart, context: SearchContext) -> Scorer | None:
    return KeywordScorer(part.text, context.gallery) if part.text else None
