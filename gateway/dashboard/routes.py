"""Each route's quotas and troubles, from the workers' heartbeats and ledgers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from ...schemas.settings.models import Settings
from ...schemas.settings.routes import Limits
from ...schemas.stored.account_names import day_account, quota_of
from ...schemas.stored.control import Cluster, QuotaReport, Trouble
from .backlog import parked_by
from .window import Use

# Callers choose model names, so there may be any number of them.
_MODELS_SHOWN = 10
_WORST_FIRST = ("down", "refused", "stalled", "failing", "throttled", "full")
_WITH_ANSWERS = ("throttled", "full")


def route_rows(
    names: Iterable[str],
    settings: Settings,
    cluster: Cluster,
    uses: Mapping[tuple[str, str], Use],
    now: float,
) -> list[dict[str, Any]]:
    """A row for each of a route's most troubled or busiest models, and one for an idle route."""
    reports = {name: defaultdict[str, list[QuotaReport]](list) for name in names}
    parked = Counter[tuple[str, str]]()
    for worker in cluster.workers(now):
        for lane in parked_by(worker):
            parked[lane.route, lane.model] += lane.requests
        for quota in worker.quotas:
            if quota.route in reports:
                reports[quota.route][quota.model].append(quota)

    def today(kind: str, name: str, model: str) -> float:
        # A gateway need not have the routes in its own settings.
        zone = route.day_timezone if (route := settings.routes.get(name)) else "UTC"
        return cluster.totals.get(day_account(kind, name, model, zone, now), 0)

    # Workers forget an idle quota, but what it has spent today still counts.
    for name, model in filter(None, map(quota_of, cluster.totals)):
        if name in reports and (today("calls", name, model) or today("usd", name, model)):
            reports[name].setdefault(model, [])

    def row(name: str, model: str, quotas: list[QuotaReport]) -> dict[str, Any]:
        route, use = settings.routes.get(name), uses.get((name, model), Use())
        own = route.limits_for(model) if route else Limits()
        limits = own.model_dump()
        limits["rpm"] = max((each.rpm for each in quotas), default=0) or limits["rpm"]
        learnt = {name: limit for each in quotas for name, limit in each.learnt.items()}
        queued = (each.waiting if each.queued is None else each.queued for each in quotas)
        calls_today, usd_today = today("calls", name, model), today("usd", name, model)
        caps = ((calls_today, own.rpd), (usd_today, own.usd_per_day))
        return {
            "route": name,
            "model": model,
            "limits": limits | learnt,
            "learnt": sorted(learnt),
            "calls": use.calls,
            "tokens": use.tokens,
            "calls_today": calls_today,
            "usd_today": usd_today,
            "spent": any(cap and used >= cap for used, cap in caps),
            "running": sum(each.running for each in quotas),
            "waiting": sum(queued) + parked[name, model],
            "paused_s": max([0, *(each.paused_until - now for each in quotas)]),
            "exhausted": any(each.exhausted for each in quotas),
            "trouble": _trouble_of(quotas),
            "tried_at": max((each.started_at for each in quotas), default=0),
        }

    rows: list[dict[str, Any]] = []
    for name, models in reports.items():
        own = [row(name, model, quotas) for model, quotas in (models or {"": []}).items()]
        own.sort(key=_interest, reverse=True)
        rows += sorted(own[:_MODELS_SHOWN], key=lambda each: each["model"])
    return rows


def _interest(row: dict[str, Any]) -> tuple[bool, int, float]:
    return bool(row["trouble"] or row["spent"]), row["calls"] + row["waiting"], row["tried_at"]


def _trouble_of(quotas: list[QuotaReport]) -> Trouble | None:
    """The worst that any worker sees, unless another has had an answer since."""
    answered_at = max((each.answered_at for each in quotas), default=0)
    troubles = [
        trouble
        for each in quotas
        if (trouble := each.trouble)
        and (trouble.at >= answered_at or trouble.kind in _WITH_ANSWERS)
    ]
    return min(troubles, key=lambda each: (_WORST_FIRST.index(each.kind), each.since), default=None)
