"""Writes a transformer encoder as an ONNX graph whose linear layers may be int8.

States are [batch * tokens, width]. Values are named by strings; an array among them becomes a constant.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from xmr.encoders.optimized.quantize import QuantizedWeights

ORT_OPERATORS = ("MatMulIntegerToFloat", "MultiHeadAttention", "FastGelu", "Gelu")
ACTIVATIONS = {"gelu": "Gelu", "gelu_pytorch_tanh": "FastGelu", "gelu_new": "FastGelu"}


@dataclass(frozen=True)
class LinearWeights:
    weight: np.ndarray  # [in, out]
    bias: np.ndarray


@dataclass(frozen=True)
class NormWeights:
    scale: np.ndarray
    shift: np.ndarray
    epsilon: float


@dataclass(frozen=True)
class TransformerBlock:
    attention_norm: NormWeights
    query: LinearWeights
    key: LinearWeights
    value: LinearWeights
    attention_out: LinearWeights
    mlp_norm: NormWeights
    up: LinearWeights
    down: LinearWeights


class GraphBuilder:
    def __init__(self, quantized: Mapping[int, QuantizedWeights]) -> None:
        """`quantized` holds int8 weights for some of `linears`, by index."""
        self.quantized = quantized
        self.linears: list[tuple[str, LinearWeights]] = []  # those that may be int8, each with its input
        self._zero_points = ""  # the zero point of each token
        self._nodes: list[Any] = []
        self._constants: list[TensorProto] = []

    def add_node(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        names = [f"{operator}{len(self._nodes)}.{index}" for index in range(outputs)]
        domain = "com.microsoft" if operator in ORT_OPERATORS else ""
        arguments = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        self._nodes.append(helper.make_node(operator, arguments, names, domain=domain, **attributes))
        return names[0] if outputs == 1 else names

    def _add_constant(self, value: Any) -> str:
        self._constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self._constants)}"))
        return str(self._constants[-1].name)

    def add_norm(self, x: str, norm: NormWeights) -> str:
        return self.add_node("LayerNormalization", x, norm.scale, norm.shift, epsilon=norm.epsilon)

    def add_linear(self, x: str, layer: LinearWeights, keep_float32: bool = False) -> str:
        quantized = None
        if not keep_float32:
            quantized = self.quantized.get(len(self.linears))
            self.linears.append((x, layer))
        if quantized is None:
            return self.add_node("Add", self.add_node("MatMul", x, layer.weight), layer.bias)
        # Each token has its own scale, so an outlier token does not affect the others, and a vector
        # does not depend on its batch.
        smoothed, zero = self.add_node("Mul", x, quantized.smoothing), np.uint8(128)
        scales = self.add_node(
            "Mul",
            self.add_node("ReduceMax", self.add_node("Abs", smoothed), [1], keepdims=0),
            np.float32(1 / 127),
        )
        self._zero_points = self._zero_points or self.add_node("Expand", zero, self.add_node("Shape", scales))
        values = self.add_node("QuantizeLinear", smoothed, scales, self._zero_points, axis=0)
        column = self.add_node("Unsqueeze", scales, [1])
        product = self.add_node(
            "MatMulIntegerToFloat", values, quantized.values, column, quantized.scales, zero
        )
        # A column of ones adds the bias, which saves a pass over the output.
        outliers = self.add_node(
            "Pad", self.add_node("Gather", x, quantized.outliers, axis=1), [0, 0, 0, 1], np.float32(1)
        )
        return self.add_node(
            "Gemm", outliers, np.vstack([layer.weight[quantized.outliers], layer.bias]), product
        )

    def add_mlp(
        self, x: str, up: LinearWeights, down: LinearWeights, activation: str, keep_float32: bool = False
    ) -> str:
        return self.add_linear(
            self.add_node(ACTIVATIONS[activation], self.add_linear(x, up, keep_float32)), down, keep_float32
        )

    def add_transformer(
        self,
        x: str,
        blocks: Sequence[TransformerBlock],
        config: Any,
        norm_first: bool,
        pooled_token: int | None = None,
    ) -> str:
        """`x` is [batch, tokens, width]. With `pooled_token`, the last block computes only that token."""
        width = len(blocks[0].query.bias)
        batched_shape = self.add_node("Concat", self.add_node("Shape", x, end=1), [-1, width], axis=0)
        x = self.add_node("Reshape", x, [-1, width])

        def select_token(states: str) -> str:
            return self.add_node(
                "Gather", self.add_node("Reshape", states, batched_shape), np.int64(pooled_token or 0), axis=1
            )

        for block in blocks:
            normalized = self.add_norm(x, block.attention_norm) if norm_first else x
            is_pooled = pooled_token is not None and block is blocks[-1]
            if is_pooled:
                x, projections = (
                    select_token(x),
                    [self.add_linear(select_token(normalized), block.query, keep_float32=True)],
                )
                projections += self._add_fused_linears(normalized, block.key, block.value)
            else:
                projections = self._add_fused_linears(normalized, block.query, block.key, block.value)
            projections = [self.add_node("Reshape", projection, batched_shape) for projection in projections]
            attended = self.add_node("MultiHeadAttention", *projections, num_heads=config.num_attention_heads)
            attended = self.add_node("Reshape", attended, [-1, width])
            x = self.add_node(
                "Add", x, self.add_linear(attended, block.attention_out, keep_float32=is_pooled)
            )
            x = x if norm_first else self.add_norm(x, block.attention_norm)
            normalized = self.add_norm(x, block.mlp_norm) if norm_first else x
            x = self.add_node(
                "Add",
                x,
                self.add_mlp(normalized, block.up, block.down, config.hidden_act, keep_float32=is_pooled),
            )
            x = x if norm_first else self.add_norm(x, block.mlp_norm)
        return x if pooled_token is not None else self.add_node("Reshape", x, batched_shape)

    def _add_fused_linears(self, x: str, *layers: LinearWeights) -> list[str]:
        """Add several layers with the same input as one matrix product."""
        fused = LinearWeights(np.hstack([a.weight for a in layers]), np.hstack([a.bias for a in layers]))
        return self.add_node(
            "Split", self.add_linear(x, fused), outputs=len(layers), axis=1, num_outputs=len(layers)
        )

    def serialize(self, outputs: Sequence[str]) -> bytes:
        """A model with one float32 input, `input`."""
        source, *results = (
            helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in ("input", *outputs)
        )
        versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(
            helper.make_graph(self._nodes, "encoder", [source], results),
            opset_imports=versions,
            ir_version=10,
        )
        model.graph.initializer.extend(self._constants)
        return bytes(model.SerializeToString())
