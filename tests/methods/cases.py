"""A small method with a batch to feed it, and the plain maths that tests compare it with."""

import numpy as np
import torch

from xmr.data.pairs import Pairs
from xmr.methods.base import Batch
from xmr.methods.registry import get_method_spec
from xmr.methods.statistics import TrainingStatistics
from xmr.training.config import resolve_config

# Two items share a set, one has no label, one has a set that training never saw, and label 4 has no item.
ROWS = ("10000", "11000", "11000", "00100", "00000", "01110", "10110")
LABELS = np.array([[int(bit) for bit in row] for row in ROWS])
SETS, SET_COUNTS = LABELS[[1, 0, 3, 5]].astype(bool), np.array([5, 3, 2, 1])
SET_INDICES = [1, 0, 0, 2, -1, 3, -1]
SMALL = {"image_layers": [9], "text_layers": [9], "embedding_size": 6, "dropout": 0, "noise": 0}


def build_statistics(image, text, labels=LABELS):
    ones = np.ones(len(image), dtype=int)
    sample = Pairs(ones.astype(str), labels.astype(bool), image, text, ones, np.arange(len(image)))
    vectors = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    return TrainingStatistics(list("abcde"), vectors, SETS, SET_COUNTS, sample, aligned=False)


def make_small_case(name, **settings):
    """The method with all its parameters moved off their starting values, and a batch."""
    torch.manual_seed(0)
    image, text = torch.randn(len(LABELS), 8), torch.randn(len(LABELS), 7)
    config = resolve_config(name, "default", SMALL | settings)
    method = get_method_spec(name).build(config, build_statistics(image.numpy(), text.numpy()))
    for parameter in method.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return method, Batch(image, text, torch.tensor(LABELS).float(), torch.tensor(SET_INDICES)), config


def to_float64(tensor):
    return tensor.detach().double().numpy()


def normalize(vector):
    return vector / np.linalg.norm(vector)


def compute_cosine(a, b):
    return normalize(a) @ normalize(b)


def compute_distance(a, b):
    return np.sqrt(sum((x - y) ** 2 for x, y in zip(a, b, strict=True)))


def compute_softmax(logits):
    return np.exp(logits) / np.exp(logits).sum()


def apply_network(network, vector):
    """A linear layer, or several with ReLU between them."""
    layers = [layer for layer in network.modules() if isinstance(layer, torch.nn.Linear)]
    for index, layer in enumerate(layers):
        vector = to_float64(layer.weight) @ (np.maximum(vector, 0) if index else vector) + to_float64(
            layer.bias
        )
    return vector
