"""The training part of `benchmarks.gpu`: the same runs on the CPU, and on a GPU with DDP over NCCL."""

from __future__ import annotations

import argparse
import contextlib
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from benchmarks.training_data import write_synthetic_dataset
from xmr.core import workspace
from xmr.core.encoder_spec import EncoderPair, EncoderSpec
from xmr.data.dataset import SPLITS, Dataset, DatasetManifest, build_item_schema
from xmr.model import pair_metrics
from xmr.training import workers
from xmr.training.config import resolve_config
from xmr.training.data import TrainingData
from xmr.training.loop import fit


class ForcedWorldSize(int):
    """The value 1, which fails the comparisons by which a single worker skips DDP and the collectives."""

    def __eq__(self, other: object) -> bool:
        return False

    def __gt__(self, other: int) -> bool:
        return other <= 1


@contextlib.contextmanager
def force_distributed(device: str) -> Iterator[None]:
    backend = "gloo" if device == "cpu" else "nccl"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    try:
        with mock.patch.object(workers, "get_world_size", lambda: ForcedWorldSize(1)):
            yield
    finally:
        distributed.destroy_process_group()


def import_features(file: Path) -> Dataset:
    """Write the dataset directly, since `prepare` imports libraries that a GPU image may lack."""
    with np.load(file) as archive:
        arrays = dict(archive)
    image, text = (EncoderSpec(kind="ready", dimension=arrays[name].shape[1]) for name in ("image", "text"))
    manifest = DatasetManifest(
        name=file.stem,
        fingerprint=file.stem,
        source=str(file),
        encoders=EncoderPair(image=image, text=text),
        label_names=arrays["label_names"].tolist(),
        label_vectors=arrays["label_vectors"].tolist(),
        splits={split: int((arrays["split"] == split).sum()) for split in SPLITS},
    )
    rows = [
        {
            "id": str(index),
            "split": str(split),
            "text": [],
            "labels": arrays["label_names"][arrays["labels"][index] > 0].tolist(),
            "image_features": arrays["image"][index].tolist(),
            "text_features": [arrays["text"][index].tolist()],
        }
        for index, split in enumerate(arrays["split"])
    ]
    dataset = Dataset(workspace.get_dataset_directory(file.stem) / file.stem, manifest)
    with (dataset.directory / "items" / "0.parquet").create() as stream:
        pq.write_table(pa.Table.from_pylist(rows, build_item_schema(manifest.encoders)), stream)
    dataset.publish()
    return dataset


def train_seeds(dataset: Dataset, method: str, device: str, arguments: argparse.Namespace) -> str:
    """Return a summary of the test mAP, of the final model and of the method's own embedding."""
    test_pairs, scores, durations = dataset.read("test"), [], []
    for seed in range(arguments.seeds):
        overrides = {"seed": seed} | ({"epochs": 2} if arguments.quick else {})
        config = resolve_config(method, "default", overrides, dataset.manifest)
        start = time.perf_counter()
        model = fit(config, TrainingData.load(dataset, config, device), device).model
        durations.append(time.perf_counter() - start)
        rankings = pair_metrics.evaluate_rankings(model, test_pairs)
        scores.append({name: metrics["map"] for name, metrics in rankings.items() if metrics})
    by_ranking = {name: [score[name] for score in scores] for name in scores[0]}
    summaries = [f"{name} {np.mean(v):.4f} (range {np.ptp(v):.4f})" for name, v in by_ranking.items()]
    return f"mAP {', '.join(summaries)}; {min(durations):.1f} s"


def compare_training(methods: list[str], arguments: argparse.Namespace) -> None:
    if arguments.features:
        dataset = import_features(arguments.features)
    else:
        labels = np.random.default_rng(0).random((3000, 20)) < 0.12
        dataset = write_synthetic_dataset("synthetic", labels, (384, 384), 500)
    print(f"Training on {dataset.manifest.name}: mean of {arguments.seeds} seeds, and the shortest time")
    device = arguments.device
    if device != "cpu":
        device = f"cuda:{torch.device(device).index or 0}"
        torch.cuda.set_device(device)
    failed_methods = []
    for method in methods:
        try:
            print(f"  {method}, CPU: {train_seeds(dataset, method, 'cpu', arguments)}")
            with force_distributed(device), count_calls(DistributedDataParallel, "forward") as steps:
                summary = train_seeds(dataset, method, device, arguments)
                backend = distributed.get_backend()
            print(f"  {method}, {device}, {len(steps):,} DDP steps over {backend}: {summary}")
        except Exception:
            traceback.print_exc(limit=-6)
            failed_methods.append(method)
    if failed_methods:
        raise SystemExit(f"Training failed for {', '.join(failed_methods)}.")


@contextlib.contextmanager
def count_calls(owner: type, name: str) -> Iterator[list[None]]:
    """Yields a list that grows with each call. A mock would keep every call's tensors alive."""
    calls: list[None] = []
    original = getattr(owner, name)
    with mock.patch.object(
        owner, name, lambda *args, **kwargs: calls.append(None) or original(*args, **kwargs)
    ):
        yield calls
