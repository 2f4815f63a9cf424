"""Queries made from held-out items, for a collection without judged ones."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib import resources

import numpy as np

from xmr.search.field_index import LABELS
from xmr.search.filters import evaluate_filter
from xmr.search.gallery import Gallery
from xmr.search.keywords import tokens
from xmr.search.signals.keywords import STOP_WORDS

MAX_QUERY_WORDS = 4
MAX_TITLE_WORDS = 16
MAX_RELEVANT_FRACTION = 0.5  # a query that most items match teaches nothing

# The text of a query, and the indexes of its relevant items.
GeneratedQueries = dict[str, np.ndarray]


def generate_queries(gallery: Gallery, sources: Sequence[int], count: int) -> GeneratedQueries:
    """In turn: an item's labels, a few of its words, and its whole first text. `gallery` has one segment."""
    random, queries = np.random.default_rng(0), GeneratedQueries()
    segment = gallery.views[0].segment
    for attempt in range(4 * count if len(sources) else 0):
        item = segment.read_item(int(random.choice(sources)))
        words = item.texts[0].split() if item.texts else []
        if item.labels and (attempt % 5 < 2 or not words):
            labels = random.permutation(item.labels)[: random.integers(1, 3)].tolist()
            text = " ".join(label.partition(":")[2] or label for label in labels)
            relevant = np.flatnonzero(evaluate_filter({"$and": [{LABELS: each} for each in labels]}, gallery))
        else:
            size = MAX_TITLE_WORDS if attempt % 5 == 4 else random.integers(1, MAX_QUERY_WORDS + 1)
            text = " ".join(words[i] for i in np.sort(random.permutation(len(words))[:size]))
            relevant = _find_items_with_words(gallery, tokens.split_words(text))
            if attempt % 5 == 3 and words:  # users also type words that the right items lack
                other = segment.read_item(int(random.choice(sources))).texts or ("",)
                text = " ".join([text, *random.permutation(other[0].split())[: random.integers(1, 3)]])
        if 0 < len(relevant) <= MAX_RELEVANT_FRACTION * len(gallery):
            queries[text.lower()] = relevant
        if len(queries) == count:
            break
    return queries


def list_unrelated_queries(gallery: Gallery) -> list[str]:
    """Things from many domains, less those whose last word some item has. The list is model-written."""
    lines = resources.files(__package__).joinpath("unrelated_queries.txt").read_text().splitlines()
    return [line for line in lines if not len(_find_items_with_words(gallery, tokens.split_words(line)[-1:]))]


def _find_items_with_words(gallery: Gallery, words: list[str]) -> np.ndarray:
    terms = gallery.views[0].segment.terms
    postings = [terms.get_postings(tokens.hash_word(word))[0] for word in words if word not in STOP_WORDS]
    return functools.reduce(np.intersect1d, postings) if postings else np.empty(0, dtype=int)
