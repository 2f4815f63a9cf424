"""Datasets without labels, without pairs, or with outliers."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.samples import make_synthetic_arrays, publish_arrays
from tests.training.runs import make_config, train_model
from xmr.core.storage import Location
from xmr.model import pair_metrics
from xmr.model.model import Model, normalize_rows
from xmr.training.data import TrainingData
from xmr.training.dataset_scan import read_validation_pairs
from xmr.training.rankings import pair_space


def remove_labels(arrays):
    return arrays | {"labels": arrays["labels"][:, :0], "label_names": arrays["label_names"][:0]}


def remove_features(dataset, column, mask):
    [file] = dataset.files
    table = pq.read_table(file.path)
    field, missing = table.schema.field(column), None if column == "image_features" else []
    values = [
        missing if removed else row for row, removed in zip(table[column].to_pylist(), mask, strict=True)
    ]
    table = table.set_column(table.schema.get_field_index(column), field, pa.array(values, field.type))
    is_pair = [bool(row["image_features"] and row["text_features"]) for row in table.to_pylist()]
    table = table.select([name for name in table.column_names if name != "is_pair"])
    table = table.append_column("is_pair", pa.array(is_pair))
    pq.write_table(table, file.path, row_group_size=40)


def test_pairs_without_labels_give_the_item_ranking(home):
    dataset = publish_arrays("unlabelled", remove_labels(make_synthetic_arrays()))
    result = train_model(dataset)
    metrics = pair_metrics.evaluate_rankings(result.model, dataset.read("test"))
    assert metrics["labels"] is None and metrics["default"] == metrics["item"]
    assert metrics["item"]["recall@1"] > 0.8 and result.score == result.recall > 0.9


def test_rows_that_are_not_pairs_are_skipped(dataset):
    train, rows = dataset.read("train"), np.arange(240)
    remove_features(dataset, "image_features", rows < 50)
    remove_features(dataset, "text_features", rows % 7 == 0)
    expected = train.take(np.flatnonzero([int(id) >= 50 and int(id) % 7 > 0 for id in train.ids]))
    data = TrainingData.load(dataset, make_config(dataset))
    [(batch, _)] = data.iterate_batches(1000, [0], "cpu")
    actual = np.hstack([batch.image.numpy(), batch.text.numpy(), batch.labels.numpy()])
    assert sorted(actual.tolist()) == sorted(
        np.hstack([expected.image, expected.text, expected.labels]).tolist()
    )


@pytest.mark.parametrize("pair_count", [0, 1])
def test_too_few_pairs_give_an_untrained_model(dataset, pair_count):
    test = dataset.read("test")
    remove_features(dataset, "image_features", np.arange(240) >= pair_count)
    result = train_model(dataset)
    assert (result.score, result.recall, result.history) == (None, None, [])
    assert len(read_validation_pairs(dataset)) == pair_count
    image, text = (vectors.spaces["embedding"] for vectors in pair_metrics.project_pairs(result.model, test))
    assert text @ text.T == pytest.approx(normalize_rows(test.text) @ normalize_rows(test.text).T, abs=1e-5)
    assert not (image @ text.T).any()


@pytest.mark.parametrize("has_labels", [True, False])
def test_a_residual_that_lowers_validation_recall_is_dropped(home, has_labels):
    """Training texts are permuted in their columns, so the residual learns a map that fails on validation."""
    arrays = make_synthetic_arrays(items=900) | {"aligned": np.array(True)}
    text = arrays["image"] + np.random.default_rng(0).normal(0, 3, (900, 24)).astype(np.float32)
    arrays["text"] = np.where((arrays["split"] == "train")[:, None], text[:, ::-1], text)
    dataset = publish_arrays("shifted", arrays if has_labels else remove_labels(arrays))
    validation, statistics = dataset.read("val"), TrainingData.load(dataset, make_config(dataset)).statistics
    pretrained = pair_metrics.evaluate_ranking(Model.build_zero_shot([]), validation)
    assert (
        pair_metrics.evaluate_ranking(train_model(dataset, epochs=1).model, validation, "item") == pretrained
    )
    residual = pair_space._fit_residual(make_config(dataset), statistics)
    assert pair_space._compute_recalls(residual, statistics, validation)[0] < pretrained["recall@1"]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("settings", [{}, {"standardize": False, "heads": False}, {"method": "cca"}])
@pytest.mark.parametrize("non_negative", [False, True])
def test_one_outlier_of_any_size_does_no_harm(home, settings, non_negative):
    def compute_map(outlier=None, row=0):
        arrays = make_synthetic_arrays()
        arrays["image"] += 30 * non_negative
        if outlier:
            arrays["image"][row, 0] = outlier
        dataset = publish_arrays("outlier", arrays)
        return pair_metrics.evaluate_ranking(train_model(dataset, **settings).model, dataset.read("test"))[
            "map"
        ]

    expected = compute_map()
    for outlier, row in ((300, 0), (3e12, 0), (-3e38, 0), (3e38, 4)):  # row 4 is in the validation split
        assert compute_map(outlier, row) > expected - 0.02


def test_search_settings_survive_storage(tmp_path):
    search = {"weights": {"text": {"image": 0.5}}}
    Model.build_zero_shot([]).replace(search=search).save(Location.of(tmp_path))
    assert Model.load(Location.of(tmp_path)).search == search
