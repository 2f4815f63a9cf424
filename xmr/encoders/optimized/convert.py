"""Converts a backbone to ONNX models, the fastest first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from transformers import AutoConfig

from xmr.encoders.backbone import Backbone
from xmr.encoders.base import Inputs
from xmr.encoders.optimized import cpu_features
from xmr.encoders.optimized.families import CheckpointReader, ModelFamily
from xmr.encoders.optimized.graph import GraphBuilder
from xmr.encoders.optimized.onnx_network import CHECKPOINT, create_input_converter, open_session
from xmr.encoders.optimized.quantize import QuantizedWeights, quantize_weights


def generate_onnx_models(
    backbone: Backbone, family: ModelFamily, calibration: Sequence[Inputs], threads: int
) -> Iterator[tuple[str, bytes]]:
    """Yield pairs of a precision and a serialized model."""
    config = AutoConfig.from_pretrained(backbone.files.path)
    tower_config = getattr(config, family.section) if family.section else config
    weights = CheckpointReader(backbone.files.path / CHECKPOINT, family.prefix, tower_config)

    def serialize_graph(quantized: dict[int, QuantizedWeights]) -> bytes:
        graph = GraphBuilder(quantized)
        return graph.serialize([family.build(graph, weights, backbone.options)])

    def calibrate_layers() -> dict[int, QuantizedWeights]:
        graph = GraphBuilder({})
        family.build(graph, weights, backbone.options)
        session = open_session(graph.serialize([name for name, _ in graph.linears]), threads)
        convert_inputs = create_input_converter(backbone.files, family.table_name)
        layer_inputs = zip(
            *(session.run(None, convert_inputs(inputs)) for inputs in calibration), strict=True
        )
        return {
            index: quantize_weights(layer.weight, np.vstack(samples), cpu_features.get_max_weight_value())
            for index, ((_, layer), samples) in enumerate(zip(graph.linears, layer_inputs, strict=True))
        }

    quantized = calibrate_layers()
    yield "int8", serialize_graph(quantized)
    # The MLPs' down-projections, which narrow their input, have the largest outliers.
    yield (
        "mixed int8",
        serialize_graph(
            {index: layer for index, layer in quantized.items() if len(layer.values) <= len(layer.scales)}
        ),
    )
    yield "float32", serialize_graph({})
