"""The training loop: plain PyTorch, with DDP when a process group exists. It is the same for all methods."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from xmr.core.errors import RunError, UserError
from xmr.core.storage import Location
from xmr.data.pairs import Pairs
from xmr.methods import losses
from xmr.methods.base import Batch, Method
from xmr.methods.configs import Config, LabelGraphConfig, NetworkConfig, RankingConfig
from xmr.methods.registry import get_method_spec
from xmr.model import pair_metrics
from xmr.model.model import Model
from xmr.training import workers
from xmr.training.data import TrainingData
from xmr.training.fallbacks import MIN_TRAINING_PAIRS, build_untrained_model, fit_pair_model
from xmr.training.label_vectors import read_label_vectors
from xmr.training.loss_log import LossLog
from xmr.training.optimizer import FusedAdamW
from xmr.training.precision import enable_fast_float32, make_autocast
from xmr.training.rankings import add_rankings
from xmr.training.rankings.hash_codes import add_hash_codes
from xmr.training.result import EpochMetrics, TrainingResult
from xmr.training.state import TrainingState
from xmr.training.validation import EpochValidator

OnEpoch = Callable[[EpochMetrics, Callable[[Path], None]], None]

TEXT_MLP_LR = 1e-3


@enable_fast_float32()
def fit(
    config: Config,
    data: TrainingData,
    device: str | torch.device = "cpu",
    checkpoint: Path | None = None,
    on_epoch: OnEpoch | None = None,
) -> TrainingResult:
    """Train a model. Every worker calls this, and all get the same result.

    `on_epoch(record, save)` follows each epoch; `save(directory)` writes what `checkpoint` resumes from.
    """
    if data.pair_count < MIN_TRAINING_PAIRS:
        return TrainingResult(build_untrained_model(data.manifest), [], 0, 0.0, None, None)
    start_time = time.perf_counter()
    statistics, validation = data.statistics, data.validation
    has_labels = statistics.sample.labels.any()
    history, best_epoch, diagnostics = [], 0, {}
    if isinstance(config, RankingConfig) and not has_labels:
        model = fit_pair_model(config, statistics, validation)
    elif isinstance(config, NetworkConfig):
        device = torch.device(device)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            state = _train_method(config, data, device, checkpoint, on_epoch)
        history, best_epoch = state.history, state.best_epoch
        start_time = time.perf_counter() - history[-1]["seconds"]  # includes the time before a resume
        method = state.load_best_method()
        model, diagnostics = method.export_model(statistics.label_names), method.get_diagnostics()
    else:
        model = _select_model(get_method_spec(config.method).build(config, statistics), validation)
    if isinstance(config, RankingConfig) and config.heads and has_labels:
        model = add_rankings(model, config, statistics, validation)
    if config.hash_bits and "hash" not in model.rankings:
        model = add_hash_codes(model, config, statistics, validation)
    score, recall = pair_metrics.compute_selection_score(model, validation) if validation else (None, None)
    seconds = time.perf_counter() - start_time
    return TrainingResult(model, history, best_epoch, seconds, score, recall, diagnostics)


def _select_model(models: list[Model], validation: Pairs | None) -> Model:
    if validation is None or len(models) == 1:
        return models[len(models) // 2]
    return max(models, key=lambda model: pair_metrics.compute_selection_score(model, validation))


def build_method(config: NetworkConfig, data: TrainingData) -> Method:
    statistics = data.statistics
    if isinstance(config, LabelGraphConfig) and config.label_vectors:
        vectors = read_label_vectors(Location(config.label_vectors), statistics.label_names)
        statistics = dataclasses.replace(statistics, label_vectors=vectors)
    torch.manual_seed(config.seed)
    method: Method = get_method_spec(config.method).build(config, statistics)
    if not any(method.weights.values()):
        raise UserError("These settings give every loss a weight of 0, so there is nothing to learn.")
    return method


def _train_method(
    config: NetworkConfig,
    data: TrainingData,
    device: torch.device,
    checkpoint: Path | None,
    on_epoch: OnEpoch | None,
) -> TrainingState:
    assert config.epochs, "resolve_config fills it in"
    start_time = time.perf_counter()
    method = build_method(config, data).to(device)
    if config.text_mlp and not checkpoint:
        _pretrain_text(method, config, data, device)
    state = TrainingState(method, config)
    if checkpoint:
        state.restore(checkpoint)
        start_time -= state.history[-1]["seconds"]
    network = wrap_for_ddp(method)
    validate = EpochValidator(data.validation, device) if data.validation else None
    for epoch in range(len(state.history), config.epochs):
        record = {"epoch": epoch + 1} | run_epoch(state, network, data, device, epoch)
        record |= validate(state.averaged) if validate else {}
        state.end_epoch(record | {"seconds": time.perf_counter() - start_time})
        if on_epoch:
            on_epoch(dict(state.history[-1]), state.save)
    return state


def wrap_for_ddp(module: nn.Module) -> nn.Module:
    if workers.get_world_size() == 1:
        return module
    # `find_unused_parameters` also stops DDP from regrouping gradients after its first step, which
    # would make a resumed run add them up in another order.
    return nn.parallel.DistributedDataParallel(
        module, find_unused_parameters=True, forward_sync_buffers=False, gradient_as_bucket_view=True
    )


def backpropagate_terms(terms: dict[str, Tensor], weights: dict[str, float], rows: int, total: int) -> None:
    """DDP averages over workers, so each worker's loss counts by its fraction of the batch's rows."""
    loss = torch.stack([weights[name] * term for name, term in terms.items() if weights[name]]).sum()
    (loss * (rows * workers.get_world_size() / total)).backward()


def run_epoch(
    state: TrainingState, network: nn.Module, data: TrainingData, device: torch.device, epoch: int
) -> EpochMetrics:
    """`epoch` counts from 0. Returns the mean of each loss term."""
    config = state.config
    assert config.epochs and config.batch_size
    state.method.start_epoch(epoch / config.epochs)
    weights = state.method.weights
    _set_seed(config.seed, epoch)
    network.train()
    total_pairs, done = config.epochs * data.pair_count, epoch * data.pair_count
    log = LossLog(epoch, data.pair_count, config.lr)
    for batch, total in data.iterate_batches(config.batch_size, (config.seed, epoch), device):
        with make_autocast(config, device):
            terms = network(batch)
        backpropagate_terms(terms, weights, len(batch.labels), total)
        progress, done = (done + total / 2) / total_pairs, done + total
        state.apply_step(progress, total / total_pairs)
        log.add(terms, len(batch.labels))
    means = log.compute_means()
    if not all(parameter.sum().isfinite() for parameter in network.parameters()):
        raise RunError(
            f"Non-finite weights in epoch {epoch + 1} with lr={config.lr}. Reduce it with --set lr=VALUE."
        )
    loss = sum(weights[name] * mean for name, mean in means.items())
    record = {"lr": state.get_learning_rate(progress), "loss": loss}
    return record | {f"loss/{name}": mean for name, mean in means.items()}


def _set_seed(seed: int, *stage: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence([seed, workers.get_rank(), *stage]).generate_state(1)[0]))


class _TextClassifier(nn.Module):
    def __init__(self, method: Method, config: NetworkConfig, label_count: int) -> None:
        super().__init__()
        self.tower, self.depth = method.text, len(config.text_mlp)
        self.output = nn.Linear(config.text_mlp[-1], label_count)

    def forward(self, batch: Batch) -> Tensor:
        hidden = self.tower.compute_hidden(self.tower.prepare_inputs(batch.text), self.depth)
        return losses.compute_binary_cross_entropy(self.output(hidden), batch.labels)


def _pretrain_text(method: Method, config: NetworkConfig, data: TrainingData, device: torch.device) -> None:
    """Train the first layers of the text tower to predict labels, then freeze them."""
    assert config.batch_size
    layers = method.text.layers[: len(config.text_mlp)].requires_grad_(True)
    classifier = _TextClassifier(method, config, len(data.statistics.label_names)).to(device)
    optimizer = FusedAdamW([*layers.parameters(), *classifier.output.parameters()], weight_decay=0)
    network = wrap_for_ddp(classifier)
    for epoch in range(config.text_mlp_epochs):
        _set_seed(config.seed, epoch, 1)
        log = LossLog(epoch, data.pair_count, TEXT_MLP_LR)
        for batch, total in data.iterate_batches(config.batch_size, (config.seed, epoch, 1), device):
            with make_autocast(config, device):
                terms = {"text_mlp": network(batch)}
            backpropagate_terms(terms, {"text_mlp": 1}, len(batch.labels), total)
            optimizer.apply_gradients(TEXT_MLP_LR)
            classifier.zero_grad()
            log.add(terms, len(batch.labels))
        log.compute_means()
    layers.requires_grad_(False)
