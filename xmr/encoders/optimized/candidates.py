"""Finds the fastest backend whose vectors pass the parity check against the float32 original."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from xmr.encoders.backbone import Backbone
from xmr.encoders.base import Network
from xmr.encoders.optimized import cpu_features
from xmr.encoders.optimized.families import FAMILIES
from xmr.encoders.optimized.onnx_network import create_onnx_network
from xmr.encoders.parity import measure_parity, run_batches
from xmr.encoders.probes import create_calibration_inputs, create_check_inputs
from xmr.encoders.torch_network import create_torch_network

# The fields of a `BackendSelection`, the serialized ONNX model if there is one, and the network.
BackendCandidate = tuple[dict[str, Any], bytes | None, Network]


def find_fastest_backend(backbone: Backbone, threads: int) -> tuple[dict[str, Any], bytes | None]:
    """Return the fields of a `BackendSelection`, and the ONNX model if one passed."""
    batches = [backbone.create_batch(item) for item in create_check_inputs(backbone.modality)]
    expected = run_batches(create_torch_network(backbone.build_module()), batches)
    trials: dict[str, str] = {}
    fields = {"dimension": expected.shape[1], "trials": trials}
    for candidates in (_generate_onnx_candidates(backbone, threads), _generate_torch_candidates(backbone)):
        try:
            for backend, graph, network in candidates:
                parity = measure_parity(run_batches(network, batches), expected)
                trials[f"{backend['runtime']} {backend['precision']}"] = str(parity)
                if parity.passed:
                    return fields | backend, graph
        except MemoryError:
            raise  # independent of the model, so it must not be cached
        except Exception as error:  # a variant of the architecture, or a missing operator
            trials[f"failure {len(trials) + 1}"] = repr(error)[:300]
    return fields, None


def _generate_onnx_candidates(backbone: Backbone, threads: int) -> Iterator[BackendCandidate]:
    model_type = backbone.files.read_config("config.json").get("model_type")
    family = FAMILIES.get((model_type, backbone.modality))
    # The graphs reproduce transformers' modules only.
    if family and "library" not in backbone.options:
        from xmr.encoders.optimized.convert import generate_onnx_models

        calibration = [backbone.create_batch(item) for item in create_calibration_inputs(backbone.modality)]
        for precision, graph in generate_onnx_models(backbone, family, calibration, threads):
            backend = {"runtime": "onnx", "precision": precision, "table": family.table_name}
            yield backend, graph, create_onnx_network(graph, backbone.files, family.table_name, threads)


def _generate_torch_candidates(backbone: Backbone) -> Iterator[BackendCandidate]:
    # bfloat16 runs with a batch size of 1, which is efficient only for images.
    if backbone.modality == "image" and cpu_features.has_bfloat16():
        network = create_torch_network(backbone.build_module(), precision="bfloat16")
        yield {"runtime": "torch", "precision": "bfloat16"}, None, network
