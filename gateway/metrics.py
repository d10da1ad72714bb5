"""The gateway's Prometheus metrics: requests that it answered or refused without a worker."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from ..schemas.audit import AuditRecord


class Metrics(Collector):
    def __init__(self) -> None:
        self._requests = Counter[tuple[str, str]]()

    def observe(self, record: AuditRecord) -> None:
        for outcome in record.requests:
            self._requests[record.route, outcome.result] += 1

    def collect(self) -> Iterator[Metric]:
        what = "Requests that a gateway ended itself."
        family = CounterMetricFamily("carpool_gateway_requests", what, labels=["route", "result"])
        for labels, count in self._requests.items():
            family.add_metric(labels, count)
        yield family
