"""Ready features: matrices with a row for each item, read a block at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xmr.core.errors import UserError
from xmr.data.sources.record import Source, SourceRow, normalize_name

BLOCK_BYTES = 8 << 20
BLOCK_ROWS = 4096  # labels become Python lists, which are far larger than their bytes


@dataclass(frozen=True)
class LazyMatrix:
    name: str  # for messages
    shape: tuple[int, ...]
    dtype: np.dtype
    read_blocks: Callable[[], Iterator[np.ndarray]]

    @property
    def holds_classes(self) -> bool:
        """One class for each item, in place of a 0 or 1 for each label."""
        return self.shape[1:] in ((), (1,))


@dataclass(frozen=True)
class FeaturePartition:
    """Rows that are stored together, such as a pack's test split."""

    image: LazyMatrix
    text: LazyMatrix
    labels: LazyMatrix
    splits: np.ndarray | str = ""  # of each row, or of all
    ids: Sequence[str] | np.ndarray | None = None


def compute_block_rows(shape: tuple[int, ...], dtype: np.dtype) -> int:
    row_bytes = int(np.prod(shape[1:])) * max(dtype.itemsize, 4)
    return min(max(1, BLOCK_BYTES // max(1, row_bytes)), BLOCK_ROWS)


def build_ready_source(
    parts: Sequence[FeaturePartition], label_names: list[str] | None, **details: Any
) -> Source:
    for part in parts:
        _check_shapes(part, parts[0])
    names, read_labels = _build_label_reader([part.labels for part in parts], label_names)
    if len({normalize_name(name) for name in names}) < len(names):
        raise UserError("Two labels have the same name, apart from letter case and spaces. Rename one.")

    def read_rows() -> Iterator[SourceRow]:
        lines = itertools.count(1)
        for part in parts:
            labels = (row for block in part.labels.read_blocks() for row in read_labels(block))
            rows = zip(_iter_vectors(part.image), _iter_vectors(part.text), labels, strict=True)
            for row, (image, text, row_labels) in enumerate(rows):
                line = next(lines)
                yield SourceRow(
                    line,
                    id=str(line - 1 if part.ids is None else part.ids[row]),
                    has_own_id=part.ids is not None,
                    features=(image, text),
                    labels=row_labels or [],
                    split=part.splits if isinstance(part.splits, str) else str(part.splits[row]),
                    problem="The labels are not all 0 or 1." if row_labels is None else "",
                )

    return Source(read_rows, names, dimensions=(parts[0].image.shape[1], parts[0].text.shape[1]), **details)


def _check_shapes(part: FeaturePartition, first: FeaturePartition) -> None:
    for matrix in (part.image, part.text):
        if len(matrix.shape) != 2 or not matrix.shape[1] or matrix.dtype.kind not in "biuf":
            raise UserError(
                f"{matrix.name} must be numbers with a row of features for each item, "
                f"but it is {matrix.dtype} of shape {matrix.shape}."
            )
    labels = part.labels
    if len(labels.shape) not in (1, 2) or labels.dtype.kind not in (
        "biufSU" if labels.holds_classes else "biuf"
    ):
        raise UserError(f"{labels.name} must have a row of 0s and 1s, or one class, for each item.")
    counts = {matrix.name: matrix.shape[0] for matrix in (part.image, part.text, labels)}
    counts |= {} if isinstance(part.splits, str) else {"the splits": len(part.splits)}
    counts |= {} if part.ids is None else {"the ids": len(part.ids)}
    if len(set(counts.values())) > 1:
        raise UserError(
            f"The row counts differ: {', '.join(f'{n:,} in {name}' for name, n in counts.items())}."
        )
    for matrix, other in ((part.image, first.image), (part.text, first.text), (labels, first.labels)):
        if matrix.shape[1:] != other.shape[1:]:
            raise UserError(
                f"{matrix.name} has the shape {matrix.shape}, but {other.name} has {other.shape}."
            )


def _iter_vectors(matrix: LazyMatrix) -> Iterator[np.ndarray]:
    for block in matrix.read_blocks():
        with np.errstate(over="ignore"):  # what float32 cannot hold is rejected as not finite
            vectors = np.ascontiguousarray(block, dtype=np.float32)
        yield from vectors


LabelReader = Callable[[np.ndarray], list[list[str] | None]]


def _build_label_reader(matrices: list[LazyMatrix], names: list[str] | None) -> tuple[list[str], LabelReader]:
    """The label names, and what gives the labels of a block's rows."""
    if matrices[0].holds_classes:
        by_class = _find_class_names(matrices, names)
        return list(by_class.values()), lambda block: [
            [by_class[value]] if value in by_class else [] for value in block.ravel().tolist()
        ]
    width = matrices[0].shape[1]
    if names is not None and len(names) != width:
        raise UserError(f"There are {len(names)} label names for the {width} columns of {matrices[0].name}.")
    columns = names or [str(column) for column in range(width)]

    def read(block: np.ndarray) -> list[list[str] | None]:
        invalid = (~np.isin(block, (-1, 0, 1))).sum(axis=1)  # hashing methods write an absent label as -1
        return [
            None if count else list(itertools.compress(columns, row))
            for row, count in zip((block == 1).tolist(), invalid.tolist(), strict=True)
        ]

    return columns, read


def _find_class_names(matrices: list[LazyMatrix], names: list[str] | None) -> dict[Any, str]:
    """An empty string, a negative number or NaN marks an unlabelled item."""
    found = {
        value for matrix in matrices for block in matrix.read_blocks() for value in np.unique(block).tolist()
    }
    if matrices[0].dtype.kind in "SU":
        return {
            value: value if isinstance(value, str) else value.decode() for value in sorted(found) if value
        }
    numbers = sorted(value for value in found if value >= 0)
    if any(value % 1 for value in numbers):
        raise UserError(f"{matrices[0].name} has one column, so it must hold whole class numbers.")
    if names is None:
        return {value: str(int(value)) for value in numbers}
    starts = [start for start in (0, 1) if all(start <= value < start + len(names) for value in numbers)]
    if len(starts) != 1:
        raise UserError(
            f"The class numbers in {matrices[0].name} do not show whether its {len(names)} label names "
            "count from 0 or from 1. Store a 0 or 1 for each label instead."
        )
    return dict(enumerate(names, starts[0]))
