"""Word vectors for label names from a user's file: GloVe's text format, or a matrix in a `.mat` file."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence

import numpy as np

from xmr.core.errors import UserError
from xmr.core.storage import Location


def read_label_vectors(file: Location, label_names: Sequence[str]) -> np.ndarray:
    """[labels, any] float32"""
    if not file.get_info().is_file:
        raise UserError(f"label_vectors names {file}, which is not a file.")
    read = _read_matrix if file.name.lower().endswith(".mat") else _read_glove
    vectors = read(file, label_names).astype(np.float32)
    if not np.isfinite(vectors).all():
        raise UserError(f"{file} holds a label vector that is not finite.")
    return vectors


def _read_matrix(file: Location, label_names: Sequence[str]) -> np.ndarray:
    import scipy.io

    try:
        arrays = scipy.io.loadmat(io.BytesIO(file.read_bytes()))
    except Exception as error:  # SciPy raises a different type for each kind of damage
        raise UserError(f"Cannot read {file} as a MATLAB file of version 7 or older: {error}") from None
    matrices = [
        a for a in arrays.values() if isinstance(a, np.ndarray) and a.dtype.kind == "f" and a.ndim == 2
    ]
    matching = [matrix for matrix in matrices if len(label_names) in matrix.shape]
    if len(matching) != 1:
        raise UserError(
            f"{file} must hold one matrix with a row for each of the {len(label_names)} labels, in the "
            f"dataset's order. Its matrices have the shapes {[matrix.shape for matrix in matrices]}."
        )
    return matching[0] if len(matching[0]) == len(label_names) else matching[0].T


def _read_glove(file: Location, label_names: Sequence[str]) -> np.ndarray:
    """A label that is not a word of the file gets the mean of its words."""
    words = {name: re.findall(r"[^\W_]+", name.lower()) for name in label_names}
    required_words = {word for name in label_names for word in (name.lower(), *words[name])}
    vectors_by_word: dict[str, np.ndarray] = {}
    with io.TextIOWrapper(file.open(), encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            word, *rest = line.split(maxsplit=1) or [""]
            if word.lower() in required_words and word.lower() not in vectors_by_word:
                try:
                    vectors_by_word[word.lower()] = np.array(rest[0].split(), dtype=np.float32)
                except (ValueError, IndexError):
                    raise UserError(f"Line {number} of {file} is not a word followed by numbers.") from None
    if len({len(vector) for vector in vectors_by_word.values()}) > 1:
        raise UserError(f"The vectors in {file} differ in length.")
    parts = {
        name: [vectors_by_word[name.lower()]]
        if name.lower() in vectors_by_word
        else [vectors_by_word[w] for w in words[name] if w in vectors_by_word]
        for name in label_names
    }
    if missing := [name for name, vectors in parts.items() if not vectors]:
        raise UserError(
            f"{file} has no vector for {len(missing)} of the labels, such as {missing[0]!r}. "
            "Add a line for each: the word, then its numbers, with spaces between."
        )
    return np.array([np.mean(vectors, axis=0) for vectors in parts.values()])
