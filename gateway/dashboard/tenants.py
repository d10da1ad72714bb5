"""Whose it is: each tenant's queue, latency, spend and savings."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from ...schemas.settings.tenants import Tenant
from ...schemas.stored.account_names import budget_account
from ...schemas.stored.audit import FAILED, AuditRecord
from ...schemas.stored.control import Cluster
from ...schemas.stored.tally import Tally, latencies
from .backlog import parked_by

_SHOWN = 20
# Latencies are counted in buckets that are each this much wider than the last, from a millisecond.
_WIDER, _LEAST_S = 1.05, 0.001
_PERCENTILES = (50, 95, 99)


class TenantFigures:
    """Those of one stretch of time."""

    def __init__(self) -> None:
        self.tallies = defaultdict[str, Tally](Tally)
        self.latencies = defaultdict[str, Counter[int]](Counter)
        self.requests = Counter[str]()  # Roughly, to rank them without adding everything up.

    def add(self, record: AuditRecord) -> None:
        self.tallies[record.tenant].add(record)
        for seconds, times in latencies(record):
            bucket = round(math.log(max(1, seconds / _LEAST_S), _WIDER))
            self.latencies[record.tenant][bucket] += times
            self.requests[record.tenant] += times


def tenant_rows(
    stretches: Sequence[TenantFigures],
    *,
    names: Iterable[str],
    rules: Mapping[str, Tenant],
    cluster: Cluster,
    now: float,
) -> list[dict[str, Any]]:
    """For those with the most waiting, and then the busiest. A producer may claim any name."""
    waiting, requests = Counter[str](), Counter[str]()
    for report in cluster.workers(now):
        waiting.update(report.queued)
        for lane in parked_by(report):
            waiting[lane.tenant] += lane.requests
    for each in stretches:
        requests.update(each.requests)

    def row(name: str) -> dict[str, Any]:
        total, buckets, own = Tally(), Counter[int](), rules.get(name, Tenant())
        for each in stretches:
            if name in each.tallies:
                total.merge(each.tallies[name])
                buckets.update(each.latencies[name])
        return {
            "name": name,
            "waiting": waiting[name],
            "requests": total.requests.total(),
            "failed": sum(total.requests[result] for result in FAILED),
            "percentiles_s": _percentiles(buckets),
            "usd": total.usd,
            "saved_usd": sum(total.saved_usd.values()),
            "budget_usd": own.budget_usd,
            "budget_used": cluster.totals.get(budget_account(name, own.budget_period, now), 0),
        }

    ranked = sorted(names, key=lambda name: (-waiting[name], -requests[name], name))
    return list(map(row, ranked[:_SHOWN]))


def _percentiles(buckets: Counter[int]) -> list[float]:
    ordered = sorted(+buckets)
    below = list(zip(ordered, accumulate(buckets[each] for each in ordered), strict=True))
    return [
        next(_LEAST_S * _WIDER**each for each, n in below if 100 * n >= part * buckets.total())
        for part in (_PERCENTILES if below else ())
    ]
