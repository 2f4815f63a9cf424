import numpy as np
import pytest
import torch
from torch.nn.functional import leaky_relu, normalize

from tests.methods.cases import SET_COUNTS, SETS, make_small_case, to_float64


def apply_dense_gcn(network, adjacency, nodes):
    layers = [nodes]
    for layer in (network.first, *network.later):
        layers.append(leaky_relu(adjacency @ layers[-1] @ layer.weight.double().T, 0.2))
    return normalize(torch.cat(layers[1:], dim=1) @ network.output.weight.double().T)


def normalize_by_degree(edges):
    scale = torch.diag(edges.sum(dim=1) ** -0.5)
    return scale @ edges @ scale


def assert_same_values_and_gradients(graph, expected):
    probe = torch.randn(expected.shape)
    actual = graph()
    torch.testing.assert_close(actual, expected.float(), atol=1e-5, rtol=1e-4)
    gradients = (
        torch.autograd.grad((out * probe).sum(), list(graph.parameters())) for out in (actual, expected)
    )
    for actual_gradient, expected_gradient in zip(*gradients, strict=True):
        assert expected_gradient.abs().sum() > 0
        torch.testing.assert_close(actual_gradient, expected_gradient, atol=1e-4, rtol=1e-3)


def test_the_prior_links_labels_that_come_together():
    method, _, _ = make_small_case("dscgcn")
    items = np.repeat(SETS, SET_COUNTS, axis=0)
    expected = np.eye(5)
    for i in range(4):  # the fifth label has no item, so it keeps only its self-loop
        for j in range(5):
            if i != j and items[items[:, i], j].mean() >= 0.4:
                expected[i, j] = 0.5
    assert to_float64(method.label_graph.prior) == pytest.approx(expected)
    assert (expected[3, 2], expected[2, 3]) == (0.5, 0)


def test_the_label_graph_follows_its_formula():
    graph = make_small_case("dscgcn", alpha=0.3)[0].label_graph
    adjacency = normalize_by_degree((graph.prior + 0.3 * graph.learned.double()).relu())
    assert_same_values_and_gradients(graph, apply_dense_gcn(graph.network, adjacency, graph.vectors.double()))


def test_the_factored_label_set_graph_equals_the_dense_one():
    graph = make_small_case("dscgcn", beta=0.3)[0].set_graph
    sets, learned = torch.tensor(SETS).double(), graph.learned.double().relu()
    edges = torch.cosine_similarity(sets[:, None], sets, dim=2)
    edges = edges + 0.3 * torch.cosine_similarity(learned[:, None], learned, dim=2)
    nodes = torch.stack([graph.vectors[members].double().mean(dim=0) for members in torch.tensor(SETS)])
    adjacency = (torch.eye(len(sets)) + normalize_by_degree(edges)) / 2
    assert_same_values_and_gradients(graph, apply_dense_gcn(graph.network, adjacency, nodes))
