import numpy as np
import pytest
import torch

from tests.samples import make_synthetic_arrays, publish_arrays
from tests.training.runs import make_config, rewrite_dataset, serialize_model
from xmr.training import data, dataset_scan
from xmr.training.data import TrainingData
from xmr.training.loop import fit

CPU = torch.device("cpu")


def list_batches(loaded, size=32, seed=0):
    return [batch for batch, _ in loaded.iterate_batches(size, [seed], CPU)]


@pytest.mark.parametrize("memory", [0, np.inf])
def test_an_epoch_holds_each_training_item_once_with_its_labels_and_one_of_its_texts(
    dataset, monkeypatch, memory
):
    monkeypatch.setattr(data, "WINDOW_BYTES", 10_000)
    train = rewrite_dataset(dataset, group_rows=25, captions=3).read("train")
    loaded = TrainingData(dataset, make_config(dataset), {"cpu": memory})
    item_indices = {row.tobytes(): item for item, row in enumerate(train.image)}
    text_indices = {row.tobytes(): text for text, row in enumerate(train.text)}
    used_texts = set()
    for seed in range(25):
        batches = list_batches(loaded, seed=seed)
        items = [item_indices[row.numpy().tobytes()] for batch in batches for row in batch.image]
        texts = [text_indices[row.numpy().tobytes()] for batch in batches for row in batch.text]
        assert sorted(items) == list(range(len(train))) != items
        assert train.text_owners[texts].tolist() == items
        assert np.array_equal(torch.cat([batch.labels for batch in batches]), train.labels[items])
        used_texts |= set(texts)
    assert len(used_texts) == len(train.text)


def test_there_is_no_last_batch_of_one(dataset):
    loaded = TrainingData.load(dataset, make_config(dataset))
    assert [len(batch.image) for batch in list_batches(loaded, size=loaded.pair_count - 1)] == [80, 80]


def test_streaming_trains_the_same_model_and_holds_little(dataset, monkeypatch, tmp_path):
    monkeypatch.setattr(data, "WINDOW_BYTES", 6000)
    config = make_config(rewrite_dataset(dataset, group_rows=20))
    resident = TrainingData.load(dataset, config)
    monkeypatch.setattr(data, "_get_free_memory", lambda: resident.byte_count)
    streamed = TrainingData.load(dataset, config)
    assert resident.is_resident and not streamed.is_resident
    assert (
        max(len(rows.image) for rows, _ in streamed._iterate_windows(np.random.default_rng(0)))
        < resident.pair_count / 3
    )
    assert serialize_model(fit(config, streamed).model, tmp_path) == serialize_model(
        fit(config, resident).model, tmp_path
    )


def publish_without_validation(items):
    arrays = make_synthetic_arrays(items)
    arrays["split"][:] = "train"
    return publish_arrays("d", arrays)


def test_a_tenth_is_held_out_for_validation_whatever_the_seed_and_stays_as_rows_are_added(home):
    dataset = publish_without_validation(200)
    loaded = TrainingData.load(dataset, make_config(dataset, seed=5))
    assert (loaded.pair_count, len(loaded.validation), loaded.statistics.set_counts.sum()) == (180, 20, 180)
    assert not set(loaded.validation.ids) & set(loaded.statistics.sample.ids)
    assert list(dataset_scan.read_validation_pairs(dataset).ids) == list(loaded.validation.ids)
    assert (
        len(
            set(dataset_scan.read_validation_pairs(publish_without_validation(220)).ids)
            & set(loaded.validation.ids)
        )
        >= 17
    )


def test_the_paper_recipe_trains_on_the_whole_training_split(home):
    dataset = publish_without_validation(200)
    config = make_config(dataset, "smcr", "paper", epochs=1)
    loaded = TrainingData.load(dataset, config)
    assert (loaded.pair_count, loaded.validation, fit(config, loaded).score) == (200, None, None)


def test_the_samples_are_bounded_and_the_label_sets_are_complete(dataset, monkeypatch):
    monkeypatch.setattr(dataset_scan, "MAX_VALIDATION_PAIRS", 7)
    monkeypatch.setattr(dataset_scan, "MAX_SAMPLE_PAIRS", 30)
    loaded = TrainingData.load(rewrite_dataset(dataset, group_rows=50), make_config(dataset))
    assert (len(loaded.validation), len(loaded.statistics.sample), loaded.pair_count) == (7, 30, 160)
    sets, counts = np.unique(dataset.read("train").labels, axis=0, return_counts=True)
    actual = dict(zip(map(bytes, loaded.statistics.label_sets), loaded.statistics.set_counts, strict=True))
    assert actual == dict(zip(map(bytes, sets), counts, strict=True))
    assert list(loaded.statistics.set_counts) == sorted(counts, reverse=True)
