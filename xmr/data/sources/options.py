"""How to read a source. The command line imports this, so it imports nothing heavy."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xmr.core.errors import UserError

# The field of each command-line option whose name differs.
COLUMN_FIELDS = {
    "image": "image_column",
    "text": "text_columns",
    "labels": "label_columns",
    "id": "id_column",
    "split": "split_column",
    "group": "group_column",
    "metadata": "metadata_columns",
}


@dataclass(frozen=True)
class SourceOptions:
    """A column left as None is found under its usual name. Several names are separated by commas."""

    image_column: str | None = None
    text_columns: str | None = None
    label_columns: str | None = None
    id_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    metadata_columns: str | None = None
    label_separator: str | None = None
    image_folder: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    max_rejects: float = 0.25

    def __post_init__(self) -> None:
        if not 0 <= self.max_rejects <= 1:
            raise UserError(f"max_rejects={self.max_rejects} must be between 0 and 1.")

    @classmethod
    def from_keywords(cls, **keywords: Any) -> SourceOptions:
        """Keys are field names or option names (`text`). Several columns may be given as a list."""
        fields = {}
        for key, value in keywords.items():
            if isinstance(value, Sequence) and not isinstance(value, str):
                value = ",".join(value)
            if value is not None:
                fields[COLUMN_FIELDS.get(key, key)] = os.fspath(value) if key == "image_folder" else value
        return cls(**fields)

    def to_dict(self) -> dict[str, Any]:
        """The fields that differ from their defaults, valid from any working directory."""
        from xmr.core.storage import Location

        fields = {f.name: v for f in dataclasses.fields(self) if (v := getattr(self, f.name)) != f.default}
        return fields | ({"image_folder": Location.of(self.image_folder).uri} if self.image_folder else {})


def format_column_mapping(columns: dict[str, list[str]]) -> str:
    return "; ".join(f"{role}: {', '.join(names)}" for role, names in columns.items())
