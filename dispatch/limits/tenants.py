"""Tenants' own limits, which hold over all routes and models."""

from __future__ import annotations

from collections.abc import Mapping

from ...schemas.settings.tenants import Tenant
from ...schemas.stored.control import QuotaReport, Report
from .meter import Meter


class TenantMeters:
    """A meter for each tenant that has a limit. In reports, its name stands as the model."""

    def __init__(self, tenants: Mapping[str, Tenant], worker: str) -> None:
        self._worker = worker
        self.meters: dict[str, Meter] = {}
        self._charged: dict[str, dict[str, QuotaReport]] = {}  # By worker, then tenant.
        self.reconfigure(tenants, now=0)

    def reconfigure(self, tenants: Mapping[str, Tenant], now: float) -> None:
        for name, each in tenants.items():
            if meter := self.meters.get(name):
                meter.set_rate("requests", each.rpm, now)
                meter.set_rate("tokens", each.tpm, now)
                meter.allow_at_once(each.max_concurrency or 0)
            elif each.rpm or each.tpm or each.max_concurrency:
                self.meters[name] = Meter(
                    worker=self._worker,
                    rpm=each.rpm,
                    tpm=each.tpm,
                    at_once=each.max_concurrency,
                    now=now,
                )

    def ready_at(self, tenant: str, now: float) -> float:
        meter = self.meters.get(tenant)
        return meter.ready_at(now) if meter else 0

    def reports(
        self, waiting: Mapping[str, int], *, starting: bool, now: float
    ) -> list[QuotaReport]:
        return [
            meter.describe(
                QuotaReport(route="", model=name, waiting=waiting[name]), starting=starting, now=now
            )
            for name, meter in self.meters.items()
        ]

    def hear(self, others: list[Report], *, echo: bool, now: float) -> None:
        """Take in the latest reports of the other live workers."""
        live = {each.worker: {used.model: used for used in each.tenants} for each in others}
        for name, meter in self.meters.items():
            latest = {worker: used[name] for worker, used in live.items() if name in used}
            for worker, after in latest.items():
                # What a worker used before we first heard of it is long past.
                meter.charge(self._charged.get(worker, {}).get(name, after), after, now)
            meter.hear(latest, len(live) + 1, echo, now)
        self._charged = live
