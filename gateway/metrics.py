"""The gateway's Prometheus metrics. It counts only the requests that never reach a worker."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ..schemas.metrics import NO_ROUTE, Reading, Requests, families
from ..schemas.stored.audit import AuditRecord
from .app import Gateway


class Metrics(Collector):
    def __init__(self) -> None:
        self.gateway: Gateway | None = None
        self._requests = Requests()

    def observe(self, record: AuditRecord) -> None:
        # Its tenants come from keys, so no caller can make one up.
        self._requests.add(record, route=record.route or NO_ROUTE, tenant=record.tenant)

    def collect(self) -> Iterable[Metric]:
        gateway = self.gateway
        # Until a worker has published its settings, there are no routes to report on.
        started = gateway and gateway.caller.control.cluster.policy
        return families(self._readings(gateway) if gateway and started else (), part="gateway")

    def _readings(self, gateway: Gateway) -> Iterator[Reading]:
        caller, budget = gateway.caller, gateway.budget
        caller.flush_audit()
        policy = caller.planner.policy
        held = caller.control.cluster.held(time.time())
        yield from self._requests.readings(policy.routes)
        yield "carpool_unserved_partitions", (), max(0, policy.partitions - len(held))
        yield "carpool_memory_pressure", ("gateway",), budget.used / budget.max_bytes
        yield "carpool_ready", ("gateway",), gateway.ready()
