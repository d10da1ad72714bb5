"""The worker's Prometheus metrics, and its log of flights and of unshared duplicates."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import structlog
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ...dispatch.dispatcher import Dispatcher
from ...schemas.metrics import NO_ROUTE, NO_TENANT, Histogram, Reading, Requests, each, families
from ...schemas.planning.plan import Lane
from ...schemas.planning.sharing import REASONS
from ...schemas.settings.models import Settings
from ...schemas.stored.audit import Attempt, AuditRecord
from ...schemas.stored.tally import Duplicates
from ..core.recovery.holdings import Holdings
from ..core.state.context import WorkerContext
from ..core.state.lanes import stored_form
from .intake import Intake
from .pipelines import Pipelines

log = structlog.get_logger()

# The advice is the same each time, so it is given this rarely for each route and reason.
_ADVICE_GAP_S = 600


class Measured(Protocol):
    """What the gauges are read from: a worker."""

    settings: Settings
    context: WorkerContext
    holdings: Holdings
    dispatcher: Dispatcher[Any]
    pipelines: Pipelines

    @property
    def intake(self) -> Intake | None: ...

    @property
    def ready(self) -> bool: ...


@dataclass(slots=True)
class _Route:
    joined: int = 0
    actions: Counter[str] = field(default_factory=Counter[str])
    unshared: Counter[str] = field(default_factory=Counter[str])
    advised_at: dict[str, float] = field(default_factory=dict[str, float])
    flights: Histogram = field(default_factory=Histogram)
    waits: Histogram = field(default_factory=Histogram)
    calls: Histogram = field(default_factory=Histogram)


class Metrics(Collector):
    """Counters move once per audit record or attempt. Gauges are worked out only for a scrape."""

    def __init__(self, worker: Measured) -> None:
        self._worker = worker
        self._requests, self._duplicates = Requests(), Duplicates()
        self._routes = {name: _Route() for name in worker.settings.routes}

    def add_routes(self, names: Iterable[str]) -> None:
        for name in names:
            self._routes.setdefault(name, _Route())

    def observe(self, record: AuditRecord) -> None:
        for failed in record.column.failed if record.column else ():
            self.observe(failed)
        if record.kind == "flight" or (record.column and record.attempts):
            _log_flight(record)
        route = self._routes.get(record.route)
        tenant = (
            record.tenant if record.tenant in self._worker.context.reply_partitions else NO_TENANT
        )
        self._requests.add(record, route=record.route if route else NO_ROUTE, tenant=tenant)
        if route is None or not record.action:
            return
        route.joined += max(0, record.joined - 1)
        if record.column and (called := record.column.served.count("c")):
            route.actions[record.action] += called
            route.joined += record.column.served.count("j")
            route.flights.observe(record.took_s)
        if record.kind == "flight":
            route.actions[record.action] += 1
            if record.action != "abandoned":
                route.flights.observe(record.took_s)
            if reason := self._duplicates.reason(record):
                route.unshared[reason] += 1
                _advise(route, record, reason)

    def attempt(self, tenant: str, attempt: Attempt) -> None:
        """Counted as it ends, so that a run of 429s shows while its flights still wait."""
        route = self._routes[attempt.route]
        self._requests.tallies[attempt.route, tenant].add_attempt(attempt)
        route.waits.observe(attempt.waited_s)
        if attempt.first and attempt.result != "unsent":
            route.calls.observe(attempt.took_s)

    def collect(self) -> Iterable[Metric]:
        self._worker.holdings.flush_audit()
        counters = [*self._requests.readings(self._routes), *self._counters()]
        return families([*counters, *self._route_gauges(), *self._gauges()], part="worker")

    def _counters(self) -> Iterator[Reading]:
        by_route, by_tenant = self._requests.sums()
        for name, tally in by_tenant.items():
            yield "carpool_tenant_usd_total", (name,), tally.usd
        for name, route in self._routes.items():
            tally, labels = by_route[name], (name,)
            yield "carpool_joined_callers_total", labels, route.joined
            yield from each("carpool_unshared_duplicates_total", name, route.unshared, REASONS)
            yield from each(
                "carpool_ended_flights_total", name, route.actions, ("answered", "failed")
            )
            yield from each("carpool_attempts_total", name, tally.attempts, ("answered",))
            yield "carpool_provider_calls_total", labels, tally.calls
            yield "carpool_provider_429_total", labels, tally.throttled
            yield "carpool_provider_tokens_total", (name, "input"), tally.tokens_in
            yield "carpool_provider_tokens_total", (name, "output"), tally.tokens_out
            yield "carpool_provider_usd_total", labels, tally.usd
            yield "carpool_validation_failures_total", labels, tally.attempts["violated"]
            yield "carpool_flight_seconds", labels, route.flights
            yield "carpool_queue_seconds", labels, route.waits
            yield "carpool_provider_call_seconds", labels, route.calls

    def _route_gauges(self) -> Iterator[Reading]:
        worker, now = self._worker, time.time()
        flights, waiters, parked = Counter[str](), Counter[str](), Counter[str]()
        for partition in worker.holdings.held.values():
            for flight in partition.flights.by_key.values():
                if isinstance(flight.lane, Lane):  # A ticket's children are counted in its place.
                    flights[flight.lane.route] += flight.inputs
                    waiters[flight.lane.route] += flight.count * flight.inputs
            for lane, count in partition.backlog.counts.items():
                route = lane.route if isinstance(lane, Lane) else NO_ROUTE
                parked[route if route in self._routes else NO_ROUTE] += count
        yield "carpool_parked_requests", (NO_ROUTE,), parked[NO_ROUTE]
        for name in self._routes:
            queues = [queue for queue in worker.dispatcher.quotas if queue.quota.step.route == name]
            paused_until = max((queue.quota.blocked_until(now) for queue in queues), default=0)
            yield "carpool_flights", (name,), flights[name]
            yield "carpool_waiters", (name,), waiters[name]
            yield "carpool_parked_requests", (name,), parked[name]
            yield "carpool_running_calls", (name,), sum(queue.quota.running for queue in queues)
            yield "carpool_queue_depth", (name,), sum(queue.queue.size for queue in queues)
            yield "carpool_route_paused_seconds", (name,), max(0, paused_until - now)
            yield "carpool_route_down", (name,), any(queue.quota.down for queue in queues)

    def _gauges(self) -> Iterator[Reading]:
        worker = self._worker
        queued = worker.dispatcher.quotas.waiting_by_tenant()
        for partition in worker.holdings.held.values():
            for lane, count in partition.backlog.counts.items():
                queued[stored_form(lane).tenant] += count
        for tenant in worker.settings.all_tenants:
            yield "carpool_tenant_queue_depth", (tenant,), queued[tenant]
        yield "carpool_consumer_lag", (), worker.intake.lag() if worker.intake else 0
        for name, report in worker.pipelines.reports().items():
            yield "carpool_pipeline_lag", (name, "unread"), report.unread
            yield "carpool_pipeline_lag", (name, "unfinished"), report.unfinished
            yield "carpool_pipeline_blocked", (name,), bool(report.problem)
        yield "carpool_partitions", (), len(worker.holdings.held)
        yield "carpool_memory_pressure", ("worker",), worker.context.memory.pressure
        yield "carpool_ready", ("worker",), worker.ready


def _log_flight(record: AuditRecord) -> None:
    last = record.attempts[-1] if record.attempts else None
    # One flight speaks for all the embedding inputs that a call answered.
    if record.error or not last or last.first:
        log.info(
            "flight",
            id=record.flight,
            tenant=record.tenant,
            route=record.route,
            model=record.model,
            action=record.action,
            status=record.http_status,
            waiters=record.joined,
            attempts=len(record.attempts),
            ms=round(record.took_s * 1000),
            **({"inputs": last.inputs} if last and last.inputs > 1 else {}),
            **({"error": record.error.message} if record.error else {}),
        )


def _advise(route: _Route, record: AuditRecord, reason: str) -> None:
    if record.at - route.advised_at.get(reason, 0) >= _ADVICE_GAP_S:
        route.advised_at[reason] = record.at
        log.info(
            "duplicates are not being shared",
            tenant=record.tenant,
            route=record.route,
            model=record.model,
            fingerprint=record.fingerprint,
            reason=reason,
            why=REASONS[reason],
        )
