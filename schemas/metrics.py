"""Every Prometheus metric, and the counters that workers and gateways have in common.

Label values come only from the settings and from fixed lists, never from a request.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Literal, NamedTuple

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import HistogramMetricFamily, Metric

from .errors import CODES
from .stored.audit import FAILED, SERVED, AuditRecord
from .stored.tally import Tally, latencies

# For a request that ended before it had a route, or named no known tenant. None has this name.
NO_ROUTE = NO_TENANT = "(none)"
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 3600)
_BOUNDS = (*(str(float(bound)) for bound in _SECONDS), "+Inf")


class Definition(NamedTuple):
    kind: Literal["counter", "gauge", "histogram"]
    labels: tuple[str, ...]
    part: Literal["worker", "gateway", "both"]
    help: str


_ROUTE, _TENANT = ("route",), ("tenant",)
# fmt: off
METRICS = {
    "carpool_requests_total": Definition("counter", ("route", "result"), "both",
        "Requests, by how they ended: called, joined, cached, error, expired, shed or cancelled; "
        "for an event also duplicate or superseded; for a job's poll, pending or polled."),
    "carpool_request_errors_total": Definition("counter", ("route", "code"), "both",
        "Requests that ended with the result error, by the error's code."),
    "carpool_joined_callers_total": Definition("counter", _ROUTE, "worker",
        "Waiters that joined a flight after its first, whether or not they stayed."),
    "carpool_avoided_calls_total": Definition("counter", _ROUTE, "both",
        "Provider calls that joining and the cache made unnecessary."),
    "carpool_avoided_tokens_total": Definition("counter", _ROUTE, "both",
        "Tokens that those calls would have used."),
    "carpool_avoided_usd_total": Definition("counter", _ROUTE, "both",
        "What those calls would have cost, by [prices]."),
    "carpool_unshared_duplicates_total": Definition("counter", ("route", "reason"), "worker",
        "Flights that repeated a recent one on the same worker because they could not be shared."),
    "carpool_ended_flights_total": Definition("counter", ("route", "action"), "worker",
        "Flights, by how they ended: answered, cached (answered and kept), failed or abandoned."),
    "carpool_attempts_total": Definition("counter", ("route", "result"), "worker",
        "Attempts, by how they ended: answered, throttled, exhausted, rejected, violated, failed, "
        "split, probe, cancelled or unsent."),
    "carpool_provider_calls_total": Definition("counter", _ROUTE, "worker",
        "Attempts that reached the provider. A batch of embeddings is one."),
    "carpool_provider_429_total": Definition("counter", _ROUTE, "worker",
        "Provider calls that were answered with 429."),
    "carpool_provider_tokens_total": Definition("counter", ("route", "direction"), "worker",
        "Tokens that the provider reported, as input or output."),
    "carpool_provider_usd_total": Definition("counter", _ROUTE, "worker",
        "What provider calls cost, by [prices]."),
    "carpool_validation_failures_total": Definition("counter", _ROUTE, "worker",
        "Answers that broke their output contract."),
    "carpool_tenant_requests_total": Definition("counter", ("tenant", "result"), "both",
        "A tenant's requests, by how they ended."),
    "carpool_tenant_request_seconds": Definition("histogram", _TENANT, "both",
        "From when each of those was sent until it ended."),
    "carpool_tenant_usd_total": Definition("counter", _TENANT, "worker",
        "What a tenant's provider calls cost, by [prices]."),
    "carpool_tenant_saved_usd": Definition("gauge", ("tenant", "cause"), "both",
        "What it has been spared since the process began: shared, merged, prefix or tier. It is no "
        "counter, because a write to a prompt cache costs."),
    "carpool_tenant_queue_depth": Definition("gauge", _TENANT, "worker",
        "A tenant's flights that wait for their quota, and its parked requests."),
    "carpool_flight_seconds": Definition("histogram", _ROUTE, "worker",
        "From a flight's first request to its answer or failure."),
    "carpool_queue_seconds": Definition("histogram", _ROUTE, "worker",
        "How long a flight waited for its quota, or in backoff, before each attempt."),
    "carpool_provider_call_seconds": Definition("histogram", _ROUTE, "worker",
        "How long the provider took over each call."),
    "carpool_flights": Definition("gauge", _ROUTE, "worker",
        "Flights that have not ended."),
    "carpool_waiters": Definition("gauge", _ROUTE, "worker",
        "Requests that wait in those flights."),
    "carpool_running_calls": Definition("gauge", _ROUTE, "worker",
        "Provider calls in progress."),
    "carpool_queue_depth": Definition("gauge", _ROUTE, "worker",
        "Flights that wait for their quota."),
    "carpool_parked_requests": Definition("gauge", _ROUTE, "worker",
        "Requests that were left in Kafka until their lane has memory."),
    "carpool_route_paused_seconds": Definition("gauge", _ROUTE, "worker",
        "What remains of the longest pause, or spent daily quota, among the route's models."),
    "carpool_route_down": Definition("gauge", _ROUTE, "worker",
        "1 while the route's calls keep failing and it is only probed."),
    "carpool_consumer_lag": Definition("gauge", (), "worker",
        "Records on the worker's partitions that it has not read, and so have no route yet."),
    "carpool_pipeline_lag": Definition("gauge", ("pipeline", "stage"), "worker",
        "The worker's part of what a pipeline has yet to write: records that are unread in the "
        "source topic, and events that are unfinished in Carpool."),
    "carpool_pipeline_blocked": Definition("gauge", ("pipeline",), "worker",
        "1 while the pipeline cannot read its source or write its output. `doctor` says why."),
    "carpool_partitions": Definition("gauge", (), "worker",
        "Partitions that the worker holds."),
    "carpool_unserved_partitions": Definition("gauge", (), "gateway",
        "Partitions that no live worker holds, as the gateway sees it."),
    "carpool_memory_pressure": Definition("gauge", ("part",), "both",
        "How full the memory for unfinished requests is. At 1, a worker parks the requests of its "
        "fullest lane and a gateway refuses new ones."),
    "carpool_ready": Definition("gauge", ("part",), "both",
        "1 while the worker or gateway would pass /readyz."),
}
# fmt: on


class Histogram:
    """Counts by bucket, which prometheus-client exports.

    Its own histogram would take two locks for each value, and publish `_created` series.
    """

    __slots__ = ("counts", "sum")

    def __init__(self) -> None:
        self.counts, self.sum = [0] * len(_BOUNDS), 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(_SECONDS, seconds)] += times
        self.sum += seconds * times


Reading = tuple[str, tuple[str, ...], float | Histogram]  # A name, its labels' values, a value.


def families(readings: Iterable[Reading], *, part: str) -> Iterable[Metric]:
    """All of a part's metrics as Prometheus's families, also those that have no reading."""
    found = {
        name: _family(name, own) for name, own in METRICS.items() if own.part in (part, "both")
    }
    for name, labels, value in readings:
        family = found[name]
        if isinstance(value, Histogram):
            assert isinstance(family, HistogramMetricFamily)
            buckets = list(zip(_BOUNDS, accumulate(value.counts), strict=True))
            family.add_metric(labels, buckets=buckets, sum_value=value.sum)
        else:
            family.add_sample(name, dict(zip(METRICS[name].labels, labels, strict=True)), value)
    return found.values()


def _family(name: str, definition: Definition) -> Metric:
    if definition.kind == "histogram":
        return HistogramMetricFamily(name, definition.help, labels=definition.labels)
    return Metric(name.removesuffix("_total"), definition.help, definition.kind)


def each(name: str, owner: str, counts: Mapping[str, int], usual: Iterable[str]) -> list[Reading]:
    """The usual labels start at zero, since Prometheus sees no increase in a new series."""
    return [(name, (owner, label), n) for label, n in {**dict.fromkeys(usual, 0), **counts}.items()]


class Requests:
    """Counted in plain numbers, once per audit record: a library counter takes a lock each time."""

    def __init__(self) -> None:
        self.tallies = defaultdict[tuple[str, str], Tally](Tally)  # By route and tenant.
        self._errors = defaultdict[str, Counter[str]](Counter)
        self._seconds = defaultdict[str, Histogram](Histogram)  # By tenant.

    def add(self, record: AuditRecord, *, route: str, tenant: str) -> None:
        tally, histogram = self.tallies[route, tenant], self._seconds[tenant]
        for seconds, times in latencies(record):
            histogram.observe(seconds, times)
        before = tally.requests["error"] if record.error else 0
        tally.add_requests(record)
        if record.error and (errors := tally.requests["error"] - before):
            code = record.error.code
            self._errors[route][code if code in CODES else "internal"] += errors

    def sums(self) -> tuple[defaultdict[str, Tally], defaultdict[str, Tally]]:
        """By route, and by tenant. Only tenants that have had requests get series."""
        by_route, by_tenant = defaultdict[str, Tally](Tally), defaultdict[str, Tally](Tally)
        for (route, tenant), tally in self.tallies.items():
            by_route[route].merge(tally)
            by_tenant[tenant].merge(tally)
        return by_route, by_tenant

    def readings(self, routes: Iterable[str]) -> Iterator[Reading]:
        (by_route, by_tenant), results = self.sums(), (*SERVED, *FAILED, "cancelled")
        for tenant, tally in by_tenant.items():
            yield from each("carpool_tenant_requests_total", tenant, tally.requests, results)
            yield "carpool_tenant_request_seconds", (tenant,), self._seconds[tenant]
            for cause, usd in tally.saved_usd.items():
                yield "carpool_tenant_saved_usd", (tenant, cause), usd
        for route in sorted({NO_ROUTE, *routes, *by_route}):
            tally = by_route[route]
            yield from each("carpool_requests_total", route, tally.requests, results)
            codes = ("budget_exhausted", "quota_exhausted", "provider_auth")  # Alerts watch these.
            yield from each("carpool_request_errors_total", route, self._errors[route], codes)
            yield "carpool_avoided_calls_total", (route,), tally.avoided_calls
            yield "carpool_avoided_tokens_total", (route,), tally.avoided_tokens
            yield "carpool_avoided_usd_total", (route,), tally.avoided_usd


class Registry(CollectorRegistry):
    """One process's metrics. What a worker and a gateway both count is added together."""

    def __init__(self) -> None:
        super().__init__()
        ProcessCollector(registry=self)

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for family in super().collect():
            known = merged.setdefault(family.name, family)
            if known is not family:
                _add_samples(known, family)
        return merged.values()


def _add_samples(total: Metric, more: Metric) -> None:
    """Add each sample of `more` to the one in `total` that has the same name and labels."""
    places = {(sample.name, *sample.labels.values()): at for at, sample in enumerate(total.samples)}
    for sample in more.samples:
        at = places.get((sample.name, *sample.labels.values()))
        if at is None:
            total.samples.append(sample)
        else:
            total.samples[at] = sample._replace(value=total.samples[at].value + sample.value)
