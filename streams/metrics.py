"""The worker's Prometheus metrics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from ..schemas.audit import Attempt, AuditRecord

if TYPE_CHECKING:
    from .worker import Worker


class Metrics(Collector):
    """Counted in plain dicts, once per audit record: a library counter takes a lock each time."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._requests = Counter[tuple[str, str]]()
        self._calls = Counter[tuple[str, str]]()

    def observe(self, record: AuditRecord) -> None:
        if record.kind != "ticket":
            for outcome in record.requests:
                self._requests[record.route, outcome.result] += 1

    def attempt(self, attempt: Attempt) -> None:
        self._calls[attempt.route, attempt.result] += attempt.first

    def collect(self) -> Iterator[Metric]:
        self._worker.flush_audit()
        for name, what, counts in (
            ("carpool_requests", "Requests, by how they ended.", self._requests),
            ("carpool_provider_calls", "Attempts, by how they ended.", self._calls),
        ):
            family = CounterMetricFamily(name, what, labels=["route", "result"])
            for labels, count in counts.items():
                family.add_metric(labels, count)
            yield family
