"""Prometheus metrics. Any replica reports those of all replicas, each under its own `replica` label."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.exposition import generate_latest

LATENCY_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)

# Publishes this replica's snapshot, and returns the snapshots of all replicas by replica id.
type ExchangeSnapshots = Callable[[list[Metric]], Mapping[str, list[Metric]]]


class ReplicaMetrics:
    def __init__(self, exchange_snapshots: ExchangeSnapshots = lambda snapshot: {"only": snapshot}) -> None:
        self._exchange_snapshots = exchange_snapshots
        self._registry = registry = CollectorRegistry()
        ProcessCollector(namespace="xmr", registry=registry)
        requests = Counter("xmr_requests", "Completed requests.", ["route", "status"], registry=registry)
        latency = Histogram(
            "xmr_request_seconds", "Latency.", ["route"], buckets=LATENCY_BUCKETS_SECONDS, registry=registry
        )
        self._get_counter = functools.cache(requests.labels)
        self._get_histogram = functools.cache(latency.labels)
        self.batch_size = Histogram(
            "xmr_batch_size", "Requests in each batch.", buckets=(1, 2, 4, 8, 16), registry=registry
        )

    def record_request(self, route: str, status: int, seconds: float) -> None:
        self._get_counter(route, status).inc()
        self._get_histogram(route).observe(seconds)

    def add_gauge(self, name: str, description: str, get_value: Callable[[], float]) -> None:
        Gauge(name, description, registry=self._registry).set_function(get_value)

    def publish_snapshot(self) -> Mapping[str, list[Metric]]:
        return self._exchange_snapshots(list(self._registry.collect()))

    def collect(self) -> Iterable[Metric]:
        """Implements prometheus_client's `Collector`."""
        merged: dict[str, Any] = {}
        for replica_id, snapshot in self.publish_snapshot().items():
            for metric in snapshot:
                if metric.name not in merged:
                    merged[metric.name] = copy.copy(metric)
                    merged[metric.name].samples = []
                merged[metric.name].samples += [
                    sample._replace(labels=sample.labels | {"replica": replica_id})
                    for sample in metric.samples
                    if not sample.name.endswith("_created")
                ]
        return merged.values()

    def render_text(self) -> bytes:
        return generate_latest(self)
