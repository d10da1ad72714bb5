"""The names under which a `Ledger` keeps its totals: for a tenant's budget, or a route's day."""

from __future__ import annotations

from datetime import UTC, datetime
from zoneinfo import ZoneInfo


def budget_account(tenant: str, period: str, now: float) -> str:
    pattern = {"day": "%Y-%m-%d", "month": "%Y-%m", "total": "total"}[period]
    return f"budget {tenant} {datetime.fromtimestamp(now, UTC):{pattern}}"


def day_account(kind: str, route: str, model: str, timezone: str, now: float) -> str:
    """`kind` is `calls` or `usd`."""
    return f"{kind} {route} {model} {datetime.fromtimestamp(now, ZoneInfo(timezone)).date()}"


def quota_of(account: str) -> tuple[str, str] | None:
    """The route and model of a `day_account`."""
    kind, route, rest = account.split(" ", 2)
    return None if kind == "budget" else (route, rest.rpartition(" ")[0])


def is_closed(account: str, now: float) -> bool:
    """Whether the account's day or month has ended in every time zone."""
    period = account.rpartition(" ")[2]
    return period < f"{datetime.fromtimestamp(now - 2 * 86_400, UTC):%Y-%m-%d}"[: len(period)]
