"""Each loss term against a float64 loop written from its formula."""

import numpy as np
import pytest
import torch

from tests.methods.cases import (
    LABELS,
    SET_INDICES,
    apply_network,
    compute_cosine,
    compute_distance,
    compute_softmax,
    make_small_case,
    normalize,
    to_float64,
)
from xmr.methods import losses

N = len(LABELS)
LABELLED = [i for i in range(N) if LABELS[i].any()]


def compute_terms(name, **settings):
    """The method, its config, its terms, and the towers' outputs worked out in float64."""
    method, batch, config = make_small_case(name, **settings)
    terms = {term: value.item() for term, value in method(batch).items()}
    v, t = (
        [apply_network(tower.layers, row) for row in tower.scaler(to_float64(features))]
        for tower, features in ((method.image, batch.image), (method.text, batch.text))
    )
    return method, config, terms, v, t


def approximate(value):
    return pytest.approx(value, rel=1e-4)


def compute_reference_l1(method, v, t):
    classifiers = to_float64(method.label_graph())
    return (
        sum(
            compute_distance([compute_cosine(z[i], c) for c in classifiers], LABELS[i])
            for z in (v, t)
            for i in LABELLED
        )
        / N
    )


def compute_reference_l4(v, t):
    gaps = [
        (compute_cosine(a[i], b[j]) - compute_cosine(LABELS[i], LABELS[j])) ** 2
        for a, b in ((v, t), (v, v), (t, t))
        for i in LABELLED
        for j in LABELLED
    ]
    return sum(gaps) / N**2


def compute_reference_pairwise(v, t):
    total = 0
    for a, b in ((v, t), (v, v), (t, t)):
        for i in LABELLED:
            for j in LABELLED:
                h = compute_cosine(a[i], b[j]) / 2
                total += np.log(1 + np.exp(h)) - (LABELS[i] @ LABELS[j]) * h
    return total / N**2


def compute_reference_entropy(logits):
    return -sum(LABELS[i] / LABELS[i].sum() @ np.log(compute_softmax(logits[i])) for i in LABELLED) / N


def test_dscgcn():
    method, config, terms, v, t = compute_terms("dscgcn")
    assert terms["L1_labels"] == approximate(compute_reference_l1(method, v, t))
    assert terms["L3_consistency"] == approximate(
        np.mean([compute_distance(normalize(v[i]), normalize(t[i])) for i in range(N)])
    )
    assert terms["L4_similarity"] == approximate(compute_reference_l4(v, t))
    assert method.weights["L1_labels"] == config.lambda1 * config.l1


@pytest.mark.parametrize("form", ["distance", "cross_entropy"])
@pytest.mark.parametrize("nodes", [4, 2])
def test_the_label_set_loss_skips_items_whose_set_has_no_node(form, nodes):
    method, _, terms, v, t = compute_terms("dscgcn", set_loss=form, max_sets=nodes)
    total = 0
    for z in (v, t):
        for i, own in enumerate(SET_INDICES):
            if 0 <= own < nodes:
                scores = np.array([compute_cosine(z[i], c) for c in to_float64(method.set_graph())])
                entropy = -0.1 * np.log(compute_softmax(scores / 0.1)[own])
                total += compute_distance(scores, np.eye(nodes)[own]) if form == "distance" else entropy
    assert terms["L2_label_sets"] == approximate(total / N)


def test_the_label_head():
    method, batch, _ = make_small_case("dscgcn")
    total = 0
    for tower, head, rows in zip(
        (method.image, method.text), method.heads, (batch.image, batch.text), strict=True
    ):
        for i in LABELLED:
            hidden = np.maximum(apply_network(tower.layers[0], tower.scaler(to_float64(rows[i]))), 0)
            probabilities = 1 / (1 + np.exp(-apply_network(head, hidden)))
            total -= np.log(np.where(LABELS[i], probabilities, 1 - probabilities)).sum()
    assert method(batch)["label_head"].item() == approximate(total / N)


def test_algcn():
    method, _, terms, v, t = compute_terms("algcn", edge_noise=0, l4=1)
    graph = method.label_graph
    assert terms["L1_labels"] == approximate(compute_reference_l1(method, v, t))
    assert terms["pairwise"] == approximate(compute_reference_pairwise(v, t))
    assert terms["L4_similarity"] == approximate(compute_reference_l4(v, t))
    assert terms["self_supervision"] == approximate(
        np.mean((to_float64(graph.compute_edges()) - to_float64(graph.prior)) ** 2)
    )


def test_algcn_adds_random_edges_at_the_stated_rate():
    method, _, config = make_small_case("algcn")
    edges, prior = to_float64(method.label_graph.compute_edges()), to_float64(method.label_graph.prior)
    expected = 0.8 * (edges - prior) ** 2 + 0.2 * (edges - np.maximum(prior, config.p)) ** 2
    drawn = np.mean([method.compute_self_supervision().item() for _ in range(1000)])
    assert drawn == pytest.approx(expected.mean(), rel=0.05)


def test_dscmr():
    method, _, terms, v, t = compute_terms("dscmr")
    assert method.image.layers[-1] is method.text.layers[-1]
    gaps = [
        compute_distance(apply_network(method.classifier, z[i]), LABELS[i]) for z in (v, t) for i in LABELLED
    ]
    assert terms["labels"] == approximate(sum(gaps) / N)
    assert terms["pairwise"] == approximate(compute_reference_pairwise(v, t))
    assert terms["consistency"] == approximate(np.mean([compute_distance(v[i], t[i]) for i in range(N)]))


@pytest.mark.parametrize("name", ["smcr", "acmr", "ssacr"])
def test_the_classifier_and_the_discriminator(name):
    method, config, terms, v, t = compute_terms(name)
    logits = [
        [config.logit_scale * apply_network(method.classifier, normalize(row)) for row in z] for z in (v, t)
    ]
    assert terms["L_imd"] == approximate(sum(map(compute_reference_entropy, logits)))
    image, text = (
        np.array([apply_network(method.discriminator, normalize(row)) for row in z]) for z in (v, t)
    )
    assert terms["L_adv"] == approximate(np.mean(np.log(1 + np.exp(image)) + np.log(1 + np.exp(-text))))


def test_smcr():
    method, config, terms, v, t = compute_terms("smcr")
    batch = make_small_case("smcr")[1]
    image_logits = [
        apply_network(method.image_semantics, x) for x in method.image.scaler(to_float64(batch.image))
    ]
    text_logits = [
        apply_network(method.text_semantics, x) for x in method.text.scaler(to_float64(batch.text))
    ]
    imi = con = 0
    for i in range(N):
        image, text = normalize(v[i]), normalize(t[i])
        imi += compute_distance(
            compute_softmax(image_logits[i]), compute_softmax(text_logits[i])
        ) + compute_distance(image, text)
        v2, t2 = (
            normalize(apply_network(method.refine_image, image)),
            normalize(apply_network(method.refine_text, text)),
        )
        con += max(compute_distance(v2, text) - compute_distance(v2, image) + config.margin, 0)
        con += max(compute_distance(t2, image) - compute_distance(t2, text) + config.margin, 0)
    assert terms["L_imi"] == approximate(imi / N)
    assert terms["L_con"] == approximate(con / N) and con > 0
    assert terms["semantics"] == approximate(
        compute_reference_entropy(image_logits) + compute_reference_entropy(text_logits)
    )


def test_acmr():
    _, config, terms, v, t = compute_terms("acmr")
    total = 0
    for a, b in ((v, t), (t, v)):
        for i in LABELLED:
            gaps = [
                compute_distance(normalize(a[i]), normalize(b[i]))
                - compute_distance(normalize(a[i]), normalize(b[j]))
                for j in LABELLED
                if not LABELS[i] @ LABELS[j]
            ]
            total += np.mean([max(gap + config.margin, 0) for gap in gaps]) if gaps else 0
    assert terms["triplet"] == approximate(total / N) and total > 0


def test_ssacr():
    _, _, terms, v, t = compute_terms("ssacr")
    assert terms["similarity"] == approximate(compute_reference_l4(v, t))


def test_l4_is_the_same_among_many_labels_that_the_batch_lacks():
    image, text = torch.randn(2, N, 6, generator=torch.Generator().manual_seed(0))
    labels = torch.tensor(np.pad(LABELS, ((0, 0), (200, 200)))).float()
    actual = losses.compute_similarity_gap(image, text, labels, lambda mean: mean)
    assert actual.item() == approximate(compute_reference_l4(to_float64(image), to_float64(text)))
    assert losses.compute_similarity_gap(image, text, 0 * labels, lambda mean: mean) == 0


def test_l_con_moves_the_base_network():
    method, batch, _ = make_small_case("smcr")
    method(batch)["L_con"].backward()
    assert method.image.layers[0].weight.grad.abs().sum() > 0
    assert method.text.layers[0].weight.grad.abs().sum() > 0


def test_a_gradient_step_lowers_l_adv_in_the_discriminator_and_raises_it_in_a_tower():
    for module_name, sign in (("discriminator", -1), ("image", 1)):
        method, batch, _ = make_small_case("smcr")
        before = method(batch)["L_adv"]
        before.backward()
        for parameter in getattr(method, module_name).parameters():
            parameter.data -= 0.01 * parameter.grad
        assert torch.sign(method(batch)["L_adv"] - before) == sign
