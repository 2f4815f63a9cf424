"""MLflow runs. Every call is idempotent, so that interrupted work can resume in the same run."""

from __future__ import annotations

import contextlib
import functools
import json
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, ViewType
from mlflow.entities import Run as MlflowRun
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.mlflow_tags import MLFLOW_DATASET_CONTEXT, MLFLOW_PARENT_RUN_ID

from xmr.core import workspace
from xmr.core.progress import print_status
from xmr.data.dataset import DatasetManifest
from xmr.tracking.store import is_server, iterate_pages, open_client, suppress_errors

SYSTEM_METRICS_INTERVAL_SECONDS = 5


@dataclass(frozen=True)
class Run:
    """Times are Unix times in seconds, and default to now."""

    id: str

    @classmethod
    def start(
        cls,
        name: str,
        dataset: DatasetManifest,
        command: str,
        parent: Run | None = None,
        start_time: float | None = None,
    ) -> Run:
        """Create a run in the dataset's experiment."""
        tags = {"xmr.command": command} | ({MLFLOW_PARENT_RUN_ID: parent.id} if parent else {})
        with open_client() as client:
            experiment_id = _get_or_create_experiment(client, dataset.name)
            run = cls(client.create_run(experiment_id, _to_milliseconds(start_time), tags, name).info.run_id)
            client.log_inputs(run.id, [_build_dataset_input(dataset, command)])
        run.log_params({"dataset": dataset.name, "dataset_fingerprint": dataset.fingerprint})
        return run

    def exists(self) -> bool:
        with open_client() as client, suppress_errors("RESOURCE_DOES_NOT_EXIST"):
            return bool(client.get_run(self.id).info.lifecycle_stage == "active")
        return False

    def set_status(self, status: str, end_time: float | None = None) -> None:
        """`status` is RUNNING, FINISHED, FAILED or KILLED."""
        with open_client() as client:
            if status == "RUNNING":
                client.update_run(self.id, status)
            else:
                client.set_terminated(self.id, status, _to_milliseconds(end_time))

    def rename(self, name: str) -> None:
        with open_client() as client:
            client.update_run(self.id, name=name)

    def set_tag(self, key: str, value: str) -> None:
        with open_client() as client:
            client.set_tag(self.id, key, value)

    def set_parent(self, parent: Run) -> None:
        self.set_tag(MLFLOW_PARENT_RUN_ID, parent.id)

    def log_params(self, values: Mapping[str, Any]) -> None:
        flat = _flatten_mapping(values)
        params = [Param(key, v if isinstance(v, str) else json.dumps(v)) for key, v in flat.items()]
        with open_client() as client:
            client.log_batch(self.id, params=params)

    def log_metrics(self, values: Mapping[str, Any], step: int = 0) -> None:
        with open_client() as client:
            client.log_batch(self.id, metrics=_build_metrics(values, step))

    def log_epochs(self, records: Sequence[Mapping[str, float]], start_time: float | None = None) -> None:
        """Log the epochs that the run lacks: a resumed run repeats those after its checkpoint.

        An epoch's timestamp is `start_time` plus its `seconds`. By default the last epoch has just ended.
        """
        if not records:
            return
        start_time = start_time or time.time() - records[-1]["seconds"]
        with open_client() as client:
            logged_epochs = {metric.step for metric in client.get_metric_history(self.id, "epoch")}
            metrics = [
                metric
                for record in records
                if record["epoch"] not in logged_epochs
                for metric in _build_metrics(record, int(record["epoch"]), start_time + record["seconds"])
            ]
            # Large batches are split. With "epoch" last, the next call resends a part that failed.
            client.log_batch(self.id, metrics=sorted(metrics, key=lambda metric: metric.key == "epoch"))

    def log_file(self, name: str, content: str | bytes) -> None:
        with tempfile.TemporaryDirectory() as directory, open_client() as client:
            file = Path(directory, name)
            file.write_bytes(content.encode() if isinstance(content, str) else content)
            client.log_artifact(self.id, str(file))

    @contextlib.contextmanager
    def log_system_metrics(self) -> Iterator[None]:
        """Sample this machine's CPU, memory, disk, network and GPU use during the block."""
        from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor

        monitor = SystemMetricsMonitor(
            self.id,
            SYSTEM_METRICS_INTERVAL_SECONDS,
            resume_logging=True,
            tracking_uri=workspace.get_tracking_uri(),
        )
        monitor.start()
        try:
            yield
        finally:
            monitor.finish()


def delete_artifacts(dataset_name: str, paths: Sequence[str]) -> None:
    """Delete `paths` from the artifacts of every run on the dataset, including deleted runs."""
    with open_client() as client:
        if (experiment := client.get_experiment_by_name(dataset_name)) is None:
            return
        search = functools.partial(client.search_runs, [experiment.experiment_id], run_view_type=ViewType.ALL)
        for run in iterate_pages(search):
            delete_run_artifacts(run, paths)


def delete_run_artifacts(run: MlflowRun, paths: Sequence[str]) -> None:
    repository = get_artifact_repository(run.info.artifact_uri, workspace.get_tracking_uri())
    for path in paths:
        repository.delete_artifacts(path)


def _get_or_create_experiment(client: MlflowClient, name: str) -> str:
    if client.get_experiment_by_name(name) is None:
        artifact_url = None if is_server() else (workspace.get_home() / "artifacts" / name).url
        with suppress_errors("RESOURCE_ALREADY_EXISTS"):
            # Without the tag, the UI opens on its pages for language-model traces.
            client.create_experiment(
                name, artifact_url, {"mlflow.experimentKind": "custom_model_development"}
            )
    experiment = client.get_experiment_by_name(name)
    assert experiment is not None
    if experiment.lifecycle_stage == "deleted":  # its name stays reserved
        print_status(f"Restoring the deleted MLflow experiment {name}")
        client.restore_experiment(experiment.experiment_id)
    return str(experiment.experiment_id)


def _build_dataset_input(manifest: DatasetManifest, command: str) -> DatasetInput:
    directory = workspace.get_dataset_directory(manifest.name)
    dataset = Dataset(
        manifest.name,
        manifest.fingerprint,
        source_type="s3" if directory.is_remote else "local",
        source=json.dumps({"uri": directory.url}),
        profile=json.dumps({"num_rows": sum(manifest.splits.values()), **manifest.splits}),
    )
    context = "evaluation" if command == "evaluate" else "training"
    return DatasetInput(dataset, [InputTag(MLFLOW_DATASET_CONTEXT, context)])


def _flatten_mapping(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        name = prefix + key
        flat |= _flatten_mapping(value, f"{name}/") if isinstance(value, Mapping) else {name: value}
    return flat


def _build_metrics(values: Mapping[str, Any], step: int, timestamp: float | None = None) -> list[Metric]:
    milliseconds = _to_milliseconds(timestamp)
    return [
        Metric(key.replace("@", "_at_"), float(value), milliseconds, step)  # MLflow allows no "@" in a name
        for key, value in _flatten_mapping(values).items()
        if isinstance(value, int | float)
    ]


def _to_milliseconds(timestamp: float | None) -> int:
    return int((timestamp or time.time()) * 1000)
