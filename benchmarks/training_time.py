"""The time to train a model as good as the best published method, beside one run of ALGCN."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.harness import Row, get_data_directory
from xmr.data.dataset import Dataset
from xmr.model import pair_metrics
from xmr.pipelines.prepare import prepare
from xmr.training.config import resolve_config
from xmr.training.data import TrainingData
from xmr.training.loop import fit

# The best test mAP of the authors' own code for DSCMR, ALGCN and GNN4CMR.
BEST_PEER = {"emoji": 0.806, "wikipedia": 0.264, "ucm": 0.956, "movies": 0.713}


def train_and_test(dataset: Dataset, method: str, recipe: str, **settings: int) -> tuple[float, float]:
    """The seconds of the whole fit, with validation and the rankings, and the test mAP of `default`."""
    config = resolve_config(method, recipe, settings, dataset.manifest)
    training_result = fit(config, TrainingData.load(dataset, config))
    return training_result.seconds, pair_metrics.evaluate_ranking(
        training_result.model, dataset.read("test"), metrics=["map"]
    )["map"] or 0


def run(quick: bool) -> Iterator[Row]:
    for name, goal in list(BEST_PEER.items())[: 1 if quick else None]:
        dataset = prepare(str(get_data_directory() / "features" / f"{name}.npz"), name)
        train_and_test(dataset, "dscgcn", "default", epochs=1)  # PyTorch imports much of itself on first use
        for epochs in (1, 2, 4, 8, 16, 32):
            seconds, reached = train_and_test(dataset, "dscgcn", "default", epochs=epochs)
            if reached >= goal:
                break
        else:
            seconds = float("inf")
        baseline_seconds, baseline_map = train_and_test(dataset, "algcn", "paper")
        yield Row(
            f"Training to mAP {goal} on {name}",
            "s",
            seconds,
            baseline_seconds,
            against="ALGCN at its published size for 30 epochs",
            lower_is_better=True,
            target=10,
            note=f"the default recipe with epochs={epochs} reached {reached:.3f}; ALGCN {baseline_map:.3f}",
        )
