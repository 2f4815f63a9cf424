"""The architectures that can be converted to ONNX, read from their checkpoints' tensors.

Each function adds one tower to a graph and returns its pooled output. An image tower's input is its
pixels; a text tower's is its tokens' rows of the embedding table, which stays in the checkpoint.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

from xmr.encoders.optimized.graph import GraphBuilder, LinearWeights, NormWeights, TransformerBlock

# The layers of a block, in the order of `TransformerBlock`'s fields.
BERT = (
    "attention.output.LayerNorm attention.self.query attention.self.key attention.self.value "
    "attention.output.dense output.LayerNorm intermediate.dense output.dense"
)
DINOV2 = (
    "norm1 attention.attention.query attention.attention.key attention.attention.value "
    "attention.output.dense norm2 mlp.fc1 mlp.fc2"
)
SIGLIP = (
    "layer_norm1 self_attn.q_proj self_attn.k_proj self_attn.v_proj "
    "self_attn.out_proj layer_norm2 mlp.fc1 mlp.fc2"
)


class CheckpointReader:
    def __init__(self, file: Path, prefix: str, config: Any) -> None:
        self.tensors, self.prefix, self.config = safe_open(file, "pt"), prefix, config

    def __getitem__(self, name: str) -> np.ndarray:
        return np.asarray(self.tensors.get_tensor(self.prefix + name).float().numpy())

    def read_linear(self, name: str) -> LinearWeights:
        weight = self[f"{name}.weight"]
        return LinearWeights(weight.reshape(len(weight), -1).T, self[f"{name}.bias"])

    def read_norm(self, name: str) -> NormWeights:
        return NormWeights(self[f"{name}.weight"], self[f"{name}.bias"], self.config.layer_norm_eps)

    def read_blocks(self, prefix: str, layer_names: str) -> list[TransformerBlock]:
        def read_layer(name: str) -> Any:
            return self.read_norm(name) if "norm" in name.lower() else self.read_linear(name)

        layers = range(self.config.num_hidden_layers)
        return [
            TransformerBlock(*(read_layer(f"{prefix}.{layer}.{name}") for name in layer_names.split()))
            for layer in layers
        ]


def _add_patch_embedding(graph: GraphBuilder, embedding: LinearWeights, patch: int, image_size: int) -> str:
    """[batch, patches, width]: the patch convolution as one matrix product."""
    grid_size = image_size // patch
    x = (
        graph.add_node("Slice", "input", [0, 0], [grid_size * patch] * 2, [2, 3])
        if image_size % patch
        else "input"
    )
    x = graph.add_node(
        "Transpose",
        graph.add_node("Reshape", x, [-1, 3, grid_size, patch, grid_size, patch]),
        perm=[0, 2, 4, 1, 3, 5],
    )
    return graph.add_linear(
        graph.add_node("Reshape", x, [-1, grid_size**2, 3 * patch**2]), embedding, keep_float32=True
    )


def build_bert(graph: GraphBuilder, weights: CheckpointReader, options: dict[str, Any]) -> str:
    offsets = (
        weights["embeddings.position_embeddings.weight"]
        + weights["embeddings.token_type_embeddings.weight"][0]
    )
    x = graph.add_node(
        "Add",
        "input",
        graph.add_node("Slice", offsets, [0], graph.add_node("Shape", "input", start=1, end=2)),
    )
    x = graph.add_norm(x, weights.read_norm("embeddings.LayerNorm"))
    pooled_token = {"mean": None, "first": 0, "last": -1}[options["pooling"]]
    x = graph.add_transformer(
        x, weights.read_blocks("encoder.layer", BERT), weights.config, False, pooled_token
    )
    x = graph.add_node("ReduceMean", x, [1], keepdims=0) if pooled_token is None else x
    return graph.add_node("LpNormalization", x, axis=1) if options["normalize"] else x


def build_dinov2(graph: GraphBuilder, weights: CheckpointReader, options: dict[str, Any]) -> str:
    patch, positions = weights.config.patch_size, weights["embeddings.position_embeddings"][0]
    stored_grid_size, grid_size = round((len(positions) - 1) ** 0.5), options["side"] // patch
    grid = torch.tensor(positions[1:].T).reshape(1, -1, stored_grid_size, stored_grid_size)
    grid = torch.nn.functional.interpolate(grid, (grid_size, grid_size), mode="bicubic")
    class_token = weights["embeddings.cls_token"][0] + positions[:1]
    x = _add_patch_embedding(
        graph, weights.read_linear("embeddings.patch_embeddings.projection"), patch, options["side"]
    )
    x = graph.add_node("Pad", x, [0, 1, 0, 0, 0, 0])
    x = graph.add_node("Add", x, np.vstack([class_token, grid[0].flatten(1).T.numpy()]))

    def scale_layer(layer: LinearWeights, name: str) -> LinearWeights:
        return LinearWeights(layer.weight * weights[name], layer.bias * weights[name])

    blocks = [
        replace(
            block,
            attention_out=scale_layer(block.attention_out, f"encoder.layer.{layer}.layer_scale1.lambda1"),
            down=scale_layer(block.down, f"encoder.layer.{layer}.layer_scale2.lambda1"),
        )
        for layer, block in enumerate(weights.read_blocks("encoder.layer", DINOV2))
    ]
    return graph.add_norm(
        graph.add_transformer(x, blocks, weights.config, True, pooled_token=0), weights.read_norm("layernorm")
    )


def build_siglip_text(graph: GraphBuilder, weights: CheckpointReader, options: dict[str, Any]) -> str:
    x = graph.add_node(
        "Add", "input", weights["embeddings.position_embedding.weight"][: options["max_tokens"]]
    )
    x = graph.add_transformer(
        x, weights.read_blocks("encoder.layers", SIGLIP), weights.config, True, pooled_token=-1
    )
    return graph.add_linear(
        graph.add_norm(x, weights.read_norm("final_layer_norm")),
        weights.read_linear("head"),
        keep_float32=True,
    )


def build_siglip_image(graph: GraphBuilder, weights: CheckpointReader, options: dict[str, Any]) -> str:
    config = weights.config
    x = _add_patch_embedding(
        graph, weights.read_linear("embeddings.patch_embedding"), config.patch_size, options["side"]
    )
    x = graph.add_node("Add", x, weights["embeddings.position_embedding.weight"])
    x = graph.add_transformer(x, weights.read_blocks("encoder.layers", SIGLIP), config, True)
    x = graph.add_norm(x, weights.read_norm("post_layernorm"))
    # The pooling head's one query is a constant. So it folds into the keys' weights, and the tokens are
    # averaged before the value projection: neither projection runs per token.
    heads, width = config.num_attention_heads, config.hidden_size
    query, key, value = weights["head.attention.in_proj_weight"].reshape(3, heads, -1, width)
    query_bias, _, value_bias = weights["head.attention.in_proj_bias"].reshape(3, heads, -1)
    probe = (query @ weights["head.probe"].ravel() + query_bias) * np.float32((width / heads) ** -0.5)
    scores = graph.add_node(
        "Transpose", graph.add_node("MatMul", x, np.einsum("hd,hdw->wh", probe, key)), perm=[0, 2, 1]
    )
    x = graph.add_node(
        "Transpose", graph.add_node("MatMul", graph.add_node("Softmax", scores), x), perm=[1, 0, 2]
    )
    x = graph.add_node("Transpose", graph.add_node("MatMul", x, value.transpose(0, 2, 1)), perm=[1, 0, 2])
    x = graph.add_node("Add", graph.add_node("Reshape", x, [-1, width]), value_bias.ravel())
    x = graph.add_linear(x, weights.read_linear("head.attention.out_proj"), keep_float32=True)
    normalized = graph.add_norm(x, weights.read_norm("head.layernorm"))
    up, down = weights.read_linear("head.mlp.fc1"), weights.read_linear("head.mlp.fc2")
    return graph.add_node("Add", x, graph.add_mlp(normalized, up, down, config.hidden_act, keep_float32=True))


@dataclass(frozen=True)
class ModelFamily:
    build: Callable[[GraphBuilder, CheckpointReader, dict[str, Any]], str]
    prefix: str = ""  # of the tower's tensors
    section: str = ""  # of the model's configuration
    table: str = ""  # the token embeddings

    @property
    def table_name(self) -> str:
        return self.table and self.prefix + self.table


# By the `model_type` of config.json, and the modality.
FAMILIES = {
    ("bert", "text"): ModelFamily(build_bert, table="embeddings.word_embeddings.weight"),
    ("dinov2", "image"): ModelFamily(build_dinov2),
    ("siglip", "image"): ModelFamily(build_siglip_image, "vision_model.", "vision_config"),
    ("siglip", "text"): ModelFamily(
        build_siglip_text, "text_model.", "text_config", "embeddings.token_embedding.weight"
    ),
}
