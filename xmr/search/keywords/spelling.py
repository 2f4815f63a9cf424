"""Corrects only the words that no item has: fuzzy matching of every term loses more than it gains."""

from __future__ import annotations

from collections.abc import Callable

import regex
from rapidfuzz import process
from rapidfuzz.distance import OSA

from xmr.search.gallery import Gallery
from xmr.search.keywords import tokens

MIN_WORD_CHARACTERS = 4
TWO_EDITS_CHARACTERS = 8  # shorter words may differ by one edit
MIN_PART_CHARACTERS = 3  # of each part of a split word
MAX_CORRECTIONS = 8  # each scans the vocabulary

_WORD = regex.compile(rf"(?<![\w'\u2019])\p{{L}}{{{MIN_WORD_CHARACTERS},40}}(?![\w'\u2019])")


def correct_spelling(text: str, gallery: Gallery, is_dictionary_word: Callable[[str], bool]) -> str:
    """A word for which `is_dictionary_word` holds is kept: `sofa` must not become `soft`."""
    attempts = 0

    def replace_word(match: regex.Match[str]) -> str:
        nonlocal attempts
        words = tokens.split_words(match[0])
        if len(words) != 1 or attempts == MAX_CORRECTIONS or _count_items(words[0], gallery):
            return str(match[0])
        attempts += 1
        return str(
            match[0] if is_dictionary_word(words[0]) else _find_correction(words[0], gallery) or match[0]
        )

    return str(_WORD.sub(replace_word, text))


def _count_items(word: str, gallery: Gallery) -> int:
    return gallery.count_term(tokens.hash_word(word))


def _find_correction(word: str, gallery: Gallery) -> str | None:
    """The candidate with the fewest edits, then the most items. A split in two counts as 1.5 edits."""
    max_edits = 1 if len(word) < TWO_EDITS_CHARACTERS else 2
    candidates: list[tuple[float, int, str]] = [
        (edits, -_count_items(other, gallery), other)
        for view in gallery.views
        for other, edits, _ in process.extract(
            word, view.segment.terms.words, scorer=OSA.distance, score_cutoff=max_edits, limit=None
        )
    ]
    for cut in range(MIN_PART_CHARACTERS, len(word) - MIN_PART_CHARACTERS + 1):
        parts = word[:cut], word[cut:]
        if count := min(_count_items(part, gallery) for part in parts):
            candidates.append((1.5, -count, " ".join(parts)))
    return min((entry for entry in candidates if entry[1]), default=(0, 0, None))[2]
