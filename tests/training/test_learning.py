"""Each test has a control: the same run with the component under test switched off."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from tests.samples import make_synthetic_arrays, publish_arrays
from tests.training.runs import NETWORKS, TOWERS_ONLY, make_config, train_model
from xmr.core.storage import Location
from xmr.methods.registry import METHODS
from xmr.model import pair_metrics
from xmr.model.model import Model, normalize_rows
from xmr.training import loop
from xmr.training.data import TrainingData

NO_LOSSES = {"l1": 0, "l2": 0, "l3": 0, "l4": 0}


def compute_map(dataset, ranking, model):
    return pair_metrics.evaluate_ranking(model, dataset.read("test"), ranking, metrics=["map"])["map"]


@pytest.mark.parametrize("method", NETWORKS)
def test_the_towers_learn_the_embedding_and_the_labels(dataset, method):
    trained = train_model(dataset, method, epochs=15, **TOWERS_ONLY).model
    control = train_model(dataset, method, epochs=1, lr=1e-12, **TOWERS_ONLY).model
    for ranking in ("embedding", "labels"):
        assert compute_map(dataset, ranking, trained) > 0.75 > 0.65 > compute_map(dataset, ranking, control)


@pytest.mark.parametrize("method", ["cca", "untrained", "scm", "seph", "jfssl"])
def test_a_closed_form_method_learns_from_the_pairing(home, method):
    arrays = make_synthetic_arrays()
    shuffled = arrays["text"].copy()
    shuffled[arrays["split"] == "train"] = shuffled[arrays["split"] == "train"][::-1]
    dataset, control = (
        publish_arrays("paired", arrays),
        publish_arrays("shuffled", arrays | {"text": shuffled}),
    )
    assert compute_map(dataset, "embedding", train_model(dataset, method).model) > 0.7
    assert compute_map(dataset, "embedding", train_model(control, method).model) < 0.6


@pytest.mark.parametrize("loss", NO_LOSSES)
def test_each_dscgcn_loss_alone_aligns_the_modalities(dataset, loss):
    """L1 and L2 act only through the two graphs. In the control, only the label head trains the towers."""
    model = train_model(dataset, epochs=15, **NO_LOSSES | {loss: 1}).model
    control = train_model(dataset, epochs=15, **NO_LOSSES).model
    assert compute_map(dataset, "embedding", model) > compute_map(dataset, "embedding", control) + 0.1


@pytest.mark.parametrize(("term", "setting"), [("L_imi", "alpha"), ("L_con", "beta")])
def test_each_smcr_loss_is_minimized(dataset, term, setting):
    loss, control = (
        train_model(dataset, "smcr", epochs=10, heads=False, **{setting: weight}).history[-1][f"loss/{term}"]
        for weight in (1, 0)
    )
    assert loss < 0.8 * control


def test_the_reversed_gradient_makes_the_modalities_harder_to_discriminate(dataset):
    settings = {"epochs": 15, "heads": False, "alpha": 0, "beta": 0, "k": 1, "lr": 1e-3}
    loss, control = (
        train_model(dataset, "smcr", adversarial=weight, **settings).history[-1]["loss/L_adv"]
        for weight in (1, 0)
    )
    assert loss > control + 0.15


def test_cmdn_uses_labels_only_in_its_second_stage(dataset):
    def train_losses(first_stage):
        history = train_model(dataset, "cmdn", epochs=12, first_stage=first_stage).history
        return np.array([record["loss/labels"] for record in history])

    staged, control = train_losses(0.5), train_losses(0)
    assert control[5] < staged[0] - 0.3 < staged[5] and staged[-1] < staged[5] - 0.1


def test_the_kernel_predicts_labels_and_stores_no_training_features(dataset):
    model, control = (train_model(dataset, epochs=1, lr=1e-12, landmarks=count).model for count in (1000, 0))
    assert compute_map(dataset, "labels", model) > compute_map(dataset, "labels", control) + 0.2
    rows = normalize_rows(model.text.scaler(dataset.read("train").text))
    assert (rows @ model.text.head.kernel.landmarks).max() < 0.99


def test_the_label_graphs_classifiers_score_labels(dataset):
    """With `head_weight=0` the linear head stays random."""
    model, control = (
        train_model(
            dataset, epochs=15, head_weight=0, stacking_ridge=2, classifier_scores=is_used, **TOWERS_ONLY
        ).model
        for is_used in (True, False)
    )
    assert compute_map(dataset, "labels", model) > compute_map(dataset, "labels", control) + 0.1


def test_a_label_without_training_items_is_scored_from_its_name(home):
    rng = np.random.default_rng(0)
    arrays = make_synthetic_arrays(items=600, labels=8)
    vectors = rng.normal(size=(8, 16)).astype(np.float32)
    arrays |= {"label_vectors": vectors, "text": arrays["labels"] @ vectors + rng.normal(size=(600, 16))}
    arrays["labels"][arrays["split"] != "test", 0] = 0
    arrays["labels"][arrays["split"] == "train", 1] = 0  # validation can calibrate on this label
    dataset = publish_arrays("unseen", arrays)
    test = dataset.read("test")

    def compute_auc(**settings):
        probabilities = (
            train_model(dataset, epochs=8, **settings).model.project(test.text, "text").probabilities
        )
        return roc_auc_score(test.labels[:, 0], probabilities[:, 0])

    assert compute_auc() > 0.9 > 0.8 > compute_auc(name_scores=False, classifier_scores=False)


@pytest.mark.parametrize("method", [name for name in METHODS if name != "zeroshot"])
def test_hash_codes_keep_most_of_the_embeddings_map(dataset, method, tmp_path):
    settings = {"epochs": 15, "heads": False} if method in NETWORKS else {}
    train_model(dataset, method, hash_bits=32, **settings).model.save(Location.of(tmp_path))
    model, test = Model.load(Location.of(tmp_path)), dataset.read("test")
    codes = model.project(test.image, "image").spaces["hash"]
    assert codes.shape == (len(test), 32) and set(codes.ravel()) == {
        np.float32(s * 32**-0.5) for s in (1, -1)
    }
    metrics = pair_metrics.evaluate_rankings(model, test)
    assert metrics["hash"]["map"] > max(0.85 * metrics["embedding"]["map"], 0.65)


@pytest.mark.parametrize("method", ["gch", "cpah", "ms2gah", "gcdh"])
def test_a_code_loss_moves_the_outputs_towards_their_signs(dataset, method):
    settings = {"epochs": 20, "heads": False, "hash_bits": 16}
    loss, control = (
        train_model(dataset, method, quantization=weight, **settings).history[-1]["loss/quantization"]
        for weight in (10, 0)
    )
    assert loss < 0.8 * control


@pytest.mark.parametrize("method", NETWORKS)
def test_the_exported_embedding_is_the_one_that_was_validated(dataset, method):
    config = make_config(dataset, method, epochs=2, heads=False)
    result = loop.fit(config, TrainingData.load(dataset, config))
    assert result.score == pytest.approx(result.history[result.best_epoch - 1]["val/embedding"], abs=1e-4)
