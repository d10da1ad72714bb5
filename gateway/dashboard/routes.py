"""Each route's quotas and pauses, from the workers' heartbeats."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from ...schemas.settings.models import Settings
from ...schemas.settings.routes import Limits
from ...schemas.stored.control import Cluster, QuotaReport, day_account
from .window import Use

# Callers choose model names, so there may be any number of them.
_MODELS_SHOWN = 10


def route_rows(
    names: Iterable[str],
    settings: Settings,
    cluster: Cluster,
    uses: Mapping[tuple[str, str], Use],
    now: float,
) -> list[dict[str, Any]]:
    """A row for each of the busiest models on a route, and one for each idle route."""
    reports = {name: defaultdict[str, list[QuotaReport]](list) for name in names}
    parked = Counter[tuple[str, str]]()
    for worker in cluster.workers(now):
        for lane, count in worker.backlog.items():
            name, _tenant, _priority, model = lane.split(" ", 3)
            parked[name, model] += count
        for quota in worker.quotas:
            if quota.route in reports:
                reports[quota.route][quota.model].append(quota)

    def row(name: str, model: str, quotas: list[QuotaReport]) -> dict[str, Any]:
        # A gateway need not have the routes in its own settings.
        route, use = settings.routes.get(name), uses.get((name, model), Use())
        limits = (route.limits_for(model) if route else Limits()).model_dump()
        limits["rpm"] = max((each.rpm for each in quotas), default=0) or limits["rpm"]
        learnt = {name: limit for each in quotas for name, limit in each.learnt.items()}
        queued = (each.waiting if each.queued is None else each.queued for each in quotas)
        zone = route.day_timezone if route else "UTC"
        return {
            "route": name,
            "model": model,
            "limits": limits | learnt,
            "learnt": sorted(learnt),
            "calls": use.calls,
            "tokens": use.tokens,
            "calls_today": cluster.totals.get(day_account("calls", name, model, zone, now), 0),
            "usd_today": cluster.totals.get(day_account("usd", name, model, zone, now), 0),
            "running": sum(each.running for each in quotas),
            "waiting": sum(queued) + parked[name, model],
            "paused_s": max([0, *(each.paused_until - now for each in quotas)]),
            "exhausted": any(each.exhausted for each in quotas),
            "down": any(each.down for each in quotas),
        }

    rows: list[dict[str, Any]] = []
    for name, models in reports.items():
        busiest = sorted(models, key=lambda model: -sum(q.calls + q.waiting for q in models[model]))
        rows += [
            row(name, model, models[model]) for model in sorted(busiest[:_MODELS_SHOWN]) or [""]
        ]
    return rows
