"""Runs a converted graph with ONNX Runtime. Neither torch nor transformers is imported."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from xmr.encoders.base import Inputs, Network
from xmr.encoders.files import ModelFiles

CHECKPOINT = "model.safetensors"


def open_session(graph: Path | bytes, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures are raised as well
    options.enable_mem_pattern = False  # it would keep a plan for each batch size and text length
    # Spinning between calls would take a core from the HTTP server or the next worker.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def create_input_converter(files: ModelFiles, table: str) -> Callable[[Inputs], dict[str, np.ndarray]]:
    """Return a function that passes pixels through, or replaces tokens with their rows of `table`.

    The table can be most of a model, so it stays in the memory-mapped checkpoint, which processes share.
    """
    if not table:
        return lambda inputs: {"input": inputs["pixel_values"]}
    import ml_dtypes  # noqa: F401  # registers bfloat16 with NumPy, for checkpoints of that type
    from safetensors import safe_open

    rows = safe_open(files.path / CHECKPOINT, "numpy").get_slice(table)

    def look_up_embeddings(inputs: Inputs) -> dict[str, np.ndarray]:
        tokens = inputs["input_ids"].tolist()
        embeddings = {token: rows[token] for token in set().union(*tokens)}
        return {
            "input": np.array([[embeddings[token] for token in text] for text in tokens], dtype=np.float32)
        }

    return look_up_embeddings


def create_onnx_network(graph: Path | bytes, files: ModelFiles, table: str, threads: int) -> Network:
    session, convert_inputs = open_session(graph, threads), create_input_converter(files, table)
    return lambda inputs: session.run(None, convert_inputs(inputs))[0]
