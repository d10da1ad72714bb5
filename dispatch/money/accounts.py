"""Counts and money that outlive a worker: calls a day, spend a day, and tenants' budgets."""

from __future__ import annotations

from collections import defaultdict

from ...schemas.settings.models import Settings
from ...schemas.settings.prices import price_finder
from ...schemas.stored.account_names import day_account, is_closed
from ...schemas.stored.control import Cluster, Ledger
from ..call import Step

# Callers choose model names, and some servers answer to any. Past so many accounts in a worker's
# ledger, a route's further models share one.
_MAX_ACCOUNTS = 1000
# Past this part of a worker's share of what is left, the others hear of each call at once.
NEAR_CAP = 0.25


class Accounts:
    """This worker's view of each account: what `control` says, and what it has added since.

    An account is a name, such as a tenant's budget for one month. Each worker publishes its own
    totals in a `Ledger`, and everyone adds those up.
    """

    def __init__(self, settings: Settings, cluster: Cluster, worker: str) -> None:
        self._cluster = cluster
        self._worker = worker
        self._own: defaultdict[str, float] = defaultdict(float)
        self.held: dict[str, float] = {}  # On accounts with a cap, for calls that are running.
        self._caps: dict[str, float] = {}  # Of those accounts.
        self.changed = False  # Since the last ledger.
        self.urgent = False  # An account is so near its cap that others should hear from us now.
        self.reconfigure(settings)

    def reconfigure(self, settings: Settings) -> None:
        self.price = price_finder(settings.prices)

    def of_day(self, kind: str, step: Step, timezone: str, now: float) -> str:
        """The name of today's total of `calls` or `usd` for one quota."""
        account = day_account(kind, step.route, step.model, timezone, now)
        if len(self._own) < _MAX_ACCOUNTS or account in self._own or self.total(account):
            return account
        return day_account(kind, step.route, "*", timezone, now)

    def add(self, account: str, amount: float) -> None:
        if amount:
            self._own[account] += amount
            self.changed = True

    def hold(self, account: str, amount: float, *, cap: float) -> None:
        """A negative amount lets go."""
        self._caps[account] = cap
        held = round(self.held.pop(account, 0) + amount, 12)
        if held > 1e-10:
            self.held[account] = held

    def total(self, account: str) -> float:
        """The whole cluster's, as far as this worker knows. Holds are not counted."""
        return self._cluster.totals.get(account, 0) + self._unechoed(account)

    def _unechoed(self, account: str) -> float:
        """What we have added but not yet read back from `control`."""
        echoed = self._cluster.ledgers.get(self._worker, {}).get(account, 0)
        return self._own.get(account, 0) - echoed

    def hear_others(self) -> None:
        """What they take makes our own part smaller, so what we have not told may now matter."""
        for account, cap in self._caps.items():
            if self._unheard(account) > 1e-10 and self.share_used(account, cap) >= NEAR_CAP:
                self.urgent = True

    def _unheard(self, account: str) -> float:
        """What we have spent or held that the others do not know of."""
        report = self._cluster.reports.get(self._worker)
        reported = report.held.get(account, 0) if report else 0
        return self._unechoed(account) + self.held.get(account, 0) - reported

    def all_held(self, account: str) -> float:
        """By every worker, as far as this one knows."""
        others = (each for each in self._cluster.reports.values() if each.worker != self._worker)
        return self.held.get(account, 0) + sum(each.held.get(account, 0) for each in others)

    def share_used(self, account: str, cap: float) -> float:
        """How much of our part of what is left is spent or held. At 1, no more calls may start.

        Until the others have heard of it, a worker commits only half an equal part of what is
        left. A whole part would be too much: some commit again before they hear from the rest.
        """
        reports = self._cluster.reports
        held = sum(report.held.get(account, 0) for report in reports.values())
        left = cap - self._cluster.totals.get(account, 0) - held
        unheard = self._unheard(account)
        if unheard >= left:
            return 1
        if unheard <= 0:
            return 0
        workers = len(reports.keys() | {self._worker})
        parts = 2 * workers if workers > 1 else 1
        return unheard * parts / left

    def ledger(self, now: float) -> Ledger:
        """Our own totals, which must then be published. Closed periods are forgotten."""
        self.changed = False
        for account in [name for name in self._own if is_closed(name, now)]:
            del self._own[account]
            self._caps.pop(account, None)
        ledger = Ledger(worker=self._worker, totals=dict(self._own))
        for account, total in ledger.totals.items():
            if not total:  # All was given back, which need be said only once.
                del self._own[account]
        return ledger
