import numpy as np
import pytest
import torch

from tests.samples import make_synthetic_arrays, publish_arrays
from tests.training.runs import (
    TOWERS_ONLY,
    drop_seconds,
    make_config,
    rewrite_dataset,
    serialize_model,
    train_model,
)
from xmr.core.errors import RunError, UserError
from xmr.core.storage import Location
from xmr.methods import losses
from xmr.methods.registry import METHODS
from xmr.model import pair_metrics
from xmr.training.data import TrainingData
from xmr.training.loop import build_method, fit, run_epoch
from xmr.training.result import TrainingResult
from xmr.training.state import TrainingState
from xmr.training.validation import EpochValidator

PAPER = {"recipe": "paper", "graph_width": 16, "text_mlp": [24], "text_mlp_epochs": 2, "lr": 3e-3}


def compute_map_gain(training_result, dataset, ranking):
    test = dataset.read("test")
    return (
        pair_metrics.evaluate_ranking(training_result.model, test, ranking)["map"]
        - pair_metrics.describe_gallery(test)["chance"]
    )


def test_zeroshot_ranks_by_the_encoders_own_cosine(home):
    arrays = make_synthetic_arrays()
    dataset = publish_arrays("aligned", arrays | {"text": 3 * arrays["image"], "aligned": np.array(True)})
    training_result = train_model(dataset, "zeroshot")
    assert (training_result.history, training_result.recall) == ([], 1)
    assert pair_metrics.evaluate_ranking(training_result.model, dataset.read("test"))["recall@1"] == 1


def test_the_paper_recipe_keeps_the_last_epoch_and_ranks_by_embedding_alone(dataset):
    training_result = train_model(dataset, **PAPER | {"epochs": 12})
    assert (training_result.best_epoch, training_result.model.rankings) == (12, ("default", "embedding"))
    assert (training_result.model.image.scaler.scale == 1).all() and {
        record["lr"] for record in training_result.history
    } == {3e-3}
    assert compute_map_gain(training_result, dataset, "embedding") > 0.3


def test_the_text_mlp_is_trained_first_and_then_frozen(dataset):
    def train_first_layer(**settings):
        return train_model(dataset, **PAPER | settings).model.text.tower[0].weight

    assert np.array_equal(train_first_layer(epochs=1), train_first_layer(epochs=3))
    assert not np.array_equal(train_first_layer(epochs=1), train_first_layer(epochs=1, text_mlp_epochs=1))


def test_the_discriminator_takes_one_step_for_every_k_of_the_towers(dataset):
    config = make_config(dataset, "smcr", k=3, batch_size=16)
    data = TrainingData.load(dataset, config)
    state = TrainingState(method := build_method(config, data), config)
    run_epoch(state, method, data, torch.device("cpu"), epoch=0)
    towers, discriminator = state.optimizers.values()
    assert discriminator.parameters[0] is next(method.discriminator.parameters())
    assert (towers.state["step"][0], discriminator.state["step"][0]) == (10, 3)


def test_the_exported_model_is_the_best_epoch_on_validation(dataset, monkeypatch):
    real, scores = EpochValidator.__call__, iter([0.1, 0.9, 0.5, 0.2])
    monkeypatch.setattr(EpochValidator, "__call__", lambda *given: real(*given) | {"val/score": next(scores)})
    training_result = train_model(dataset)
    exported = pair_metrics.evaluate_ranking(training_result.model, dataset.read("val"), "embedding")["map"]
    matches = [abs(record["val/embedding"] - exported) < 1e-4 for record in training_result.history]
    assert (training_result.best_epoch, matches) == (2, [False, True, False, False])


def test_the_test_split_has_no_influence(home, tmp_path):
    arrays = make_synthetic_arrays()
    altered = {name: array.copy() for name, array in arrays.items()}
    for name in ("image", "text", "labels"):
        altered[name][arrays["split"] == "test"] = 1
    first, second = (train_model(publish_arrays("d", a)).model for a in (arrays, altered))
    assert serialize_model(first, tmp_path) == serialize_model(second, tmp_path)


def test_a_seed_repeats_a_run_and_leaves_the_callers_random_state_alone(dataset, tmp_path):
    before = torch.get_rng_state()
    first, again, other = (
        serialize_model(train_model(dataset, seed=seed).model, tmp_path) for seed in (1, 1, 2)
    )
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "settings",
    [{}, {"method": "smcr"}, {"method": "dscmr"}, {"method": "cmdn", "first_stage": 0.5}, PAPER, {"lr": 0.3}],
)
def test_a_resumed_run_ends_with_the_same_bits(dataset, tmp_path, settings):
    config = make_config(dataset, **settings)
    data = TrainingData.load(dataset, config)
    whole = fit(config, data, on_epoch=lambda record, save: save(tmp_path / str(record["epoch"])))
    for epoch in (1, 3, 4):
        seen = []
        resumed = fit(
            config, data, checkpoint=tmp_path / str(epoch), on_epoch=lambda r, _, seen=seen: seen.append(r)
        )
        assert [record["epoch"] for record in seen] == list(range(epoch + 1, 5))
        assert serialize_model(resumed.model, tmp_path) == serialize_model(whole.model, tmp_path)
        assert drop_seconds(resumed.history) == drop_seconds(whole.history)


def test_a_checkpoint_of_other_settings_is_refused(dataset, tmp_path):
    data = TrainingData.load(dataset, make_config(dataset))
    fit(make_config(dataset), data, on_epoch=lambda _, save: save(tmp_path))
    with pytest.raises(UserError, match="other settings"):
        fit(make_config(dataset, lr=0.5), data, checkpoint=tmp_path)


def test_a_result_survives_storage(dataset, tmp_path):
    training_result = train_model(dataset)
    training_result.save(Location.of(tmp_path))
    loaded = TrainingResult.load(Location.of(tmp_path))
    assert (loaded.history, loaded.best_epoch, loaded.score) == (
        training_result.history,
        training_result.best_epoch,
        training_result.score,
    )
    assert np.array_equal(
        loaded.diagnostics["label_adjacency"], training_result.diagnostics["label_adjacency"]
    )
    assert pair_metrics.compute_selection_score(loaded.model, dataset.read("val")) == (
        training_result.score,
        training_result.recall,
    )


def test_a_non_finite_loss_stops_the_run_with_its_name(dataset, monkeypatch):
    real = losses.compute_similarity_gap
    monkeypatch.setattr(losses, "compute_similarity_gap", lambda *arguments: real(*arguments) * torch.nan)
    with pytest.raises(RunError, match="loss L4_similarity became non-finite in epoch 1"):
        train_model(dataset)


def test_a_run_that_diverges_stops(dataset):
    with pytest.raises(RunError, match="non-finite"):
        train_model(dataset, lr=1e30)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_both_precisions_learn(dataset, precision):
    assert compute_map_gain(train_model(dataset, epochs=15, precision=precision), dataset, "embedding") > 0.35


def make_single_label(arrays):
    arrays["labels"] = np.eye(5, dtype=np.uint8)[arrays["labels"].argmax(axis=1)]


def make_rare_labels(arrays):
    """One label has no training item and another has one."""
    arrays["labels"][arrays["split"] == "train", 3:] = 0
    arrays["labels"][0, 3] = 1


def remove_some_labels(arrays):
    arrays["labels"][::5] = 0


def remove_validation_labels(arrays):
    arrays["labels"][arrays["split"] == "val"] = 0


def remove_validation_split(arrays):
    arrays["split"][arrays["split"] == "val"] = "train"


def remove_label_vectors(arrays):
    del arrays["label_vectors"]


def make_degenerate_features(arrays):
    """Counts in the texts; in the images, a constant column and a row of zeros."""
    arrays["text"] = np.round(np.abs(arrays["text"] + 3))
    arrays["image"][:, 0], arrays["image"][1] = 0, 0


def keep_fifty_items(arrays):
    arrays.update({name: arrays[name][:50] for name in ("image", "text", "labels", "split")})


@pytest.mark.parametrize("method", ["dscgcn", "smcr"])
@pytest.mark.parametrize(
    "change",
    [
        *(make_single_label, make_rare_labels, remove_some_labels, remove_validation_labels),
        *(remove_validation_split, remove_label_vectors, make_degenerate_features, keep_fifty_items),
    ],
)
def test_degenerate_datasets_still_train_well(home, change, method):
    change(arrays := make_synthetic_arrays())
    dataset = publish_arrays("degenerate", arrays)
    training_result = train_model(
        dataset, method, epochs=12 if len(arrays["image"]) > 50 else 60, **TOWERS_ONLY
    )
    assert compute_map_gain(training_result, dataset, "labels") > 0.15
    probabilities = training_result.model.project(arrays["text"], "text").probabilities
    assert ((probabilities >= 0) & (probabilities <= 1)).all()
    if change is make_single_label:
        assert probabilities.sum(axis=1) == pytest.approx(1, abs=1e-4)


def test_items_with_several_captions_train_well(dataset):
    assert (
        compute_map_gain(
            train_model(rewrite_dataset(dataset, captions=3), epochs=12, **TOWERS_ONLY), dataset, "default"
        )
        > 0.35
    )


@pytest.mark.parametrize("method", [name for name in METHODS if name != "zeroshot"])
def test_the_smallest_dataset_gives_a_model(home, method):
    arrays = make_synthetic_arrays(items=3, labels=1)
    training_result = train_model(publish_arrays("three", arrays), method, hash_bits=8)
    assert all(
        np.isfinite(rows).all()
        for rows in training_result.model.project(arrays["image"], "image").spaces.values()
    )
