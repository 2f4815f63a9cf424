"""The deep baselines' loss terms against float64 loops written from their formulas."""

import itertools

import numpy as np
import pytest
import torch
from scipy.special import expit, logit

from tests.methods.cases import (
    LABELS,
    apply_network,
    compute_cosine,
    compute_distance,
    compute_softmax,
    make_small_case,
    normalize,
    to_float64,
)
from tests.methods.test_losses import (
    LABELLED,
    N,
    approximate,
    compute_reference_entropy,
    compute_reference_l1,
    compute_terms,
)


def compute_likelihood(config, *pairs):
    total = 0
    for (a, b), i, j in itertools.product(pairs, LABELLED, LABELLED):
        h = config.code_scale * compute_cosine(a[i], b[j]) / 2 + logit(np.mean(LABELS @ LABELS.T > 0))
        total += np.log(1 + np.exp(h)) - (LABELS[i] @ LABELS[j] > 0) * h
    return total / N**2


def compute_label_loss(method, config, *codes):
    total = 0
    for rows, i in itertools.product(codes, LABELLED):
        probabilities = expit(apply_network(method.classifier, config.code_scale * normalize(rows[i])))
        total -= np.log(np.where(LABELS[i], probabilities, 1 - probabilities)).sum()
    return total / N


def compute_quantization(*codes):
    return (
        sum(compute_distance(normalize(z), np.sign(z) / len(z) ** 0.5) ** 2 for rows in codes for z in rows)
        / N
    )


def compute_mean_distance(v, t, targets):
    return sum(compute_distance(normalize(z[i]), normalize(targets[i])) for z in (v, t) for i in LABELLED) / N


@pytest.mark.parametrize("name", ["gch", "cpah", "ms2gah", "gcdh", "cmdn"])
def test_bfloat16_gives_nearly_the_same_terms(name):
    method, batch, _ = make_small_case(name, hash_bits=8)
    with torch.autocast("cpu", torch.bfloat16):
        actual = method(batch)
    sum(actual.values()).backward()
    torch.testing.assert_close(actual, method(batch), rtol=0.1, atol=0.02)


def test_gch():
    method, config, terms, v, t = compute_terms("gch", hash_bits=8)
    teacher = [apply_network(method.label_encoder, y) for y in LABELS]
    nodes = []
    for codes in zip(map(normalize, v), map(normalize, t), strict=True):
        nodes.append(
            compute_softmax(np.array([to_float64(method.attention.weight)[0] @ z for z in codes])) @ codes
        )
    edges = LABELS @ LABELS.T
    degrees = np.maximum(edges.sum(axis=1), 1)
    adjacency = edges / np.sqrt(np.outer(degrees, degrees))
    hidden = [np.maximum(apply_network(method.graph_layers[0], row), 0) for row in adjacency @ nodes]
    targets = [apply_network(method.graph_layers[1], row) for row in adjacency @ hidden]
    assert terms["pairwise"] == approximate(
        compute_likelihood(config, (teacher, teacher), (v, teacher), (t, teacher))
    )
    assert terms["labels"] == approximate(compute_label_loss(method, config, teacher, targets))
    assert terms["graph"] == approximate(compute_mean_distance(v, t, targets))
    assert terms["quantization"] == approximate(compute_quantization(v, t, teacher))


def test_cpah():
    method, config, terms, v, t = compute_terms("cpah", hash_bits=8)
    common, private = [], []
    for tower, outputs in ((method.image, v), (method.text, t)):
        masks = np.array([expit(apply_network(tower.gate, z)) for z in outputs])
        common.append(masks * outputs)
        private.append((1 - masks) * outputs)
    modality = sum(
        np.log(1 + np.exp(sign * apply_network(method.discriminator, normalize(z))[0]))
        for part in (common, private)
        for sign, rows in zip((1, -1), part, strict=True)
        for z in rows
    )
    image, text = common
    assert terms["pairwise"] == approximate(
        compute_likelihood(config, (image, text), (image, image), (text, text))
    )
    assert terms["labels"] == approximate(compute_label_loss(method, config, *common, *private))
    assert terms["modality"] == approximate(modality / N)
    assert terms["quantization"] == approximate(compute_quantization(image, text))


def test_ms2gah():
    method, config, terms, v, t = compute_terms("ms2gah", hash_bits=8, attention_width=3)
    teacher = [apply_network(method.label_encoder, y) for y in LABELS]
    projections = to_float64(method.attention_input.weight).reshape(config.attention_heads, 3, -1)

    def attend_row(codes, i):
        neighbours, messages = [j for j in range(N) if LABELS[i] @ LABELS[j]], []
        for weight, p, q in zip(projections, *to_float64(method.attention_vectors)[..., 0], strict=True):
            nodes = np.array([weight @ normalize(z) for z in codes])
            scores = np.array([p @ nodes[i] + q @ nodes[j] for j in neighbours])
            message = compute_softmax(np.maximum(scores, 0.2 * scores)) @ nodes[neighbours]
            messages.extend(np.where(message > 0, message, np.exp(message) - 1))
        return normalize(codes[i]) + apply_network(method.attention_output, np.array(messages))

    attended = [{i: attend_row(codes, i) for i in LABELLED} for codes in (v, t)]
    assert terms["pairwise"] == approximate(compute_likelihood(config, attended, (v, teacher), (t, teacher)))
    assert terms["labels"] == approximate(compute_label_loss(method, config, teacher, *attended))
    assert terms["teacher"] == approximate(compute_mean_distance(v, t, teacher))
    assert terms["quantization"] == approximate(compute_quantization(v, t, teacher))


def test_gcdh():
    method, config, terms, v, t = compute_terms("gcdh", hash_bits=8)
    assert torch.equal(method.label_graph.compute_edges(), method.label_graph.prior)
    classifiers, quantization, flip_count = to_float64(method.label_graph()), 0, 0
    for y, image, text in zip(LABELS, map(normalize, v), map(normalize, t), strict=True):
        relaxed = (image + text) / 2
        code = np.sign(relaxed) / 8**0.5
        for bit in range(8):
            options = code, np.where(np.arange(8) == bit, -code, code)
            costs = [
                y.any() * compute_distance(y, classifiers @ b) ** 2 + compute_distance(b, relaxed) ** 2
                for b in options
            ]
            code, flip_count = options[np.argmin(costs)], flip_count + np.argmin(costs)
        quantization += compute_distance(image, code) ** 2 + compute_distance(text, code) ** 2
    assert terms["quantization"] == approximate(quantization / N) and flip_count > 0
    assert terms["labels"] == approximate(compute_reference_l1(method, v, t))
    assert terms["pairwise"] == approximate(compute_likelihood(config, (v, t)))


def test_cmdn():
    method, config, terms, v, t = compute_terms("cmdn")
    batch, errors = make_small_case("cmdn")[1], {"intra": [], "inter": [], "bimodal": []}
    for i in range(N):
        inputs = [
            method.image.scaler(to_float64(batch.image[i])),
            method.text.scaler(to_float64(batch.text[i])),
        ]
        towers = zip((method.image, method.text), inputs, strict=True)
        hidden = [np.maximum(apply_network(tower.layers[0], x), 0) for tower, x in towers]
        for decoder, h, x in zip(method.intra_decoders, hidden, inputs, strict=True):
            errors["intra"].extend(apply_network(decoder, h[:5]) - x)
        joint = expit(apply_network(method.joint_encoder, np.concatenate([h[5:] for h in hidden])))
        errors["inter"].extend(apply_network(method.joint_decoder, joint) - np.concatenate(inputs))
        for z in (v[i], t[i]):
            errors["bimodal"].extend(
                apply_network(method.bimodal_decoder, normalize(z)) - np.concatenate(hidden)
            )
    for name, values in errors.items():
        assert terms[name] == approximate(np.mean(np.square(values)))
    logits = [
        [config.logit_scale * apply_network(method.classifier, normalize(row)) for row in z] for z in (v, t)
    ]
    assert terms["labels"] == approximate(sum(map(compute_reference_entropy, logits)))


@pytest.mark.parametrize("method", ["gch", "cpah", "ms2gah", "gcdh"])
def test_without_hash_bits_there_is_no_quantization(method):
    assert "quantization" not in compute_terms(method)[2]
