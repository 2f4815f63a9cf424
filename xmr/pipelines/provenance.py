"""What a bundle records about how it was made."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel

from xmr.core import workspace
from xmr.data.dataset import Dataset
from xmr.model.bundle import Bundle

REWRITE_SEPARATOR = "~"  # `xmr prune` replaces the dataset version V with a copy named V~ID


class Provenance(BaseModel):
    dataset: str
    dataset_fingerprint: str
    dataset_folder: str  # under the dataset's name, so that the workspace can move
    validated: bool  # the dataset's validation items were kept out of training
    config: dict[str, Any]
    judged_ndcg: float | None = None  # cross-validated, if the search was fitted on judged queries
    search_summary: list[str] = []

    @classmethod
    def of(cls, bundle: Bundle) -> Provenance:
        return cls.model_validate(bundle.manifest.info)

    def open_dataset(self) -> Dataset | None:
        """The version that the model was trained on, less any erased items. None if it was deleted."""
        parent, stem = (
            workspace.get_dataset_directory(self.dataset),
            self.dataset_folder.partition(REWRITE_SEPARATOR)[0],
        )
        copies = [
            child for child in parent.list_children() if child.name.startswith(stem + REWRITE_SEPARATOR)
        ]
        for directory in (parent / self.dataset_folder, *copies):
            if (directory / "manifest.json").exists():
                return Dataset.at(directory)
        return None
