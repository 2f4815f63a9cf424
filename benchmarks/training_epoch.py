"""An epoch of DSCGCN's `paper` recipe on MIRFlickr's real labels, beside the obvious way to write it."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator

import scipy.io
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.harness import Row, get_data_directory, measure_min_seconds
from benchmarks.training_data import write_synthetic_dataset
from xmr.methods.base import Batch
from xmr.methods.graphs import LabelSetGraph, normalize_adjacency
from xmr.training.config import resolve_config
from xmr.training.data import TrainingData
from xmr.training.loop import backpropagate_terms, build_method
from xmr.training.precision import enable_fast_float32, make_autocast
from xmr.training.state import TrainingState

CPU = torch.device("cpu")


class DenseSetGraph(LabelSetGraph):
    """The same maths with a sets x sets adjacency."""

    def forward(self) -> Tensor:
        factor = self.compute_factor()
        adjacency = (torch.eye(len(factor)) + normalize_adjacency(factor @ factor.T)) / 2
        nodes = self.sets / self.sets.sum(dim=1, keepdim=True) @ self.vectors
        return self.network(self.network.first(adjacency @ nodes), adjacency.matmul)


def take_step(state: TrainingState, batch: Batch) -> None:
    rows = len(batch.labels)
    with make_autocast(state.config, CPU):
        terms = state.method(batch)
    backpropagate_terms(terms, state.method.weights, rows, rows)
    state.apply_step(progress=0.5, stride=0.01)


def run(quick: bool) -> Iterator[Row]:
    labels = scipy.io.loadmat(get_data_directory() / "mirflickr25k" / "mirflickr25k-lall.mat")["LAll"] > 0
    dataset = write_synthetic_dataset("mirflickr", labels[:4000] if quick else labels, (4096, 1386))
    manifest = dataset.manifest.model_copy(update={"benchmark": "mirflickr"})
    config = resolve_config("dscgcn", "paper", {}, manifest)
    data = TrainingData.load(dataset, config)
    factored = build_method(config, data)
    dense = copy.deepcopy(factored)
    dense.set_graph.__class__ = DenseSetGraph
    torch.testing.assert_close(dense.set_graph(), factored.set_graph(), atol=1e-4, rtol=1e-3)

    [(full_batch, _)] = data.iterate_batches(data.pair_count, [0], CPU)
    items = TensorDataset(full_batch.image, full_batch.text, full_batch.labels, full_batch.set_indices)
    per_sample = iter(DataLoader(items, config.batch_size, shuffle=True))
    batches = data.iterate_batches(config.batch_size, [0], CPU)
    factored_state, dense_state = TrainingState(factored, config), TrainingState(dense, config)
    bfloat16_state = TrainingState(
        copy.deepcopy(factored), config.model_copy(update={"precision": "bfloat16"})
    )
    baseline, routed, *seconds = measure_min_seconds(
        lambda: take_step(dense_state, Batch(*next(per_sample))),
        enable_fast_float32()(lambda: take_step(dense_state, Batch(*next(per_sample)))),
        enable_fast_float32()(lambda: take_step(factored_state, next(batches)[0])),
        enable_fast_float32()(lambda: take_step(bfloat16_state, next(batches)[0])),
        repeats=2 if quick else 6,
    )
    steps, sets = math.ceil(data.pair_count / config.batch_size), len(data.statistics.label_sets)
    for variant, step, target in zip(("", ", precision=bfloat16"), seconds, (2, None), strict=True):
        yield Row(
            f"DSCGCN epoch, paper recipe{variant}, {data.pair_count:,} pairs, {sets:,} label sets",
            "s",
            steps * step,
            steps * baseline,
            against="a dense graph and a per-sample DataLoader, in float32 with the same fused Adam",
            lower_is_better=True,
            target=target,
            note=f"{steps} times the best step; synthetic 4,096-d and 1,386-d features; "
            f"with xmr's choice of float32 routines the baseline takes {steps * routed:.0f} s",
        )
