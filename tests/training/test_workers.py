"""Two real processes joined by gloo, against one. Run as a script, this file is one of the two."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.samples import make_synthetic_arrays, publish_arrays
from tests.training.runs import NETWORKS, drop_seconds, make_config, serialize_model
from xmr.data.dataset import Dataset
from xmr.training.data import TrainingData
from xmr.training.loop import backpropagate_terms, build_method, fit, wrap_for_ddp

EXACT = {"dropout": 0, "noise": 0, "precision": "float32"}
SETTINGS = {"algcn": {"edge_noise": 0}, "gcdh": {"hash_bits": 16}, "gch": {"hash_bits": 16}}
PRETRAINED = EXACT | {"text_mlp": [24], "text_mlp_epochs": 1}


def compute_gradients(dataset, name):
    """Of one global batch of 23 rows, which two workers cannot split evenly."""
    config = make_config(dataset, name, **EXACT, **SETTINGS.get(name, {}))
    data = TrainingData.load(dataset, config)
    method = build_method(config, data)
    batch, total = next(data.iterate_batches(23, [0], torch.device("cpu")))
    assert total == 23
    network = wrap_for_ddp(method)
    backpropagate_terms(network(batch), method.weights, len(batch.labels), total)
    return {key: parameter.grad.clone() for key, parameter in method.named_parameters()}


def train_history(dataset):
    config = make_config(dataset, **PRETRAINED)
    return drop_seconds(fit(config, TrainingData.load(dataset, config)).history)


def run_worker(rank, directory):
    torch.distributed.init_process_group("gloo", f"file://{directory}/rendezvous", rank=rank, world_size=2)
    dataset, output_directory = Dataset.open("shared"), directory / str(rank)
    output_directory.mkdir()
    for name in NETWORKS:
        save_file(compute_gradients(dataset, name), output_directory / name)
    (output_directory / "history").write_text(json.dumps(train_history(dataset)))
    config = make_config(dataset, "smcr")
    data = TrainingData.load(dataset, config)
    whole = fit(
        config, data, on_epoch=lambda record, save: rank == 0 and save(directory / f"at{record['epoch']}")
    )
    serialize_model(whole.model, output_directory / "whole")
    serialize_model(fit(config, data, checkpoint=directory / "at2").model, output_directory / "resumed")
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def shared_dataset(session_home):
    arrays = make_synthetic_arrays()
    arrays["labels"][::7] = 0
    return publish_arrays("shared", arrays)


@pytest.fixture(scope="module")
def results(shared_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("workers")
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, str(rank), directory],
            env=environment,
            cwd=Path(__file__).parents[2],
        )
        for rank in (0, 1)
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return directory


@pytest.mark.parametrize("name", NETWORKS)
def test_two_workers_have_the_gradients_of_one(shared_dataset, results, name):
    for rank in "01":
        torch.testing.assert_close(
            load_file(results / rank / name), compute_gradients(shared_dataset, name), atol=1e-5, rtol=1e-4
        )


def test_two_workers_log_the_losses_and_validation_scores_of_one(shared_dataset, results):
    first, second = (json.loads((results / rank / "history").read_text()) for rank in "01")
    assert first == second
    for distributed_record, single_record in zip(first, train_history(shared_dataset), strict=True):
        assert distributed_record.keys() == single_record.keys()
        assert np.array(list(distributed_record.values())) == pytest.approx(
            list(single_record.values()), abs=2e-3
        )


def test_all_workers_end_with_one_model_and_a_resume_with_the_same(results):
    models = [
        (results / rank / run / "model.safetensors").read_bytes()
        for rank in "01"
        for run in ("whole", "resumed")
    ]
    assert len(set(models)) == 1


if __name__ == "__main__":
    run_worker(int(sys.argv[1]), Path(sys.argv[2]))
