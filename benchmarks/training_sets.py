"""How training grows with the number of label sets, and its memory at MS-COCO's size."""

from __future__ import annotations

import itertools
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.harness import Row, measure_min_seconds, measure_usage
from benchmarks.training_data import sample_coco_labels, write_synthetic_dataset
from benchmarks.training_epoch import CPU, take_step
from xmr.data.dataset import Dataset
from xmr.training.config import resolve_config
from xmr.training.data import TrainingData
from xmr.training.loop import build_method, fit
from xmr.training.state import TrainingState


def measure_step_cost(dataset: Dataset, data: TrainingData, sets: int) -> tuple[float, float]:
    """The seconds of a step with this many nodes, and the megabytes that it keeps for its backward pass."""
    config = resolve_config("dscgcn", "default", {"max_sets": sets, "batch_size": 128}, dataset.manifest)
    state = TrainingState(build_method(config, data), config)
    assert len(state.method.set_graph.sets) == sets
    batch, _ = next(data.iterate_batches(config.batch_size, [0], CPU))
    saved_bytes = {}

    def record_tensor(tensor: torch.Tensor) -> torch.Tensor:
        saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        take_step(state, batch)
    return measure_min_seconds(lambda: take_step(state, batch), repeats=10)[0], sum(
        saved_bytes.values()
    ) / 1e6


def measure_peak_mb(dataset: Dataset, recipe: str, streamed: bool) -> tuple[float, int]:
    """One epoch and the rankings, or for the far slower `paper` recipe, two steps."""
    manifest = dataset.manifest.model_copy(update={"benchmark": "coco"})
    config = resolve_config("dscgcn", recipe, {"epochs": 1}, manifest)
    with measure_usage() as usage:
        data = (
            TrainingData(dataset, config, free_bytes={}) if streamed else TrainingData.load(dataset, config)
        )
        if recipe == "default":
            fit(config, data)
        else:
            state = TrainingState(build_method(config, data), config)
            for batch, _ in itertools.islice(data.iterate_batches(config.batch_size, [0], CPU), 2):
                take_step(state, batch)
    return usage.peak_mb, len(data.statistics.label_sets)


def run(quick: bool) -> Iterator[Row]:
    narrow = write_synthetic_dataset("sets", sample_coco_labels(250_000), (64, 64))
    data = TrainingData.load(narrow, resolve_config("dscgcn", "default", {}))
    few, many = measure_step_cost(narrow, data, 2400), measure_step_cost(narrow, data, 24_000)
    for what, unit, small, large in zip(("time", "memory"), ("s", "MB"), few, many, strict=True):
        yield Row(
            f"Step {what}, 24,000 label sets against 2,400",
            "times",
            large / small,
            lower_is_better=True,
            target=10,
            note=f"{large:.3g} {unit} against {small:.3g}; narrow features, so the graph is most of the step",
        )

    pairs = 10_000 if quick else 122_000
    coco = write_synthetic_dataset("coco", sample_coco_labels(pairs), (4096, 2000))
    for recipe, streamed in (("default", False), ("default", True), ("paper", False)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            peak, sets = fresh.submit(measure_peak_mb, coco, recipe, streamed).result()
        yield Row(
            f"Training memory, {recipe} recipe, {pairs:,} pairs, {'streamed' if streamed else 'in memory'}",
            "MB",
            peak,
            lower_is_better=True,
            target=6000,
            note=f"80 labels in {sets:,} sets; synthetic 4,096-d and 2,000-d features",
        )
