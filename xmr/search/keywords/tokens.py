"""From text in any script to the terms that are indexed and searched."""

from __future__ import annotations

import functools
import hashlib
import itertools
import unicodedata
from collections.abc import Sequence

import regex
import Stemmer

# These scripts have no spaces between words, or attach particles to them. Each character is a token, and
# bigrams stand in for words.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_TOKEN = regex.compile(rf"\d+(?:[./]\d+)?|[{_UNSPACED}]\p{{M}}*|(?:[^\P{{L}}{_UNSPACED}]\p{{M}}*)+")
_OPTIONAL_MARKS = regex.compile(
    r"(?<=[\p{Latin}\p{Greek}\p{Arabic}\p{Hebrew}])\p{Mn}+|(?<=\p{L})['\u2019](?=\p{L})|(?<=\d),(?=\d{3}\b)"
)
_SEPARATOR = regex.compile(r"[^\p{L}\p{N}]+")
_DIGIT = regex.compile(r"\d")
_LANGUAGES = {
    "LATIN": "english",
    "CYRILLIC": "russian",
    "GREEK": "greek",
    "ARABIC": "arabic",
    "ARMENIAN": "armenian",
    "DEVANAGARI": "hindi",
    "TAMIL": "tamil",
}
MIN_CODE_CHARACTERS = 4
CACHED_TERMS = 1 << 17


def normalize_text(text: str) -> str:
    if not text.isascii():
        # "1½" would otherwise decompose into "11/2".
        text = regex.sub(r"(?=[¼-¾⅐-⅞])", " ", text)
        text = unicodedata.normalize("NFKD", text).replace("\N{FRACTION SLASH}", "/")
    return unicodedata.normalize("NFC", _OPTIONAL_MARKS.sub("", text.casefold()))


def split_words(text: str) -> list[str]:
    """Letters and digits are separate tokens, so `18volt` matches `18-Volt`. `3/4` and `1.5` stay whole."""
    return list(_TOKEN.findall(normalize_text(text)))


def find_codes(text: str) -> list[str]:
    """Space-delimited strings with a digit, without their punctuation: `AB-120/x` gives `ab120x`."""
    codes = (normalize_code(chunk) for chunk in text.split() if _DIGIT.search(chunk))
    return [code for code in codes if len(code) >= MIN_CODE_CHARACTERS]


def normalize_code(text: str) -> str:
    return str(_SEPARATOR.sub("", normalize_text(text)))


def hash_term(term: str) -> int:
    digest = hashlib.blake2b(term.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


@functools.lru_cache(CACHED_TERMS)
def hash_word(word: str) -> int:
    """Equal for words with one stem."""
    language = _LANGUAGES.get(unicodedata.name(word[0], "").partition(" ")[0])
    # A stemmer is not thread-safe, and costs a microsecond to create.
    return hash_term(Stemmer.Stemmer(language, 0).stemWord(word) if language else word)


def hash_bigrams(words: Sequence[str]) -> list[int]:
    """Two words hash as their compound does, so `t-shirt` and `tshirt` match each other."""
    return [
        (hash_word(first) >> 1) ^ hash_word(second)
        if first[0].isdigit() or second[0].isdigit()
        else hash_word(first + second)
        for first, second in itertools.pairwise(words)
    ]


def hash_code(code: str) -> int:
    return hash_term(f"code {code}")


def hash_id(id_: str) -> int:
    return hash_term(f"id {normalize_code(id_)}")
