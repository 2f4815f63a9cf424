"""The fastest backend of each backbone on this type of CPU, cached on disk."""

from __future__ import annotations

from importlib.metadata import version
from pathlib import Path

from pydantic import BaseModel

from xmr.core.storage import Location
from xmr.encoders.backbone import Backbone
from xmr.encoders.model_cache import get_or_create_entry
from xmr.encoders.optimized import cpu_features

# Increment this when a change to the conversion or the parity check should invalidate cached results.
CONVERSION_VERSION = 1
SELECTION_FILE = "verdict.json"
GRAPH_FILE = "model.onnx"


class BackendSelection(BaseModel):
    dimension: int
    runtime: str = "torch"  # or "onnx"
    precision: str = "float32"
    table: str = ""  # the name of the checkpoint's token embeddings, for an ONNX text tower
    trials: dict[str, str] = {}  # each candidate's result, for diagnosis
    graph_bytes: int = 0
    graph: Path = Path()


def select_backend(backbone: Backbone, threads: int) -> BackendSelection:
    key = [
        CONVERSION_VERSION,
        backbone.files.revision,
        backbone.modality,
        backbone.options,
        cpu_features.get_features(),
        [version(name) for name in ("onnxruntime", "torch")],
    ]
    name = f"{Path(backbone.files.model).name}-{backbone.modality}"
    return get_or_create_entry(
        name, key, _read_selection, lambda directory: _create_selection(directory, backbone, threads)
    )


def _read_selection(directory: Path) -> BackendSelection | None:
    try:
        selection = BackendSelection.model_validate_json((directory / SELECTION_FILE).read_bytes())
        selection.graph = directory / GRAPH_FILE
        is_truncated = selection.graph_bytes and selection.graph.stat().st_size != selection.graph_bytes
        return None if is_truncated else selection
    except (OSError, ValueError):
        return None


def _create_selection(directory: Path, backbone: Backbone, threads: int) -> BackendSelection:
    from xmr.core.progress import print_status

    print_status(f"Optimizing the {backbone.modality} encoder {backbone.files.model} for this CPU (once).")

    from xmr.encoders.optimized.candidates import find_fastest_backend

    fields, graph = find_fastest_backend(backbone, threads)
    selection = BackendSelection(**fields, graph_bytes=len(graph or b""), graph=directory / GRAPH_FILE)
    if graph:
        Location.of(selection.graph).write_bytes(graph)
    Location.of(directory / SELECTION_FILE).write_json(selection.model_dump(exclude={"graph"}))
    return selection
