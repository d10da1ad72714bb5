"""Counts and money that outlive a worker: calls a day, spend a day, and tenants' budgets."""

from __future__ import annotations

from collections import defaultdict
from fnmatch import fnmatchcase
from functools import lru_cache

from ..schemas.control import Cluster, Ledger
from ..schemas.settings import Price, Settings


class Accounts:
    def __init__(self, settings: Settings, cluster: Cluster, worker: str) -> None:
        self._prices = settings.prices
        self._cluster = cluster
        self._worker = worker
        self._own: defaultdict[str, float] = defaultdict(float)
        self.reserved: defaultdict[str, float] = defaultdict(float)  # For calls that are running.
        self.changed = False
        self.price = lru_cache(maxsize=1024)(self._price)

    def _price(self, model: str) -> Price | None:
        matching = (price for name, price in self._prices.items() if fnmatchcase(model, name))
        return self._prices.get(model) or next(matching, None)

    def add(self, account: str, amount: float) -> None:
        if amount:
            self._own[account] += amount
            self.changed = True

    def total(self, account: str) -> float:
        echoed = self._cluster.ledgers.get(self._worker, {}).get(account, 0)
        return self._cluster.totals.get(account, 0) - echoed + self._own.get(account, 0)

    def ledger(self) -> Ledger:
        self.changed = False
        return Ledger(worker=self._worker, totals=dict(self._own))
